"""The reference formula: the norms written in torch's differentiable operators."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from normsurgery.core.arguments import row_of
from normsurgery.spec import Call, Operands, Spec
from normsurgery.spec.activations import activate


def stock(call: Call, operands: Operands) -> Tensor:
    """What the model ran before surgery."""
    x, weight, bias = operands.x, operands.weight, operands.bias
    if call.unit_offset and weight is not None:
        weight = weight + 1
    if call.kind == "groupnorm":
        y = functional.group_norm(x, call.over, weight, bias, call.eps)
    elif call.kind == "layernorm":
        y = functional.layer_norm(x, row_of(call), weight, bias, call.eps)
    else:
        y = functional.rms_norm(x, list(row_of(call)), weight, call.eps)
        y = y if bias is None else y + bias
    return activate(y, call.activation)


def composite(spec: Spec, operands: Operands) -> Tensor:
    """The precision and dtypes of the backends, differentiable to any order and by any transform."""
    return finish(spec, operands, normalise(spec, operands.x)[0])


def normalise(spec: Spec, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """x̂, and the mean and rstd in the shape of `by_statistic`, all in fp32 or wider."""
    values, dims = by_statistic(spec, x.to(torch.promote_types(x.dtype, torch.float32)))
    mean = None
    if spec.kind != "rmsnorm":
        mean = values.mean(dims, keepdim=True)
        values = values - mean
    rstd = torch.rsqrt((values * values).mean(dims, keepdim=True) + spec.eps)
    return (values * rstd).reshape(x.shape), mean, rstd


def by_statistic(spec: Spec, x: Tensor) -> tuple[Tensor, list[int]]:
    """A view of `x`, and the dimensions of it that share one mean."""
    if spec.kind == "groupnorm":
        grouped = x.reshape(x.shape[0], spec.size, x.shape[1] // spec.size, *x.shape[2:])
        return grouped, list(range(2, grouped.dim()))
    return x, list(range(-spec.size, 0))


def finish(spec: Spec, operands: Operands, normalised: Tensor) -> Tensor:
    """The output, from x̂."""
    z = weighted(spec, operands.weight, normalised)
    if operands.bias is not None:
        z = z + _spread(spec, operands.bias, z)
    return activate(z, spec.activation).to(spec.out_dtype)


def weighted(spec: Spec, weight: Tensor | None, values: Tensor) -> Tensor:
    if weight is None:
        return values
    return values * (_spread(spec, weight, values) + 1 if spec.unit_offset else _spread(spec, weight, values))


def _spread(spec: Spec, parameter: Tensor, like: Tensor) -> Tensor:
    parameter = parameter.to(like.dtype)
    return parameter.reshape(-1, *[1] * (like.dim() - 2)) if spec.kind == "groupnorm" else parameter
