"""GroupNorm from torch operators: an implementation of `contract.GroupStages`.

torch's own kernels do the work on contiguous input. Its channels-last CPU kernel takes the variance from
E[x²] − E[x]², so that layout goes through the stages.
"""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.contract import Geometry, Gradients, Norm, Saved, Wanted, geometry, new_floats
from normsurgery.backends.moments import merge_moments
from normsurgery.backends.on_torch import native_groups
from normsurgery.backends.on_torch.activations import activate_, through_activation_
from normsurgery.backends.on_torch.pieces import (
    Piece,
    as_float,
    as_gradient,
    as_lines,
    piece_size,
    pieces,
    widened,
)
from normsurgery.backends.on_torch.storage import Normalised, keep, per_line


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    if native_groups.suits(x, norm):
        y, source = native_groups.forward(x, weight, bias, norm)
        return y, keep(source, norm)
    mean, m2 = moments(x, norm)
    rstd = (m2 / (x.numel() // m2.numel()) + norm.eps).rsqrt_()
    return apply(Saved(x, None, mean, rstd, True), weight, bias, norm)


def backward(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> Gradients:
    if saved.raw and native_groups.suits(dy, norm):
        return native_groups.backward(dy, saved, weight, bias, norm, wanted)
    totals, dw, db = sums(dy, saved, weight, bias, norm, wanted)
    count = dy.numel() // saved.rstd.numel()
    return Gradients(
        input_gradient(dy, saved, weight, bias, norm, totals, count) if wanted.input else None, dw, db
    )


def rebuild(saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    if saved.raw and native_groups.suits(saved.values, norm):
        return native_groups.forward(saved.values, weight, bias, norm)[0]
    return apply(saved, weight, bias, norm)[0]


def moments(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    shape = geometry(x, norm)
    values, cuts = as_lines(x, shape), list(pieces(shape, piece_size(x)))
    splits = {start: index for index, start in enumerate(dict.fromkeys(piece[2].start for piece in cuts))}
    count, mean, m2 = new_floats(x, 3, len(splits), shape.samples, shape.lines)
    # Sums are taken about each channel's first value, so that a large mean costs no digits.
    first = values[:, :, :1].float()
    for piece in cuts:
        part = (splits[piece[2].start], *piece[:2])
        centred = widened(values[piece]).sub_(first[piece[:2]])
        shift = centred.mean(2, keepdim=True)
        count[part], mean[part] = centred.shape[2], shift[..., 0]
        m2[part] = centred.sub_(shift).square_().sum(2)
    mean += first[..., 0]
    by_group = (len(splits), shape.samples * norm.size, -1)
    return merge_moments(count.view(by_group), mean.view(by_group), m2.view(by_group), dims=(0, 2))


def apply(source: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    normalised = Normalised(source, norm)
    scale, shift = _affine(weight, bias, normalised.shape, source.values)
    y = torch.empty_like(source.values, dtype=norm.out_dtype)
    output = as_lines(y, normalised.shape)
    for piece in normalised.pieces():
        output[piece] = activate_(
            normalised[piece].mul_(scale[piece[1]]).add_(shift[piece[1]]), norm.activation
        )
    return y, keep(source, norm)


def sums(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    reader = _BackwardReader(dy, saved, weight, bias, norm)
    parts = new_floats(dy, 2, reader.shape.samples, reader.shape.lines).zero_()
    for piece in reader.normalised.pieces():
        dz, normalised = reader[piece]
        parts[0, piece[0], piece[1]].add_(dz.sum(2))
        parts[1, piece[0], piece[1]].add_(dz.mul_(normalised).sum(2))
    db, dw = parts.sum(1)
    totals = (parts * reader.scale[:, 0]).view(2, saved.rstd.numel(), -1).sum(2).T.contiguous()
    return totals, as_gradient(dw.clone(), weight, wanted.weight), as_gradient(db.clone(), bias, wanted.bias)


def input_gradient(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, sums: Tensor, count: int
) -> Tensor:
    reader = _BackwardReader(dy, saved, weight, bias, norm)
    gain = reader.normalised.rstd * reader.scale
    shift, slope = (per_line(total * saved.rstd / -count, reader.shape) for total in sums.T)
    dx = torch.empty_like(saved.values, dtype=norm.in_dtype)
    output = as_lines(dx, reader.shape)
    for piece in reader.normalised.pieces():
        dz, normalised = reader[piece]
        line = piece[:2]
        output[piece] = dz.mul_(gain[line]).add_(shift[line]).addcmul_(normalised, slope[line])
    return dx


class _BackwardReader:
    """Reads pieces of x̂, and of the gradient before the activation, in fp32."""

    def __init__(
        self, dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm
    ) -> None:
        self.normalised, self.activation = Normalised(saved, norm), norm.activation
        self.shape = self.normalised.shape
        self.dy = as_lines(dy, self.shape)
        self.scale, self.shift = _affine(weight, bias, self.shape, dy)

    def __getitem__(self, piece: Piece) -> tuple[Tensor, Tensor]:
        dz, normalised = widened(self.dy[piece]), self.normalised[piece]
        if self.activation is not None:
            z = (normalised * self.scale[piece[1]]).add_(self.shift[piece[1]])
            through_activation_(dz, z, self.activation)
        return dz, normalised


def _affine(
    weight: Tensor | None, bias: Tensor | None, shape: Geometry, like: Tensor
) -> tuple[Tensor, Tensor]:
    return as_float(weight, shape.lines, 1, like)[:, None], as_float(bias, shape.lines, 0, like)[:, None]
