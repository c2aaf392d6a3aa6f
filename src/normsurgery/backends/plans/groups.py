"""Plans for GroupNorm: whole groups on chip, or two passes over spans of channels."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from normsurgery.backends.plans import (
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

# On chip each size of group needs kernels of its own, and on an H200 gains only a tenth. So groups that can be
# split stay there only up to this size.
SMALL_GROUP = 4096
# Each channel writes its own partial sums. Over this many positions they add under 0.04 to bytes / floor.
SHORTEST_SPAN, LONGEST_SPAN = 128, 1 << 29
SECTOR_BYTES = 32
# Where each program merges for itself, the bytes that they read for it, over those of one pass.
MERGE_SHARE = 0.16
PARTIAL_BYTES = 20  # of three moments in forward and two sums in backward
FULL_WAVES = 0.85  # the share of their slots that programs take
MERGED_AT_ONCE, MOST_MERGED = 512, 1024  # partials that one program has room for: as a rule, and at most
FEWEST_SLOTS = 4  # so that contiguous groups of most sizes share their kernels


class Overlap(NamedTuple):
    """How tiles of channels and groups cut across each other. Each meeting of the two has a partial."""

    slots: int  # the most groups in one tile, as a power of two
    reach: int  # the most tiles of one group
    written: int  # meetings
    read: int  # partials that the tiles read between them, if each merges its own groups


class GroupPlan(NamedTuple):
    tile: Tile
    programs: int
    resident: bool  # a program holds whole groups
    slots: int  # the most groups in a tile
    span: int  # positions per program
    splits: int
    merged: int = 0  # room for a group's partials in a second pass that merges them
    merges_itself: bool = False

    @property
    def sum_rows(self) -> int:
        """Return rows of partial dW and dB for each sample. A snapped line adds to two channels."""
        return self.splits * (2 if self.tile.snapped else 1)


def plan_on_chip(shape: Geometry, groups: int, itemsize: int, chip: Chip, tuning: Tuning) -> GroupPlan | None:
    """Return None if the groups are to be split.

    `itemsize` is that of the narrower of input and output.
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
    if interleaved:
        # A thread holds the weights and sums of eight channels, so it takes many positions to pay for them.
        chunks, lines, limit = 1, ceil_pow2(count * group), floor_pow2(tuning.resident_elements) // 2
        warps, occupancy = warps_for(lines * positions, 64, chip), 1
    else:
        chunks, lines = cut_into_chunks(count * group, ceil_div(8 * chip.lanes, positions))
        warps, limit = warps_for(lines * positions, 8, chip), tuning.resident_elements
        occupancy = 16 // warps
        if snapped or vector * itemsize < 16:
            # Each element has a weight or an address of its own. Half as many warps have twice the registers.
            warps, limit, occupancy = min(warps, 8), floor_pow2(limit), 1
    if positions > SHORTEST_SPAN:
        limit = min(limit, SMALL_GROUP)
    if is_narrow(count) or chunks * lines > 1024 or chunks * lines * positions > limit:
        return None
    tile = Tile(lines, positions, vector, warps, chunks, snapped, occupancy=occupancy)
    return GroupPlan(tile, samples * groups // count, True, count, length, 1)


def plan_split(shape: Geometry, groups: int, itemsize: int, chip: Chip, tuning: Tuning) -> GroupPlan:
    """Cut channels into tiles and spans without regard to groups."""
    group, longest = shape.lines // groups, ceil_pow2(shape.length)
    vector = vector_size(shape, group, itemsize)
    most_lines = 64
    if not shape.interleaved:
        # Few threads along each line, so that little is left to add up between threads. Offsets within
        # a tile are 32-bit.
        most_lines = min(
            tuning.tile_elements // min(longest, 64),
            256,
            floor_pow2(2**30 // longest),
        )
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


def _plan_spans(
    shape: Geometry, group: int, tile: Tile, itemsize: int, chip: Chip, tuning: Tuning
) -> GroupPlan:
    trip, tiles = tile.chunks * tile.positions, ceil_div(shape.lines, tile.lines)
    trips, wave = ceil_div(shape.length, trip), chip.sms * tile.occupancy

    def wanted_splits(whole_lines: int) -> tuple[int, int]:
        """Return them with the fewest trips that are worth a program."""
        # Whole waves of programs. Short ones balance the load, until their opening and closing code shows.
        waves = min(max(whole_lines * trips // (8 * wave), 1), 4)
        fewest_trips = min(max(16 // tile.chunks, 1), max(whole_lines * trips // chip.sms, 1))
        finest = min(ceil_div(trips, fewest_trips), shape.length // SHORTEST_SPAN)
        splits = max(min(waves * wave // whole_lines, finest), 1)
        return _filling_waves(
            splits, finest, whole_lines, trips, wave
        ) if tuning.fills_waves else splits, fewest_trips

    # What a program reads to merge grows with the splits, and so does the number of programs.
    met, sample_bytes = overlap(shape.lines, group, tile.lines), shape.lines * shape.length * itemsize
    slots = max(met.slots, FEWEST_SLOTS) if not shape.interleaved and tile.lines > 1 else met.slots
    merged = max(min(ceil_pow2(met.reach * wave), MERGED_AT_ONCE // slots), ceil_pow2(met.reach))
    affordable = math.isqrt(int(MERGE_SHARE * sample_bytes) // (PARTIAL_BYTES * met.read))
    most = max(1, min(merged // met.reach, affordable))
    # One sample decides, since merging takes other kernels.
    is_worth_a_launch = wanted_splits(tiles)[0] > most and sample_bytes >= tuning.merge_launch_bytes
    merges_itself = (
        merged * slots <= MOST_MERGED and not is_worth_a_launch and most * LONGEST_SPAN >= shape.length
    )
    splits, fewest_trips = wanted_splits(shape.samples * tiles)
    splits = min(splits, most) if merges_itself else splits
    span = min(max(ceil_div(trips, splits), fewest_trips) * trip, LONGEST_SPAN)
    splits = ceil_div(shape.length, span)
    return GroupPlan(tile, shape.samples * tiles * splits, False, slots, span, splits, merged, merges_itself)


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
