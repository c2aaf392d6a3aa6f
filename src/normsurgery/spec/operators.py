"""The reference formula: the norms written in torch's differentiable operators."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from normsurgery.spec import Call, Inputs, Outputs, Parameters, Spec, replace_fields, row_of
from normsurgery.spec.activations import activate, gated

# A norm of one tensor over its usual dimensions, with nothing around it but an activation.
PlainNorm = Callable[[Call, Tensor, Parameters], Tensor]


def stock(call: Call, x: Tensor, parameters: Parameters) -> Tensor:
    """Return what the model ran before surgery."""
    weight, bias = parameters.weight, parameters.bias
    if call.unit_offset and weight is not None:
        weight = weight + 1
    if call.kind == "groupnorm":
        y = functional.group_norm(x, call.groups_or_shape, weight, bias, call.eps)
    elif call.kind == "layernorm":
        y = functional.layer_norm(x, row_of(call), weight, bias, call.eps)
    else:
        y = functional.rms_norm(x, list(row_of(call)), weight, call.eps)
        y = y if bias is None else y + bias
    return activate(y, call)


def is_plain(call: Call, inputs: Inputs) -> bool:
    """Return whether a `PlainNorm` computes all of it."""
    return (
        not call.channels_first
        and call.row_groups == 1
        and sum([tensor is not None for tensor in inputs]) <= 1
    )


def unfused(call: Call, inputs: Inputs, parameters: Parameters, norm: PlainNorm) -> Outputs:
    """Each step as an operator of its own, around a plain `norm`."""
    if is_plain(call, inputs):
        return Outputs(norm(call, inputs.x, parameters))
    total = None if inputs.residual is None else inputs.x + inputs.residual
    x = inputs.x if total is None else total
    x = x if inputs.add is None else x + inputs.add
    if inputs.gate is not None and call.gate_first:
        x = gated(x, inputs.gate, call.gate_activation).to(x.dtype)
    plain = replace_fields(call, activation=None, channels_first=False, row_groups=1)
    own = parameters if call.row_groups == 1 else Parameters()
    y = norm(plain, x.movedim(1, -1) if call.channels_first else x, own)
    y = y.movedim(-1, 1) if call.channels_first else y
    dtype, by_channel = y.dtype, call.kind == "groupnorm" or call.channels_first
    if call.row_groups > 1 and parameters.weight is not None:
        y = y * (parameters.weight + 1 if call.unit_offset else parameters.weight)
    if call.row_groups > 1 and parameters.bias is not None:
        y = y + parameters.bias
    if inputs.gate is not None and not call.gate_first:
        y = gated(y, inputs.gate, call.gate_activation)
    if inputs.scale is not None:
        scale = spread(inputs.scale, y.dim(), by_channel, True)
        y = y * (1 + scale if call.scale_offset else scale)
    if inputs.shift is not None:
        y = y + spread(inputs.shift, y.dim(), by_channel, True)
    return Outputs(activate(y, call).to(dtype), total)


def composite(spec: Spec, inputs: Inputs, parameters: Parameters) -> Tensor:
    """Compute the norm with the backends' precision and dtypes, differentiably to any order and by any transform."""
    x = inputs.x if inputs.add is None else inputs.x.float() + inputs.add
    if inputs.gate is None:
        return finish(spec, parameters, normalise(spec, x)[0])
    x = gated(x, inputs.gate, spec.gate_activation) if spec.gate_first else x
    y = affine(spec, parameters, normalise(spec, x)[0])
    gate, shift = [
        spread(each, y.dim(), spec.by_channel, True) if spec.modulates and each is not None else each
        for each in (inputs.gate, inputs.shift)
    ]
    y = y if spec.gate_first else gated(y, gate, spec.gate_activation)
    return activate(y if shift is None else y + shift, spec).to(spec.out_dtype)


def normalise(spec: Spec, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return x̂, and the mean and rstd in the shape of `by_statistic`, all in fp32 or wider."""
    values, dims = by_statistic(spec, x.to(torch.promote_types(x.dtype, torch.float32)))
    mean = None
    if spec.kind != "rmsnorm":
        mean = values.mean(dims, keepdim=True)
        values = values - mean
    rstd = torch.rsqrt((values * values).mean(dims, keepdim=True) + spec.eps)
    return (values * rstd).reshape(x.shape), mean, rstd


def by_statistic(spec: Spec, x: Tensor) -> tuple[Tensor, list[int]]:
    """Return a view of `x`, and the dimensions of it that share one mean."""
    if spec.kind == "groupnorm":
        grouped = x.reshape(x.shape[0], spec.size, x.shape[1] // spec.size, *x.shape[2:])
        return grouped, list(range(2, grouped.dim()))
    return x, [1] if spec.channels_first else list(range(-spec.size, 0))


def finish(spec: Spec, parameters: Parameters, normalised: Tensor) -> Tensor:
    """Return the output, from x̂."""
    return activate(affine(spec, parameters, normalised), spec).to(spec.out_dtype)


def affine(spec: Spec, parameters: Parameters, normalised: Tensor) -> Tensor:
    z = weighted(spec, parameters.weight, normalised)
    return z if parameters.bias is None else z + spread_over(spec, parameters.bias, z)


def weighted(spec: Spec, weight: Tensor | None, values: Tensor) -> Tensor:
    if weight is None:
        return values
    weight = spread_over(spec, weight, values)
    return values * (weight + 1 if spec.unit_offset else weight)


def spread_over(spec: Spec, parameter: Tensor, like: Tensor) -> Tensor:
    return spread(parameter.to(like.dtype), like.dim(), spec.by_channel, spec.per_sample)


def spread(parameter: Tensor, rank: int, by_channel: bool, per_sample: bool) -> Tensor:
    """Return a view that broadcasts against an activation of that rank."""
    if by_channel:
        return parameter[(..., *[None] * (rank - 2))]
    return parameter[(slice(None), *[None] * (rank - parameter.dim()))] if per_sample else parameter
