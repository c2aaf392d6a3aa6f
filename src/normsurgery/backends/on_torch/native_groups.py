"""Contiguous GroupNorm on torch's own kernels, in one pass over pieces that hold whole groups."""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.contract import Gradients, Norm, Saved, Wanted, geometry, new_floats
from normsurgery.backends.on_torch.activations import activate_, through_activation_
from normsurgery.backends.on_torch.pieces import as_float, as_gradient, as_lines, piece_size, pieces, widened
from normsurgery.backends.on_torch.storage import per_line


def suits(x: Tensor, norm: Norm) -> bool:
    if not x.is_contiguous() or _is_ambiguous(x):
        return False
    # The kernels give each thread whole groups, so a piece needs at least two.
    return _needs_no_copy(x, norm) or 2 * x.numel() <= piece_size(x) * x.shape[0] * norm.size


def _is_ambiguous(x: Tensor) -> bool:
    """Whether torch might take its channels-last kernel even so."""
    return x.shape[1] == 1 or x.numel() == x.shape[0] * x.shape[1]


def _needs_no_copy(x: Tensor, norm: Norm) -> bool:
    """Only the CPU kernels take 16-bit input with fp32 parameters and statistics."""
    same_dtype = norm.in_dtype == norm.out_dtype
    return norm.activation is None and same_dtype and (x.is_cpu or norm.in_dtype == torch.float32)


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    shape = geometry(x, norm)
    scale, shift = as_float(weight, shape.lines, 1, x), as_float(bias, shape.lines, 0, x)
    if _needs_no_copy(x, norm):
        y, mean, rstd = torch.native_group_norm(x, scale, shift, *shape[:3], norm.size, norm.eps)
        return y, Saved(x, None, mean.view(-1), rstd.view(-1), True)

    group = shape.lines // norm.size
    y = torch.empty_like(x, dtype=norm.out_dtype)
    values, output, means, rstds = as_lines(x, shape), as_lines(y, shape), [], []
    for piece in pieces(shape, piece_size(x), group):
        part = values[piece].float()
        samples, lines, length = part.shape
        z, mean, rstd = torch.native_group_norm(
            part, scale[piece[1]], shift[piece[1]], samples, lines, length, lines // group, norm.eps
        )
        output[piece] = activate_(z, norm.activation)
        means.append(mean.view(-1))
        rstds.append(rstd.view(-1))
    return y, Saved(x, None, torch.cat(means), torch.cat(rstds), True)


def backward(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> Gradients:
    assert saved.mean is not None
    shape, mask = geometry(dy, norm), (wanted.input, True, True)
    scale = as_float(weight, shape.lines, 1, dy)
    if _needs_no_copy(dy, norm):
        mean, rstd = saved.mean.view(-1, norm.size), saved.rstd.view(-1, norm.size)
        dx, dw, db = torch.ops.aten.native_group_norm_backward.default(
            dy, saved.values, mean, rstd, scale, *shape[:3], norm.size, mask
        )
        return Gradients(dx, as_gradient(dw, weight, wanted.weight), as_gradient(db, bias, wanted.bias))

    group, done = shape.lines // norm.size, 0
    gain = per_line(saved.rstd, shape) * scale[:, None]
    offset = as_float(bias, shape.lines, 0, dy)[:, None] - per_line(saved.mean, shape) * gain
    dx = torch.empty_like(saved.values) if wanted.input else None
    dw, db = new_floats(dy, shape.lines).zero_(), new_floats(dy, shape.lines).zero_()
    values, incoming = as_lines(saved.values, shape), as_lines(dy, shape)
    for piece in pieces(shape, piece_size(dy), group):
        part, dz = values[piece].float(), widened(incoming[piece])
        if norm.activation is not None:
            through_activation_(dz, (part * gain[piece]).add_(offset[piece]), norm.activation)
        samples, groups = part.shape[0], part.shape[1] // group
        mean, rstd = (
            s[done : done + samples * groups].view(samples, groups) for s in (saved.mean, saved.rstd)
        )
        done += samples * groups
        dx_part, dw_part, db_part = torch.ops.aten.native_group_norm_backward.default(
            dz, part, mean, rstd, scale[piece[1]], *part.shape, groups, mask
        )
        dw[piece[1]].add_(dw_part)
        db[piece[1]].add_(db_part)
        if dx is not None:
            as_lines(dx, shape)[piece] = dx_part
    return Gradients(dx, as_gradient(dw, weight, wanted.weight), as_gradient(db, bias, wanted.bias))
