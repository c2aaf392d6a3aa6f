"""Keeping the normalised value for backward, and reading it again, a piece at a time."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from normsurgery.backends.contract import (
    LARGEST_CODE,
    Geometry,
    Norm,
    Saved,
    geometry,
    new_saved,
    scale_block,
    smallest_scale,
)
from normsurgery.backends.on_torch.pieces import Piece, as_lines, piece_size, pieces, widened

EXPONENT, MANTISSA = 0x7F800000, 0x007FFFFF


class Normalised:
    """Reads pieces of x̂ in fp32, from whichever form was kept."""

    def __init__(self, saved: Saved, norm: Norm) -> None:
        self.saved, self.shape = saved, geometry(saved.values, norm)
        self.values = as_lines(saved.values, self.shape)
        self.mean = None if saved.mean is None else per_line(saved.mean, self.shape)
        self.rstd = per_line(saved.rstd, self.shape)

    def __getitem__(self, piece: Piece) -> Tensor:
        if self.saved.scales is not None:
            block = scale_block(self.shape.length)
            return dequantise(self.values[piece], _scales_of(self.saved.scales, piece, block), block)
        values = widened(self.values[piece])
        if self.mean is not None:
            values.sub_(self.mean[piece[:2]])
        return values.mul_(self.rstd[piece[:2]]) if self.saved.raw else values


def per_line(statistic: Tensor, shape: Geometry) -> Tensor:
    """A value for each row or group, as (samples, lines, 1)."""
    grouped = statistic.view(shape.samples, -1, 1)
    return grouped.expand(-1, -1, shape.lines // grouped.shape[1]).reshape(shape.samples, shape.lines, 1)


def keep(source: Saved, norm: Norm) -> Saved:
    saved = new_saved(source, norm)
    if saved is source:
        return saved
    normalised = Normalised(source, norm)
    kept, block = as_lines(saved.values, normalised.shape), scale_block(normalised.shape.length)
    for piece in pieces(normalised.shape, piece_size(kept)):
        if saved.scales is None:
            kept[piece] = normalised[piece]
        else:
            kept[piece], scales = quantise(normalised[piece], block, norm)
            _scales_of(saved.scales, piece, block).copy_(scales)
    return saved


def quantise(values: Tensor, block: int, norm: Norm) -> tuple[Tensor, Tensor]:
    """8-bit codes for fp32 `values`, and a scale for each `block` of their last dimension."""
    blocks, largest = _in_blocks(values, block), LARGEST_CODE[norm.keep]
    absmax = blocks.abs().amax(-1)
    scales = (absmax * (1 / largest)).clamp_(min=smallest_scale(norm.scale_dtype))
    if norm.scale_rounding != "none":
        carry = MANTISSA if norm.scale_rounding == "up" else 0
        scales = ((scales.view(torch.int32) + carry) & EXPONENT).view(torch.float32)
    scales = torch.where(absmax.isfinite(), scales, torch.nan).to(norm.scale_dtype)
    scaled = (blocks * scales.float().reciprocal().unsqueeze(-1)).clamp_(-largest, largest)
    scaled = scaled.flatten(-2)[..., : values.shape[-1]]
    if norm.keep == "int8":
        return scaled.round().to(torch.int8), scales
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales


def dequantise(codes: Tensor, scales: Tensor, block: int) -> Tensor:
    values = (codes if codes.dtype == torch.int8 else codes.view(torch.float8_e4m3fn)).float()
    return values.mul_(scales.repeat_interleave(block, -1)[..., : codes.shape[-1]])


def _in_blocks(values: Tensor, block: int) -> Tensor:
    missing = -values.shape[-1] % block
    return (functional.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, block))


def _scales_of(scales: Tensor, piece: Piece, block: int) -> Tensor:
    samples, lines, steps = piece
    if steps.start is not None:
        steps = slice(steps.start // block, steps.stop // block)
    return scales[samples, lines, steps]
