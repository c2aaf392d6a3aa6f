"""Which elements of a piece share a block of 8-bit codes, as the Triton kernels lay them out."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from normsurgery.backends.on_torch.pieces import Piece
from normsurgery.spec import Spec
from normsurgery.spec.formats import EIGHT_BIT, scale_block
from normsurgery.spec.geometry import is_snapped, vector_size


class Blocks:
    def __init__(self, spec: Spec) -> None:
        shape = spec.geometry
        self.interleaved = shape.interleaved
        self.size, self.length = scale_block(shape.length), shape.length
        has_codes = spec.kind == "groupnorm" and spec.keep in EIGHT_BIT
        self.vector = vector_size(shape, shape.lines // spec.size, spec.itemsize) if has_codes else 1
        # Snapped lines return to their channels after this many.
        self.lines_together = 1
        if is_snapped(shape, self.vector):
            self.lines_together = self.vector // math.gcd(shape.length, self.vector)
        self._known_slots: Tensor | None = None

    def lay_out(self, values: Tensor) -> Tensor:
        """Return a piece as (samples, lines, blocks, size), with zeros after the end of each line."""
        missing = -values.shape[-1] % self.size
        if self.lines_together == 1:
            padded = functional.pad(values, (0, missing)) if missing else values
        else:
            padded = values.new_zeros(*values.shape[:2], self.length + missing)
            self._as_runs(padded).index_copy_(1, self._slots(padded), self._as_runs(values))
        return padded.unflatten(-1, (-1, self.size))

    def take(self, padded: Tensor, like: Tensor) -> Tensor:
        """Return the piece again, in the shape of `like`, from lines of whole blocks."""
        if self.lines_together == 1:
            return padded[..., : like.shape[-1]]
        return self._as_runs(padded).index_select(1, self._slots(padded)).view(like.shape)

    def scales_of(self, scales: Tensor, piece: Piece) -> Tensor:
        samples, lines, positions = piece
        if positions.start is not None:
            positions = slice(positions.start // self.size, positions.stop // self.size)
        return (scales.mT if self.interleaved else scales)[samples, lines, positions]

    def _as_runs(self, lines: Tensor) -> Tensor:
        return lines.reshape(-1, self.lines_together * lines.shape[-1])

    def _slots(self, padded: Tensor) -> Tensor:
        """Return where in a run of padded lines each element of its channels lies."""
        if self._known_slots is None:
            element = torch.arange(self.lines_together * self.length, device=padded.device)
            line = element // self.vector * self.vector // self.length
            begin = (line * self.length + self.vector - 1) // self.vector * self.vector
            self._known_slots = line * padded.shape[-1] + element - begin
        return self._known_slots
