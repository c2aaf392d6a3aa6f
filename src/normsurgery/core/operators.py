"""The norms written in torch's differentiable operators, for whatever the backends cannot serve."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from normsurgery.backends.contract import Norm
from normsurgery.core.arguments import Call, row_of


def stock(x: Tensor, call: Call) -> Tensor:
    """What the model ran before surgery. Exported graphs get this."""
    weight = call.weight + 1 if call.unit_offset and call.weight is not None else call.weight
    if call.kind == "groupnorm":
        y = functional.group_norm(x, call.over, weight, call.bias, call.eps)  # type: ignore[arg-type]
    elif call.kind == "layernorm":
        y = functional.layer_norm(x, row_of(call), weight, call.bias, call.eps)  # type: ignore[arg-type]
    else:
        y = functional.rms_norm(x, list(row_of(call)), weight, call.eps)
        y = y if call.bias is None else y + call.bias
    return y if call.activation is None else getattr(functional, call.activation)(y)


def composite(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    """The precision and dtypes of the backends, differentiable to any order and by any transform."""
    return affine(normalise(x, norm)[0], weight, bias, norm).to(norm.out_dtype)


def normalise(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None, Tensor]:
    """x̂, and the mean and rstd in the shape of `by_statistic`, all in fp32 or wider."""
    values, dims = by_statistic(x.to(torch.promote_types(x.dtype, torch.float32)), norm)
    mean = None
    if norm.kind != "rmsnorm":
        mean = values.mean(dims, keepdim=True)
        values = values - mean
    rstd = torch.rsqrt((values * values).mean(dims, keepdim=True) + norm.eps)
    return (values * rstd).reshape(x.shape), mean, rstd


def by_statistic(x: Tensor, norm: Norm) -> tuple[Tensor, list[int]]:
    """A view of `x`, and the dimensions of it that share one mean."""
    if norm.kind == "groupnorm":
        grouped = x.reshape(x.shape[0], norm.size, x.shape[1] // norm.size, *x.shape[2:])
        return grouped, list(range(2, grouped.dim()))
    return x, list(range(-norm.size, 0))


def affine(normalised: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    def spread(parameter: Tensor) -> Tensor:
        parameter = parameter.to(normalised.dtype)
        return parameter.reshape(-1, *[1] * (normalised.dim() - 2)) if norm.kind == "groupnorm" else parameter

    z = normalised
    if weight is not None:
        z = z * (spread(weight) + 1 if norm.unit_offset else spread(weight))
    if bias is not None:
        z = z + spread(bias)
    return z if norm.activation is None else getattr(functional, norm.activation)(z)
