"""LayerNorm and RMSNorm as Inductor should see them: operators that it can fuse with their neighbours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normsurgery.backends.contract import Norm
from normsurgery.core import operators


class FusibleNorm(torch.autograd.Function):
    """Keeps what the backends keep. Plain operators would leave the choice to the compiler, which keeps fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *fields: Any) -> Tensor:
        ctx.norm = norm = Norm(*fields)
        normalised, mean, rstd = operators.normalise(x, norm)
        if norm.keep == "input":
            ctx.save_for_backward(x, mean, rstd, weight, bias)
        else:
            # The compiler would keep the fp32 input and redo the cast, but it never redoes a flip.
            # One along a dimension of size 1 costs nothing.
            ctx.save_for_backward(normalised.to(torch.float16)[None].flip(0)[0], None, rstd, weight, bias)
        return operators.affine(normalised, weight, bias, norm).to(norm.out_dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        values, mean, rstd, weight, bias = ctx.saved_tensors
        norm, dy, normalised = ctx.norm, dy.float(), values.float()
        if norm.keep == "input":
            normalised = (normalised if mean is None else normalised - mean) * rstd
        row = list(range(-norm.size, 0))
        gradient = operators.affine(dy, weight, None, norm)
        dx = gradient - normalised * (gradient * normalised).mean(row, keepdim=True)
        if norm.kind == "layernorm":
            dx = dx - gradient.mean(row, keepdim=True)
        dw = None if weight is None else (dy * normalised).sum_to_size(weight.shape).to(weight.dtype)
        db = None if bias is None else dy.sum_to_size(bias.shape).to(bias.dtype)
        return (dx * rstd).to(norm.in_dtype), dw, db, *[None] * len(norm)
