"""Every norm from torch operators, on fp32 copies of a piece at a time: an implementation of `contract.GroupStages`.

torch's own norms will not do. On a CPU, its LayerNorm adds dW and dB up in 16 bits, and its channels-last
GroupNorm takes the variance from E[x²] − E[x]².
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from normsurgery.backends.contract import new_floats
from normsurgery.backends.moments import merge_moments
from normsurgery.backends.on_torch.pieces import Piece, as_lines, cut_as, piece_size, pieces, widened
from normsurgery.backends.on_torch.storage import Normalised, keep, per_line
from normsurgery.spec import Operands, Saved, Spec
from normsurgery.spec.activations import activate, through_activation


def supports(spec: Spec) -> bool:
    return True


def forward(spec: Spec, operands: Operands) -> tuple[Tensor, Saved]:
    mean, m2 = moments(spec, operands.x)
    rstd = (m2 / _count(spec) + spec.eps).rsqrt_()
    return apply(
        spec, operands, Saved(operands.x, None, None if spec.kind == "rmsnorm" else mean, rstd, True)
    )


def forward_of_sum(spec: Spec, operands: Operands, residual: Tensor) -> tuple[Tensor, Tensor, Saved]:
    total = operands.x + residual
    y, saved = forward(spec, operands._replace(x=total))
    return y, total, saved


def backward(
    spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands, onto: Tensor | None = None
) -> Operands:
    totals, gradients = sums(spec, operands, saved, dy, wanted)
    dx = input_gradient(spec, operands, saved, dy, totals, _count(spec)) if wanted.x else None
    return gradients._replace(x=dx if dx is None or onto is None else dx.add_(onto))


def rebuild(spec: Spec, operands: Operands, saved: Saved) -> Tensor:
    return _output(spec, operands, saved)


def moments(spec: Spec, x: Tensor) -> tuple[Tensor, Tensor]:
    """An RMSNorm's are taken about zero."""
    shape = spec.geometry
    values, cuts = as_lines(x, shape), list(pieces(cut_as(spec), piece_size(x)))
    splits = {start: index for index, start in enumerate(dict.fromkeys(piece[2].start for piece in cuts))}
    count, mean, m2 = new_floats(x, 3, len(splits), shape.samples, shape.lines).zero_()
    for piece in cuts:
        part, centred = (splits[piece[2].start], *piece[:2]), widened(values[piece])
        if spec.kind != "rmsnorm":
            # Sums are taken about each line's first value, so that a large mean costs no digits.
            first = centred[..., :1].clone()
            shift = centred.sub_(first).mean(2, keepdim=True)
            centred -= shift
            mean[part] = (first + shift)[..., 0]
        count[part], m2[part] = centred.shape[2], centred.square_().sum(2)
    by_statistic = (len(splits), spec.statistics, -1)
    return merge_moments(
        count.view(by_statistic), mean.view(by_statistic), m2.view(by_statistic), dims=(0, 2)
    )


def apply(spec: Spec, operands: Operands, source: Saved) -> tuple[Tensor, Saved]:
    return _output(spec, operands, source), keep(spec, source)


def sums(
    spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands
) -> tuple[Tensor, Operands]:
    reader, (samples, lines, _, _) = _Reader(spec, operands, saved), spec.geometry
    by_line = new_floats(dy, 2, samples, lines).zero_()
    db, dw = (new_floats(dy, samples, reader.parameters).zero_() for _ in range(2))
    for piece in reader.normalised.pieces():
        dz, normalised = reader.gradient(dy, piece)
        for terms, line_sums, total in zip((dz, normalised.mul_(dz)), by_line, (db, dw)):
            if spec.kind == "groupnorm":
                terms = terms.sum(2, keepdim=True)  # a line has one weight
                total[piece[:2]] += terms[..., 0]
            else:
                total[piece[0]] += terms.sum(1)
            line_sums[piece[:2]] += terms.mul_(reader.weight[piece[:2]]).sum(2)
    gradients = (
        (total if spec.per_sample else total.sum(0)).to(operand.dtype).view(operand.shape)
        if is_wanted
        else None
        for total, operand, is_wanted in zip((dw, db), operands[1:], wanted[1:])
    )
    return by_line.view(2, spec.statistics, -1).sum(2).T.contiguous(), Operands(None, *gradients)


def input_gradient(
    spec: Spec, operands: Operands, saved: Saved, dy: Tensor, sums: Tensor, count: int
) -> Tensor:
    reader, dx = _Reader(spec, operands, saved), torch.empty_like(saved.values, dtype=spec.in_dtype)
    shift, slope = (per_line(total / -count, spec.geometry) for total in sums.T)
    for piece in reader.normalised.pieces():
        dz, normalised = reader.gradient(dy, piece)
        line = piece[:2]
        dz.mul_(reader.weight[line]).addcmul_(normalised, slope[line])
        if spec.kind != "rmsnorm":
            dz += shift[line]
        as_lines(dx, spec.geometry)[piece] = dz.mul_(reader.normalised.rstd[line])
    return dx


def _output(spec: Spec, operands: Operands, source: Saved) -> Tensor:
    reader, y = _Reader(spec, operands, source), torch.empty_like(source.values, dtype=spec.out_dtype)
    for piece in reader.normalised.pieces():
        as_lines(y, spec.geometry)[piece] = activate(reader.affine(reader.normalised[piece], piece), spec)
    return y


def _count(spec: Spec) -> int:
    return math.prod(spec.shape) // spec.statistics


class _Reader:
    """Reads pieces of x̂, and of what follows from it, in fp32."""

    def __init__(self, spec: Spec, operands: Operands, saved: Saved) -> None:
        self.spec, self.normalised = spec, Normalised(spec, saved)
        self.parameters = spec.geometry.lines if spec.kind == "groupnorm" else spec.geometry.length
        self.weight, self.bias = self._spread(operands.weight, 1.0), self._spread(operands.bias, 0.0)

    def affine(self, normalised: Tensor, piece: Piece) -> Tensor:
        return (normalised * self.weight[piece[:2]]).add_(self.bias[piece[:2]])

    def gradient(self, dy: Tensor, piece: Piece) -> tuple[Tensor, Tensor]:
        """The gradient before the activation, and x̂. Both may be overwritten."""
        dz, normalised = widened(as_lines(dy, self.spec.geometry)[piece]), self.normalised[piece]
        if self.spec.activation is not None:
            dz = through_activation(dz, self.affine(normalised, piece), self.spec)
        return dz, normalised

    def _spread(self, parameter: Tensor | None, absent: float) -> Tensor:
        """As (samples, lines, 1), or (samples, rows, width) for rows, which pieces never cut."""
        values = self.normalised.rstd.new_full((1,), absent) if parameter is None else parameter.float()
        if self.spec.unit_offset and absent:
            values = values + 1
        values = values.view(-1, 1 if parameter is None else self.parameters)
        values = values[:, :, None] if self.spec.kind == "groupnorm" else values[:, None]
        return values.expand(*self.spec.geometry[:2], -1)
