"""Plans for GroupNorm: whole groups on chip, or two passes over spans of channels."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from normsurgery.backends.plans import (
    STREAMING_BYTES,
    Chip,
    Tile,
    Tuning,
    ceil_div,
    ceil_pow2,
    cut_into_chunks,
    floor_pow2,
    warps_for,
)
from normsurgery.spec.formats import LONGEST_BLOCK
from normsurgery.spec.geometry import Geometry, is_snapped, vector_size

# Groups this small stay on chip even if a few SMs idle: a second pass would add 60% to their bytes.
SMALL_GROUP = 8192
# Each channel writes its own partial sums. Over this many positions they add under 0.04 to bytes / floor.
SHORTEST_SPAN, LONGEST_SPAN = 128, 1 << 29
SECTOR_BYTES = 32
# Where each program merges for itself, the bytes that they read for it, over those of one pass.
MERGE_SHARE = 0.16
PARTIAL_BYTES = 20  # of three moments in forward and two sums in backward
BUSY_SMS = 0.95  # the share of them that is as good as all, such as 128 of 132
FULL_WAVES = 0.85  # the share of their slots that programs take
MOST_MERGED = 1024  # partials that one program can hold


class Overlap(NamedTuple):
    """How tiles of channels and groups cut across each other. Each meeting of the two has a partial."""

    slots: int  # the most groups in one tile, as a power of two
    reach: int  # the most tiles of one group
    written: int  # meetings
    read: int  # partials that the tiles read between them, if each merges its own groups


class GroupPlan(NamedTuple):
    tile: Tile
    programs: int
    groups_per_tile: int  # 0 where groups are split over programs
    span: int  # positions per program
    splits: int
    merged: int = 0  # room for a group's partials in a second pass that merges them
    merges_itself: bool = False

    @property
    def resident(self) -> bool:
        return self.groups_per_tile > 0

    @property
    def sum_rows(self) -> int:
        """Return rows of partial dW and dB for each sample. A snapped line adds to two channels."""
        return self.splits * (2 if self.tile.snapped else 1)


def plan_on_chip(
    shape: Geometry, groups: int, itemsize: int, read_bytes: int, chip: Chip, tuning: Tuning
) -> GroupPlan | None:
    """Return None if the groups are to be split.

    `itemsize` is that of the narrower of input and output. The kernel loads `read_bytes` for each element.
    """
    samples, channels, length, interleaved = shape
    group, positions = channels // groups, ceil_pow2(length)
    vector = vector_size(shape, group, itemsize)

    snapped = is_snapped(shape, vector)

    def is_narrow(count: int) -> bool:
        run = count * group
        return interleaved and (run % vector > 0 or (run * itemsize < SECTOR_BYTES and run < channels))

    def has_room(count: int) -> bool:
        lines = ceil_pow2(2 * count * group)
        return count < 8 and lines <= 256 and lines * positions <= 2 * tuning.tile_elements

    count = 1
    while groups % (2 * count) == 0 and (is_narrow(count) or has_room(count)):
        count *= 2
    # Packing goes on from the default limit, so a lower one turns it off too.
    may_pack = chip.runs_ptx and itemsize == 2 and tuning.resident_elements == Tuning().resident_elements
    occupancy, packed_limit = 1, tuning.packed_bytes // read_bytes if may_pack else 0
    if interleaved:
        # A thread holds the weights and sums of eight channels, so it takes many positions to pay for them.
        chunks, lines, limit = 1, ceil_pow2(count * group), floor_pow2(tuning.resident_elements) // 2
        warps = warps_for(lines * positions, 64, chip)
        packed_limit = min(packed_limit, tuning.interleaved_bytes // read_bytes) if positions <= 256 else 0
        if lines * positions > limit:
            chunks, lines = cut_into_chunks(count * group, 8)
            warps, limit = warps_for(lines * positions, 32, chip), 0
    else:
        chunks, lines = cut_into_chunks(count * group, ceil_div(8 * chip.lanes, positions))
        warps, limit = warps_for(lines * positions, 8, chip), tuning.resident_elements
        if snapped or vector * itemsize < 16:
            # Each element has a weight or an address of its own. Half as many warps have twice the registers.
            warps, limit, packed_limit = min(warps, 8), floor_pow2(limit), 0
        else:
            occupancy = 16 // warps
    elements = chunks * lines * positions
    if is_narrow(count) or chunks * lines > 1024 or elements > max(limit, packed_limit):
        return None
    programs = samples * groups // count
    splits_cheaply = length >= SHORTEST_SPAN if interleaved else group * length > SMALL_GROUP
    leaves_sms_idle = (
        programs < BUSY_SMS * chip.sms and 3 * _bytes(shape, itemsize) >= STREAMING_BYTES - 2**16
    )
    if splits_cheaply and leaves_sms_idle:
        return None
    tile = Tile(
        lines, positions, vector, warps, chunks, snapped, occupancy=occupancy, packed=elements > limit
    )
    return GroupPlan(tile, programs, count, length, 1)


def plan_split(shape: Geometry, groups: int, itemsize: int, chip: Chip, tuning: Tuning) -> GroupPlan:
    """Cut channels into tiles and spans without regard to groups."""
    group, longest = shape.lines // groups, ceil_pow2(shape.length)
    vector = vector_size(shape, group, itemsize)

    def plan(most_lines: int) -> GroupPlan:
        lines = min(most_lines, ceil_pow2(shape.lines))
        positions = min(longest, max(tuning.tile_elements // lines, 8))
        chunks = max(tuning.thread_elements // 8, 1)
        padding = -shape.length % (chunks * positions)
        narrow = vector * itemsize < 16  # many more loads, each with a register and an address
        if 8 * padding > shape.length or narrow:
            chunks = ceil_div(chunks, 2)
        # A trip has whole blocks of 8-bit codes, so that every storage format shares one plan.
        chunks = min(max(chunks, LONGEST_BLOCK // positions), longest // positions)
        warps = warps_for(lines * positions, 8, chip)
        occupancy = min(max(1, (2 if narrow else 4) * tuning.programs_per_sm // warps), 16)
        tile = Tile(lines, positions, vector, warps, chunks, is_snapped(shape, vector), occupancy=occupancy)
        return _plan_spans(shape, group, tile, itemsize, chip, tuning)

    if not shape.interleaved:
        # Few threads along each line, so that little is left to add up between threads. Offsets within
        # a tile are 32-bit.
        positions = min(longest, 64 if longest > 256 else 32)
        return plan(min(tuning.tile_elements // positions, 256, floor_pow2(2**30 // longest)))
    for most_lines in (64, 32, 16):
        chosen = plan(most_lines)
        if chosen.programs >= 1.75 * chip.sms or 3 * _bytes(shape, itemsize) < STREAMING_BYTES // 2:
            break
        if chosen.programs >= chip.sms and most_lines * itemsize <= 2 * SECTOR_BYTES:
            break
    return chosen


def _plan_spans(
    shape: Geometry, group: int, tile: Tile, itemsize: int, chip: Chip, tuning: Tuning
) -> GroupPlan:
    trip = tile.chunks * tile.positions
    tiles, trips = ceil_div(shape.lines, tile.lines), ceil_div(shape.length, trip)
    wave, whole_lines = chip.sms * tile.occupancy, shape.samples * tiles
    # Whole waves of programs. Short ones balance the load, until their opening and closing code shows.
    waves = min(max(whole_lines * trips // (8 * wave), 1), 4)
    fewest_trips = min(max(16 // tile.chunks, 1), max(whole_lines * trips // chip.sms, 1))
    finest = min(ceil_div(trips, fewest_trips), shape.length // SHORTEST_SPAN)
    splits = min(waves * wave // whole_lines, finest)
    if tuning.fills_waves:
        splits = _filling_waves(max(splits, 1), finest, whole_lines, trips, wave)

    # What a program reads to merge grows with the splits, and so does the number of programs.
    met = overlap(shape.lines, group, tile.lines)
    merged = max(min(ceil_pow2(met.reach * ceil_div(wave, tiles)), 512 // met.slots), ceil_pow2(met.reach))
    affordable = math.isqrt(
        int(MERGE_SHARE * shape.lines * shape.length * itemsize) // (PARTIAL_BYTES * met.read)
    )
    most = max(1, min(merged // met.reach, affordable))
    merges_itself = merged * met.slots <= MOST_MERGED and (
        splits <= most or _bytes(shape, itemsize) < tuning.merge_launch_bytes
    )
    splits = max(1, min(splits, most) if merges_itself else splits)
    span = min(max(ceil_div(trips, splits), fewest_trips) * trip, LONGEST_SPAN)
    splits = ceil_div(shape.length, span)
    return GroupPlan(tile, whole_lines * splits, 0, span, splits, merged, merges_itself and splits <= most)


def _filling_waves(splits: int, finest: int, whole_lines: int, trips: int, wave: int) -> int:
    """Return the fewest splits from `splits` up whose waves are nearly full, or else `splits` itself."""
    for tried in range(splits, min(finest, 8 * splits) + 1):
        programs = whole_lines * ceil_div(trips, ceil_div(trips, tried))
        if programs >= FULL_WAVES * wave * ceil_div(programs, wave):
            return tried
    return splits


def reading_two(tile: Tile, tuning: Tuning) -> Tile:
    """Return a split group's tile in backward, which loads two tensors and so needs half the chunks."""
    most = tuning.thread_elements * tuning.tile_elements // (16 * tile.lines * tile.positions)
    return tile._replace(chunks=min(tile.chunks, max(most, 1)))


def holding_blocks(tile: Tile, block: int) -> Tile:
    """Return the same trip in chunks that hold whole blocks of 8-bit codes, so that each has a scale of its own."""
    joined = min(max(block // tile.positions, 1), tile.chunks)
    return tile._replace(positions=tile.positions * joined, chunks=tile.chunks // joined)


@functools.cache
def overlap(channels: int, group: int, lines: int) -> Overlap:
    firsts = range(0, channels, lines)
    slots = max((min(first + lines, channels) - 1) // group - first // group + 1 for first in firsts)
    tiles = [(first + group - 1) // lines - first // lines + 1 for first in range(0, channels, group)]
    return Overlap(ceil_pow2(slots), max(tiles), sum(tiles), sum(count * count for count in tiles))


def _bytes(shape: Geometry, itemsize: int) -> int:
    return math.prod(shape[:3]) * itemsize
