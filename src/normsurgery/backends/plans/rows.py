"""Plans for LayerNorm and RMSNorm."""

from __future__ import annotations

import math
from typing import NamedTuple

from normsurgery.backends.plans import (
    MOST_CHUNKS,
    Chip,
    Tile,
    Tuning,
    ceil_div,
    ceil_pow2,
    cut_into_chunks,
    warps_for,
)
from normsurgery.spec.formats import scale_block
from normsurgery.spec.geometry import Geometry

WIDEST_FORWARD_ROW, WIDEST_BACKWARD_ROW = 20480, 8192
# Wider rows are cut into column tiles of this many chunks of this size, which pads them by under an eighth.
WIDE_CHUNKS, WIDE_CHUNK = 4, 256
PLANAR_CHUNK = 2048  # elements, where rows are interleaved
# A program's partial weight gradients cost as much as 1.6 rows, so this many rows keep them under 6%.
ROWS_PER_PROGRAM = 30
# Backward takes up to 255 registers a thread, at which an SM holds this many warps.
BACKWARD_WARPS_PER_SM = 8
# The activations that the programs of one SM prefetch between them, which is enough to hide the latency.
PREFETCH_BYTES = 80 << 10
EXCHANGE_BYTES = 16 << 10  # of shared memory, left for sums across threads and for the statistics


class RowPlan(NamedTuple):
    tile: Tile
    samples: int
    rows: int  # in each sample, as are the tiles and stripes
    column_tiles: int
    row_tiles: int
    stripes: int  # programs that share a column tile
    splits: int = 1  # programs that share a row in backward's first pass

    @property
    def resident(self) -> bool:
        return self.column_tiles == 1

    @property
    def programs(self) -> int:
        return self.samples * self.column_tiles * self.stripes


def plan_forward(shape: Geometry, itemsize: int, chip: Chip, tuning: Tuning) -> RowPlan:
    """`itemsize` is that of the narrower of input and output."""
    samples, rows, width, _ = shape
    widest = min(tuning.resident_elements, WIDEST_FORWARD_ROW)
    tile = _tile(shape, itemsize, widest, tuning.tile_elements, 256, chip)
    row_tiles = ceil_div(rows, tile.lines)
    return RowPlan(tile, samples, rows, ceil_div(width, tile.chunks * tile.positions), row_tiles, row_tiles)


def plan_backward(
    shape: Geometry,
    itemsize: int,
    read_bytes: int,
    chip: Chip,
    tuning: Tuning,
    bias_bytes: int = 0,
    gate_first: bool = False,
) -> RowPlan:
    """Plan few, long-lived programs, each with its own partial dW.

    For each element they read `read_bytes` of activations, and before an activation `bias_bytes` more.
    """
    samples, rows, width, _ = shape
    # Few rows at once, since a program ends by adding up across them.
    elements = min(2 * tuning.tile_elements, 2048)
    # A gate before the norm is two more values for each element, so the most chunks would spill.
    fewer = gate_first * (2 if width <= 512 else 1)
    tile = _tile(shape, itemsize, WIDEST_BACKWARD_ROW, elements, 8, chip, MOST_CHUNKS - fewer)
    columns = tile.chunks * tile.positions
    column_tiles, row_tiles = ceil_div(width, columns), ceil_div(rows, tile.lines)
    occupancy = max(1, min(4 * tuning.programs_per_sm, BACKWARD_WARPS_PER_SM) // tile.warps)
    per_sm = max(1, min(occupancy, samples * rows * column_tiles // (ROWS_PER_PROGRAM * chip.sms)))
    # Rounded down, because a program more than the chip holds would run alone, after all the others.
    stripes = min(max(1, per_sm * chip.sms // (samples * column_tiles)), row_tiles)
    splits = min(ceil_pow2(column_tiles), 32)
    held = occupancy * tile.lines * columns  # elements, in one stage of an SM's programs
    room = (chip.shared_bytes - EXCHANGE_BYTES) // (held * (read_bytes + bias_bytes))
    ahead = min(tuning.prefetch_tiles, PREFETCH_BYTES // (held * read_bytes), room)
    stages = 1 + ahead if chip.prefetches and tile.vector * itemsize == 16 else 1
    tile = tile._replace(stages=stages, occupancy=occupancy)
    return RowPlan(tile, samples, rows, column_tiles, row_tiles, stripes, splits)


def _tile(
    shape: Geometry,
    itemsize: int,
    widest: int,
    elements: int,
    most_lines: int,
    chip: Chip,
    most_chunks: int = MOST_CHUNKS,
) -> Tile:
    """A thread takes eight elements of each chunk, and a chunk has about `elements`."""
    width = shape.length
    if width <= widest:
        chunks, positions = cut_into_chunks(width, scale_block(width), most_chunks)
    else:
        chunks, positions, elements = WIDE_CHUNKS, WIDE_CHUNK, min(elements, 4 * WIDE_CHUNK)
    if shape.interleaved:
        # Those eight lie in eight rows. Neighbouring rows fill a sector of memory, or more if they fit.
        lines = min(max(PLANAR_CHUNK // positions, 8), 32)
        vector = math.gcd(shape.lines, 16 // itemsize)
        # A thread takes two such vectors if it has the registers, which halves the exchange between threads.
        has_room = (
            vector * itemsize == 16 and lines * positions <= PLANAR_CHUNK and (chunks < 4 or lines < 32)
        )
        return Tile(
            lines, positions, vector, warps_for(lines * positions, 16 if has_room else 8, chip), chunks
        )
    lines = max(min(elements // positions, most_lines), 8 * chip.lanes // positions, 1)
    return Tile(
        lines, positions, math.gcd(width, 16 // itemsize), warps_for(lines * positions, 8, chip), chunks
    )
