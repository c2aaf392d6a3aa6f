"""LayerNorm and RMSNorm as Inductor should see them: operators that it can fuse with their neighbours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normsurgery.core import operators
from normsurgery.spec import Operands, Spec
from normsurgery.spec.activations import through_activation


class FusibleNorm(torch.autograd.Function):
    """Keeps what the backends keep. Plain operators would leave the choice to the compiler, which keeps fp32."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """The operands, then the fields of the spec."""
        count = len(Operands._fields)
        operands = x, weight, bias = Operands(*arguments[:count])
        ctx.spec = spec = Spec(*arguments[count:])
        normalised, mean, rstd = operators.normalise(spec, x)
        if spec.keep == "input":
            ctx.save_for_backward(x, mean, rstd, weight, bias)
        else:
            # The compiler would keep the fp32 input and redo the cast, but it never redoes a flip.
            # One along a dimension of size 1 costs nothing.
            ctx.save_for_backward(normalised.to(torch.float16)[None].flip(0)[0], None, rstd, weight, bias)
        return operators.finish(spec, operands, normalised)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        values, mean, rstd, weight, bias = ctx.saved_tensors
        spec, dy, normalised = ctx.spec, dy.float(), values.float()
        if spec.keep == "input":
            normalised = (normalised if mean is None else normalised - mean) * rstd
        if spec.activation is not None:
            dy = through_activation(
                dy, operators.affine(spec, Operands(None, weight, bias), normalised), spec
            )
        row = operators.by_statistic(spec, dy)[1]
        gradient = operators.weighted(spec, weight, dy)
        dx = gradient - normalised * (gradient * normalised).mean(row, keepdim=True)
        if spec.kind == "layernorm":
            dx = dx - gradient.mean(row, keepdim=True)
        dw, db = _gradient(spec, weight, dy * normalised), _gradient(spec, bias, dy)
        return (dx * rstd).to(spec.in_dtype), dw, db, *[None] * len(spec)


def _gradient(spec: Spec, parameter: Tensor | None, terms: Tensor) -> Tensor | None:
    if parameter is None:
        return None
    total = terms.sum_to_size(operators.spread_over(spec, parameter, terms).shape)
    return total.reshape(parameter.shape).to(parameter.dtype)
