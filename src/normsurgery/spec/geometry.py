"""How an activation lies in memory, as every backend sees it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# A snapped line writes two partial sums, which would put shorter ones over 1.10 of the fewest bytes.
# A tile holds eight or more, and offsets within it are 32-bit.
SHORTEST_SNAPPED, LONGEST_SNAPPED = 60, 1 << 27

# Rows along dimension 1 must fit on chip, eight at a time. Wider ones are copied to channels-last.
WIDEST_PLANAR_ROW = 2048


class Geometry(NamedTuple):
    """An activation seen as (samples, lines, length).

    A line is a channel of a GroupNorm or a row of the other norms. Lines are `interleaved` in memory
    in a channels-last GroupNorm, and where rows run along dimension 1.
    """

    samples: int
    lines: int
    length: int
    interleaved: bool


def is_channels_last(x: Tensor) -> bool:
    """Return whether its strides are in that order, as torch's own GroupNorm asks. So a slice of such a tensor is."""
    if x.is_contiguous() or x.dim() not in CHANNELS_LAST:
        return False
    if x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()]):
        return True
    least = 1
    for dim in (1, *range(x.dim() - 1, 1, -1), 0):
        if x.stride(dim) < least:
            return False
        least = x.stride(dim) * x.size(dim)
    return True


def vector_size(shape: Geometry, group: int, itemsize: int) -> int:
    """Return elements per access: up to 128 bits, as far as every pixel, row or `group` of lines is aligned.

    Where a contiguous channel is no whole number of vectors, lines are *snapped*: each holds the vectors
    that begin in its channel, and so may end in the next channel of the same group. Blocks of 8-bit codes
    lie along these lines.
    """
    if shape.interleaved:
        return math.gcd(shape.lines, 16 // itemsize)
    snaps = SHORTEST_SNAPPED <= shape.length < LONGEST_SNAPPED and group * shape.length * itemsize % 16 == 0
    return 16 // itemsize if snaps else math.gcd(shape.length, 16 // itemsize)


def is_snapped(shape: Geometry, vector: int) -> bool:
    return not shape.interleaved and shape.length % vector > 0
