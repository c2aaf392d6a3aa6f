"""Which elements of a piece share a block of 8-bit codes, as the Triton kernels lay them out."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from normsurgery.backends.contract import LARGEST_CODE, Geometry, Norm, is_snapped, scale_block, vector_size
from normsurgery.backends.on_torch.pieces import Piece


class Blocks:
    def __init__(self, shape: Geometry, norm: Norm) -> None:
        self.size, self.length = scale_block(shape.length), shape.length
        has_codes = norm.kind == "groupnorm" and norm.keep in LARGEST_CODE
        self.vector = vector_size(shape, shape.lines // norm.size, norm.itemsize) if has_codes else 1
        # Snapped lines return to their channels after this many.
        self.lines_together = 1
        if is_snapped(shape, self.vector):
            self.lines_together = self.vector // math.gcd(shape.length, self.vector)
        self._known_slots: Tensor | None = None

    def lay_out(self, values: Tensor) -> Tensor:
        """A piece as (samples, lines, blocks, size), with zeros after the end of each line."""
        missing = -values.shape[-1] % self.size
        if self.lines_together == 1:
            padded = functional.pad(values, (0, missing)) if missing else values
        else:
            padded = values.new_zeros(*values.shape[:2], self.length + missing)
            self._as_runs(padded).index_copy_(1, self._slots(padded), self._as_runs(values))
        return padded.unflatten(-1, (-1, self.size))

    def take(self, padded: Tensor, like: Tensor) -> Tensor:
        """The piece again, in the shape of `like`, from lines of whole blocks."""
        if self.lines_together == 1:
            return padded[..., : like.shape[-1]]
        return self._as_runs(padded).index_select(1, self._slots(padded)).view(like.shape)

    def scales_of(self, scales: Tensor, piece: Piece) -> Tensor:
        samples, lines, steps = piece
        if steps.start is not None:
            steps = slice(steps.start // self.size, steps.stop // self.size)
        return scales.flatten(2)[samples, lines, steps]

    def _as_runs(self, lines: Tensor) -> Tensor:
        return lines.reshape(-1, self.lines_together * lines.shape[-1])

    def _slots(self, padded: Tensor) -> Tensor:
        """Where in a run of padded lines each element of its channels lies."""
        if self._known_slots is None:
            element = torch.arange(self.lines_together * self.length, device=padded.device)
            line = element // self.vector * self.vector // self.length
            begin = (line * self.length + self.vector - 1) // self.vector * self.vector
            self._known_slots = line * padded.shape[-1] + element - begin
        return self._known_slots
