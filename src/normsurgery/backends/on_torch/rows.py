"""LayerNorm and RMSNorm from torch operators: an implementation of `contract.Backend`."""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.contract import Gradients, Norm, Saved, Wanted, geometry, new_floats, new_statistics
from normsurgery.backends.on_torch.pieces import as_float, as_gradient, as_lines, piece_size, pieces, widened
from normsurgery.backends.on_torch.storage import Normalised, keep


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    y, source = _normalise(x, weight, bias, norm)
    return y, keep(source, norm)


def backward(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> Gradients:
    """Always in fp32 pieces: on 16-bit input torch's CPU kernel adds dW and dB up in 16 bits."""
    normalised = Normalised(saved, norm)
    shape = normalised.shape
    scale = _scale(weight, shape.length, norm, dy)
    dx = torch.empty_like(saved.values, dtype=norm.in_dtype) if wanted.input else None
    dw, db = new_floats(dy, shape.length).zero_(), new_floats(dy, shape.length).zero_()
    incoming = as_lines(dy, shape)
    for piece in pieces(shape, piece_size(dy)):
        rstd = normalised.rstd[piece]
        if normalised.mean is not None:
            part, mean = normalised.values[piece].float(), normalised.mean[piece]
            parts = torch.ops.aten.native_layer_norm_backward.default(
                incoming[piece].float(), part, (shape.length,), mean, rstd, scale, scale, wanted
            )
        else:
            parts = _gradients(widened(incoming[piece]), normalised[piece], rstd, scale, norm, wanted)
        if dx is not None:
            as_lines(dx, shape)[piece] = parts[0]
        if wanted.weight:
            dw += parts[1]
        if wanted.bias:
            db += parts[2]
    return Gradients(dx, as_gradient(dw, weight, wanted.weight), as_gradient(db, bias, wanted.bias))


def rebuild(saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    if saved.raw:
        return _normalise(saved.values, weight, bias, norm)[0]
    normalised = Normalised(saved, norm)
    shape, y = normalised.shape, torch.empty_like(saved.values, dtype=norm.out_dtype)
    scale, shift = _scale(weight, shape.length, norm, y), as_float(bias, shape.length, 0, y)
    for piece in pieces(shape, piece_size(y)):
        as_lines(y, shape)[piece] = torch.addcmul(shift, normalised[piece], scale)
    return y


def _normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    shape = geometry(x, norm)
    scale, shift = _scale(weight, shape.length, norm, x), as_float(bias, shape.length, 0, x)
    # Only the CPU kernel takes 16-bit input with fp32 parameters and statistics.
    if norm.kind == "layernorm" and x.dtype == norm.out_dtype and (x.is_cpu or x.dtype == torch.float32):
        row = x.shape[-norm.size :]
        y, means, rstds = torch.native_layer_norm(x, row, scale.view(row), shift.view(row), norm.eps)
        return y, Saved(x, None, means.view(-1), rstds.view(-1), True)

    y, (mean, rstd) = torch.empty_like(x, dtype=norm.out_dtype), new_statistics(x, norm)
    values, output = as_lines(x, shape), as_lines(y, shape)
    for piece in pieces(shape, piece_size(x)):
        part = values[piece].float()
        if mean is not None:
            z, means, rstds = torch.native_layer_norm(part, (shape.length,), scale, shift, norm.eps)
            mean[piece[1]] = means.view(-1)
        else:
            z = part.square()
            rstds = z.mean(2, keepdim=True).add_(norm.eps).rsqrt_()
            torch.mul(part, rstds, out=z).mul_(scale)
            if bias is not None:
                z += shift
        output[piece], rstd[piece[1]] = z, rstds.view(-1)
    return y, Saved(x, None, mean, rstd, True)


def _gradients(
    dy: Tensor, normalised: Tensor, rstd: Tensor, scale: Tensor, norm: Norm, wanted: Wanted
) -> Gradients:
    """Of one piece, whose `dy` is overwritten."""
    product = dy * normalised
    dw = product.sum((0, 1)) if wanted.weight else None
    db = dy.sum((0, 1)) if wanted.bias else None
    if not wanted.input:
        return Gradients(None, dw, db)
    dx = dy.mul_(scale)
    if norm.kind == "layernorm":
        dx -= dx.mean(2, keepdim=True)
    slope = product.mul_(scale).mean(2, keepdim=True)
    return Gradients(dx.sub_(normalised.mul_(slope)).mul_(rstd), dw, db)


def _scale(weight: Tensor | None, width: int, norm: Norm, like: Tensor) -> Tensor:
    scale = as_float(weight, width, 1, like)
    return scale + 1 if norm.unit_offset else scale
