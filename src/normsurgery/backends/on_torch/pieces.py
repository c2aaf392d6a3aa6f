"""Cutting an activation into pieces, so that its fp32 working copies stay small."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from normsurgery.spec import Spec
from normsurgery.spec.formats import LONGEST_BLOCK
from normsurgery.spec.geometry import Geometry

Piece = tuple[slice, slice, slice]  # of samples, lines and positions

CPU_PIECE = 1 << 19  # elements: a few fp32 copies stay in cache, and Python's share of the time is small
DEVICE_PIECE = 1 << 26
ALL = slice(None)


def piece_size(x: Tensor) -> int:
    return CPU_PIECE if x.is_cpu else DEVICE_PIECE


def as_lines(tensor: Tensor, shape: Geometry) -> Tensor:
    """Return a view as (samples, lines, length)."""
    samples, lines, length, interleaved = shape
    strides = (lines * length, 1, lines) if interleaved else (lines * length, length, 1)
    return tensor.as_strided((samples, lines, length), strides)


def pieces(spec: Spec, size: int, together: int = 1) -> Iterator[Piece]:
    """Yield pieces of about `size` elements, with whole rows, and whole blocks of 8-bit codes.

    Where such blocks cross from line to line, `together` lines stay whole in one piece.
    """
    samples, lines, length, interleaved = spec.geometry
    if lines * length <= size:
        yield from ((run, ALL, ALL) for run in _runs(samples, size // (lines * length), 1))
        return
    for sample in _runs(samples, 1, 1):
        if spec.kind == "groupnorm" and interleaved:
            yield from ((sample, ALL, run) for run in _runs(length, size // lines, LONGEST_BLOCK))
        elif spec.kind == "groupnorm" and length > size and together == 1:
            for line in _runs(lines, 1, 1):
                yield from ((sample, line, run) for run in _runs(length, size, LONGEST_BLOCK))
        else:
            yield from ((sample, run, ALL) for run in _runs(lines, size // length, together))


def _runs(total: int, most: int, multiple: int) -> Iterator[slice]:
    count = -(-total // max(most, 1))
    step = -(-total // (count * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, total, step))


def widened(tensor: Tensor) -> Tensor:
    """Return an fp32 copy that may be overwritten."""
    return tensor.to(torch.float32, copy=True)
