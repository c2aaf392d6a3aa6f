"""Launch planning for the Triton kernels, as pure functions of shape and chip.

A `Tile` is compiled into a kernel, so it depends on the batch and the image size only in coarse steps.
Everything else in a plan is a runtime argument.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from normsurgery.backends.contract import Geometry, is_snapped, vector_size

# A launch that moves this much is long enough for idle SMs to cost more than a second pass.
STREAMING_BYTES = 4 << 20
# Groups this small stay on chip even if a few SMs idle: a second pass would add 60% to their bytes.
SMALL_GROUP = 8192
# Backward holds x, dy, the weight and two sums for each column in registers.
WIDEST_BACKWARD_ROW = 8192
# Each channel writes its own partial sums. Over this many positions they add under 0.04 to bytes / floor.
SHORTEST_SPAN = 128
# A program's partial weight gradients cost as much as 1.6 rows, so this many rows keep them under 7%.
ROWS_PER_PROGRAM = 24
PREFETCH_BYTES = 64 << 10
SECTOR_BYTES = 32


class Chip(NamedTuple):
    sms: int = 132  # an H100, which is also what launches off a GPU are planned for
    prefetches: bool = True  # can copy from global to shared memory asynchronously


class Tuning(NamedTuple):
    """The choices that only timing can settle. `normsurgery bench --sweep` varies each."""

    resident_elements: int = 16384  # the largest padded group or forward row held in registers
    tile_elements: int = 4096  # what a streaming program handles per step
    thread_elements: int = 16
    programs_per_sm: int = 4
    prefetch_tiles: int = 2


@dataclass(frozen=True)
class Tile:
    lines: int
    steps: int  # along a line
    vector: int  # elements per access, to which every contiguous run is aligned
    warps: int
    snapped: bool = False  # see `contract.vector_size`


@dataclass(frozen=True)
class GroupPlan:
    tile: Tile
    programs: int
    groups_per_tile: int  # 0 where groups are split over programs
    span: int  # positions per program
    splits: int

    @property
    def resident(self) -> bool:
        return self.groups_per_tile > 0

    @property
    def sum_rows(self) -> int:
        """Rows of partial dW and dB for each sample. A snapped line adds to two channels."""
        return self.splits * (2 if self.tile.snapped else 1)


@dataclass(frozen=True)
class RowPlan:
    tile: Tile
    programs: int
    column_tiles: int
    stripes: int  # programs that share a column tile
    splits: int = 1  # programs that share a row in backward's first pass
    stages: int = 1

    @property
    def resident(self) -> bool:
        return self.column_tiles == 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def plan_groups(shape: Geometry, groups: int, itemsize: int, chip: Chip, tuning: Tuning) -> GroupPlan:
    """`itemsize` is that of the narrower of input and output."""
    resident = _plan_resident(shape, groups, itemsize, chip, tuning)
    return resident or plan_split(shape, groups, itemsize, chip, tuning)


def _plan_resident(
    shape: Geometry, groups: int, itemsize: int, chip: Chip, tuning: Tuning
) -> GroupPlan | None:
    samples, channels, length, interleaved = shape
    group, steps = channels // groups, ceil_pow2(length)
    vector = vector_size(shape, group, itemsize)

    def is_narrow(count: int) -> bool:
        run = count * group
        return interleaved and (run % vector > 0 or (run * itemsize < SECTOR_BYTES and run < channels))

    def has_room(count: int) -> bool:
        lines = ceil_pow2(2 * count * group)
        return count < 8 and lines <= 256 and lines * steps <= tuning.tile_elements // 2

    count = 1
    while groups % (2 * count) == 0 and (is_narrow(count) or has_room(count)):
        count *= 2
    lines = ceil_pow2(count * group)
    # Besides its elements, a thread holds the weights and sums of every channel that it touches. These
    # touch so many that a full tile would spill.
    snapped = is_snapped(shape, vector)
    crowded = interleaved or (snapped and vector < 8) or (vector == 1 and lines > 32)
    limit = tuning.resident_elements // (2 if crowded else 1)
    if is_narrow(count) or lines > 1024 or lines * steps > limit:
        return None
    programs = samples * groups // count
    splits_cheaply = length >= SHORTEST_SPAN if interleaved else group * length > SMALL_GROUP
    if (
        splits_cheaply
        and programs < chip.sms
        and 3 * math.prod(shape[:3]) * itemsize >= STREAMING_BYTES - 2**16
    ):
        return None
    tile = _tile(lines, steps, vector, tuning, snapped)
    if not interleaved and vector * itemsize < 16:
        # Narrow accesses spread the warps along each line. Half as many have twice the registers.
        tile = replace(tile, warps=min(tile.warps, 8))
    return GroupPlan(tile, programs, count, length, 1)


def plan_split(shape: Geometry, groups: int, itemsize: int, chip: Chip, tuning: Tuning) -> GroupPlan:
    """Cut channels into spans without regard to groups, which only the merge knows of."""
    vector = vector_size(shape, shape.lines // groups, itemsize)
    if not shape.interleaved:
        # Several channels at once keep a program's loop long next to its closing reductions. Offsets
        # within a tile are 32-bit, which vast channels would overflow.
        lines = max(tuning.tile_elements // ceil_pow2(shape.length), 4 if shape.length < 2**28 else 1)
        snapped = is_snapped(shape, vector)
        if snapped:  # so that every tile's first line begins with its channel
            lines = max(lines, vector)
        lines = min(lines, ceil_pow2(shape.lines), 256)
        steps = min(ceil_pow2(shape.length), tuning.tile_elements // lines)
        return _plan_spans(shape, _tile(lines, steps, vector, tuning, snapped), chip, tuning)
    for widest in (64, 32, 16):
        lines = min(widest, ceil_pow2(shape.lines))
        # Never less than a block of 8-bit codes, so that every storage format shares one plan.
        steps = min(ceil_pow2(shape.length), max(tuning.tile_elements // lines, 64))
        plan = _plan_spans(shape, _tile(lines, steps, vector, tuning), chip, tuning)
        if plan.programs >= chip.sms or 3 * math.prod(shape[:3]) * itemsize < STREAMING_BYTES // 2:
            break
    return plan


def _plan_spans(shape: Geometry, tile: Tile, chip: Chip, tuning: Tuning) -> GroupPlan:
    strips = shape.samples * ceil_div(shape.lines, tile.lines)
    chunks = ceil_div(shape.length, tile.steps)
    # Short programs balance the load, up to the point where merging their partial sums shows.
    least = chip.sms * tuning.programs_per_sm
    programs = min(max(strips * chunks // 8, least), 6 * least)
    splits = max(1, min(ceil_div(programs, strips), shape.length // SHORTEST_SPAN))
    span = ceil_div(chunks, splits) * tile.steps
    splits = ceil_div(shape.length, span)
    return GroupPlan(tile, strips * splits, 0, span, splits)


def plan_row_forward(rows: int, width: int, itemsize: int, tuning: Tuning) -> RowPlan:
    tile = _row_tile(width, itemsize, tuning.resident_elements, tuning.tile_elements // 2, tuning)
    column_tiles, stripes = ceil_div(width, tile.steps), ceil_div(rows, tile.lines)
    return RowPlan(tile, column_tiles * stripes, column_tiles, stripes)


def plan_row_backward(
    rows: int, width: int, itemsize: int, read_bytes: int, chip: Chip, tuning: Tuning
) -> RowPlan:
    """Few, long-lived programs, each with its own partial dW. They read `read_bytes` per element."""
    tile = _row_tile(width, itemsize, WIDEST_BACKWARD_ROW, tuning.tile_elements, tuning)
    column_tiles = ceil_div(width, tile.steps)
    # At about 128 registers a thread, an SM holds 16 warps.
    room = min(tuning.programs_per_sm, 16 // tile.warps)
    waves = max(1, min(room, rows * column_tiles // (ROWS_PER_PROGRAM * chip.sms)))
    stripes = min(ceil_div(waves * chip.sms, column_tiles), ceil_div(rows, tile.lines))
    ahead = min(tuning.prefetch_tiles, PREFETCH_BYTES // (tile.lines * tile.steps * read_bytes))
    stages = 1 + ahead if chip.prefetches and tile.vector * itemsize == 16 else 1
    splits = min(ceil_pow2(ceil_div(chip.sms, rows)), ceil_pow2(column_tiles))
    return RowPlan(tile, column_tiles * stripes, column_tiles, stripes, splits, stages)


def plan_column_sums(columns: int, chip: Chip) -> Tile:
    """Narrow tiles, so that adding up the partial weight gradients reaches every SM."""
    steps = min(32, max(4, ceil_pow2(columns // chip.sms + 1) // 2))
    return Tile(1024 // steps, steps, 1, 4)


def _row_tile(width: int, itemsize: int, widest: int, elements: int, tuning: Tuning) -> Tile:
    steps = ceil_pow2(width) if width <= widest else tuning.tile_elements
    lines = max(1, min(elements // steps, 256)) if width <= widest else 1
    return _tile(lines, steps, math.gcd(width, 16 // itemsize), tuning)


def _tile(lines: int, steps: int, vector: int, tuning: Tuning, snapped: bool = False) -> Tile:
    warps = min(16, max(1, lines * steps // (32 * tuning.thread_elements)))
    return Tile(lines, steps, vector, warps, snapped)
