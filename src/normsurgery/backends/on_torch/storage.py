"""Keeping the normalised value for backward, and reading it again, a piece at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from normsurgery.backends.allocation import Allocator
from normsurgery.backends.on_torch.blocks import Blocks
from normsurgery.backends.on_torch.pieces import Piece, as_lines, piece_size, pieces, widened
from normsurgery.spec import Saved, Spec
from normsurgery.spec.activations import gated
from normsurgery.spec.formats import FORMATS, smallest_scale
from normsurgery.spec.geometry import Geometry

EXPONENT, MANTISSA = 0x7F800000, 0x007FFFFF
Affine = Callable[[Tensor, Piece], Tensor]  # gives the activation's input from a piece of x̂


class Normalised:
    """Reads pieces of x̂ in fp32, from whichever form was kept."""

    def __init__(self, spec: Spec, saved: Saved, is_input: bool, piece: int | None = None) -> None:
        self.saved, self.is_input, self.shape = saved, is_input, spec.geometry
        self.piece = piece or piece_size(saved.values)
        self.values = as_lines(saved.values, self.shape)
        self.mean = None if saved.mean is None else per_line(saved.mean, self.shape)
        if saved.add is not None and self.mean is not None:
            self.mean = self.mean - saved.add.view_as(self.mean)
        self.rstd = per_line(saved.rstd, self.shape)
        self.blocks = Blocks(spec)
        self.codes, self.spec = FORMATS[spec.keep].codes, spec

    def of_rows(self, tensor: Tensor, piece: Piece) -> Tensor:
        """Return that piece of a gate or a shift, in fp32."""
        return tensor.reshape(self.shape[:3])[piece].float()

    def pieces(self) -> Iterator[Piece]:
        """Yield pieces that hold whole blocks of 8-bit codes."""
        return pieces(self.spec, self.piece, self.blocks.lines_together)

    def __getitem__(self, piece: Piece) -> Tensor:
        if self.saved.scales is not None:
            codes = self.values[piece]
            values = codes.view(self.codes).float()  # type: ignore[arg-type]
            scales = self.blocks.scales_of(self.saved.scales, piece)
            return values.mul_(self.blocks.take(scales.repeat_interleave(self.blocks.size, -1), codes))
        values = widened(self.values[piece])
        if not self.is_input:
            return values
        if self.spec.gate_first:
            values = gated(values, self.of_rows(self.saved.gate, piece), self.spec.gate_activation)
        if self.mean is not None:
            values.sub_(self.mean[piece[:2]])
        return values.mul_(self.rstd[piece[:2]])


def per_line(statistic: Tensor, shape: Geometry) -> Tensor:
    """Return a value for each row or group, as (samples, lines, 1)."""
    grouped = statistic.reshape(shape.samples, -1, 1)
    return grouped.expand(-1, -1, shape.lines // grouped.shape[1]).reshape(shape.samples, shape.lines, 1)


def keep(new: Allocator, source: Saved, affine: Affine) -> Saved:
    saved, normalised = new.saved(source), Normalised(new.spec, source, True)
    kept = as_lines(saved.values, normalised.shape)
    for piece in normalised.pieces():
        if saved.scales is None:
            kept[piece] = normalised[piece]
            continue
        codes, scales, _ = encoded(normalised[piece], piece, normalised, affine)
        normalised.blocks.scales_of(saved.scales, piece).copy_(scales)
        kept[piece] = codes.view(kept.dtype)
    return saved


def encoded(values: Tensor, piece: Piece, of: Normalised, affine: Affine) -> tuple[Tensor, Tensor, Tensor]:
    """Return the 8-bit codes of a piece of x̂, the scale of each block, and that of each element."""
    spec, blocks = of.spec, of.blocks
    scales = _scales(blocks.lay_out(values), spec)
    of_each = blocks.take(scales.float().repeat_interleave(blocks.size, -1), values)
    codes = _encode(values * of_each.reciprocal(), spec)
    if spec.keeps_mask:
        # Where the nearest code gives a ReLU's input the wrong sign, the one beyond the true value cannot.
        nearest = codes.float()
        read = nearest * of_each
        is_wrong = (affine(read, piece) > 0) != (affine(values, piece) > 0)
        # A twelfth of an fp8 value rounds to its neighbour, in either direction.
        step = (nearest.abs() / 12).clamp_(min=2.0**-9) if codes.is_floating_point() else 1.0
        codes = _encode(nearest + is_wrong * (values - read).sign() * step, spec)
    return codes, scales, of_each


def _scales(blocks: Tensor, spec: Spec) -> Tensor:
    """Return a scale for each run along the last dimension."""
    absmax = blocks.abs().amax(-1)
    scales = (absmax * (1 / spec.code_of_absmax)).clamp_(min=smallest_scale(spec.scale_dtype))
    if spec.scale_rounding != "none":
        carry = MANTISSA if spec.scale_rounding == "up" else 0
        scales = ((scales.view(torch.int32) + carry) & EXPONENT).view(torch.float32)
    return torch.where(absmax.isfinite(), scales, torch.nan).to(spec.scale_dtype)


def _encode(scaled: Tensor, spec: Spec) -> Tensor:
    stored = FORMATS[spec.keep]
    scaled = scaled.clamp_(-stored.largest_code, stored.largest_code)
    return (scaled.round_() if stored.codes is torch.int8 else scaled).to(stored.codes)
