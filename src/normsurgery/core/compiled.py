"""A norm under `torch.compile`: what the graph gets, and how the compiler is told to rebuild the output."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from normsurgery.core import custom_ops
from normsurgery.core.fusible import FusibleNorm
from normsurgery.spec import Operands, Spec, changed


def run(spec: Spec, operands: Operands, backend: str) -> Tensor:
    # Fused with the residual sum beside it, a row norm moves fewer bytes than any opaque kernel can.
    if spec.kind == "groupnorm" or backend != "auto" or spec.keep not in ("input", "half"):
        return custom_ops.run(spec, operands, backend)[0]
    x, *others = operands
    # Without the shape, whose symbols Dynamo 2.7 cannot hand to backward.
    fields = [() if name == "shape" else value for name, value in zip(Spec._fields, spec)]
    return FusibleNorm.apply(x.contiguous(), *others, *fields)


def recomputed(spec: Spec, operands: Operands, backend: str) -> Tensor:
    """The compiler repeats in backward only what it ran in forward, so the output has to come from what is kept.

    An output from 8-bit codes would be too coarse, so 16 bits are kept whatever the format.
    """
    if spec.in_dtype is not torch.float32 or spec.out_dtype is torch.float32:
        exact = changed(spec, keep="input")
        return checkpoint(
            lambda *tensors: run(exact, Operands(*tensors), backend), *operands, use_reentrant=False
        )
    half = changed(spec, keep="half")
    y, kept, _, _, rstd = custom_ops.run(half, operands, backend)

    def rebuilt(y: Tensor, *tensors: Any) -> Tensor:
        return _InPlaceOf.apply(custom_ops.rebuild(half, tensors, backend), y)

    parameters = [t if t is None else t.detach() for t in (operands.weight, operands.bias)]
    return checkpoint(rebuilt, y, kept, rstd, *parameters, use_reentrant=False)


class _InPlaceOf(torch.autograd.Function):
    """The first argument's value, in the second's place in the graph. The compiler drops the copy."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, original: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient
