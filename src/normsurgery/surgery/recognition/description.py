"""What a norm class other than torch's computes, and how to run that on the backends."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery._compat import has_hooks_or_wrapper
from normsurgery.dispatch import in_groups
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Inputs, Parameters, replace_fields
from normsurgery.surgery.activations import (
    Activation,
    activation_of,
    is_identity,
    warn_of_hooks,
    why_unfusible,
)

INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_FRAMES_FIRST = (0, 2, 1, 3, 4)  # the order in memory of a clip that was made frame by frame


class NormSpec(NamedTuple):
    """What a module's `forward(x)` computes, or with a gate its `forward(x, gate)`.

    Attributes:
        kind: "groupnorm", "layernorm" or "rmsnorm".
        num_groups: Of a GroupNorm's channels, or of the last dimension of any other norm.
        normalized_shape: By default the weight's shape, or else the last dimension.
        unit_offset: A LayerNorm or RMSNorm scales by 1 + weight.
        channels_first: A LayerNorm or RMSNorm is over dimension 1. Its weight may be (C, 1, ...).
        then: Modules that the result goes through.
        casts_back: With `output_dtype="autocast"` too, the result has the dtype that the class gives it.
        factor: A constant that multiplies the weight.
        gate_activation: "silu" or "sigmoid".
        gate_first: The gate multiplies the input, and not the result.
    """

    kind: str
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    num_groups: int = 1
    normalized_shape: Sequence[int] | None = None
    unit_offset: bool = False
    channels_first: bool = False
    then: tuple[nn.Module, ...] = ()
    casts_back: bool = False
    factor: float = 1.0
    gate_activation: str | None = None
    gate_first: bool = False


Describe = Callable[[Any], NormSpec]
Prepared = tuple[Call, Tensor, Parameters, tuple[int, ...] | None]


def prepare(spec: NormSpec, x: Tensor, order: tuple[int, ...] | None) -> Prepared:
    """Return the call in our terms, without what follows the norm, and the permutation that the result still needs.

    Where the kernels can, they write the output's dimensions in that `order` in memory.
    """
    weight, bias = spec.weight, spec.bias if isinstance(spec.bias, Tensor) else None
    if spec.channels_first or spec.kind == "groupnorm" or (weight is not None and weight.dim() > 1):
        weight, bias = _shaped(spec, weight), _shaped(spec, bias)
    over: Any = row_shape(spec) or (x.shape[1:2] if spec.channels_first else x.shape[-1:])
    walked, dims, is_planar = _walked_order(spec, x.dim(), order), None, False
    if walked is not None:
        is_planar = walked[-1] != (1 if spec.channels_first else x.dim() - 1)
        if spec.channels_first and walked == _FRAMES_FIRST:
            x = x.transpose(1, 2).contiguous().transpose(1, 2)
        else:
            if walked != tuple(range(x.dim())):
                x, dims = x.permute(walked), tuple([walked.index(dim) for dim in range(x.dim())])
            x = x.contiguous() if is_planar else x
    call = Call(
        spec.kind,
        spec.num_groups if spec.kind == "groupnorm" else over,
        spec.eps,
        unit_offset=spec.unit_offset,
        channels_first=is_planar,
        gate_activation=spec.gate_activation or "silu",
        gate_first=spec.gate_first,
        row_groups=1 if spec.kind == "groupnorm" else spec.num_groups,
    )
    if spec.factor != 1:
        if weight is None:
            shape = x.shape[1:2] if spec.kind == "groupnorm" else over
            weight = x.new_ones(shape, dtype=torch.float32)
        weight = (weight.float() + 1 if spec.unit_offset else weight.float()) * spec.factor
        call = replace_fields(call, unit_offset=False)
    return call, x, Parameters(weight, bias), dims


def _walked_order(spec: NormSpec, rank: int, order: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """Return the order in which a row kernel takes the input's dimensions. None is the input's own."""
    if spec.kind == "groupnorm" or spec.num_groups > 1 or spec.gate_activation or len(row_shape(spec)) > 1:
        return None
    along = 1 if spec.channels_first else rank - 1
    if order is not None and (order[-1] == along or (rank > 2 and order[1] == along)):
        return order
    if spec.channels_first and order == _FRAMES_FIRST:
        return order
    return (*[dim for dim in range(rank) if dim != along], along)


def needs_laying_out(spec: NormSpec, order: tuple[int, ...]) -> bool:
    """Return whether the output has to be copied into that order, which a later view may rely on."""
    walked = _walked_order(spec, len(order), order) or tuple(range(len(order)))
    return spec.kind != "groupnorm" and walked != order


def memory_order(x: Tensor) -> tuple[int, ...]:
    """Return its dimensions from the outermost in memory to the innermost. The commonest orders are tried first."""
    rank, strides = x.dim(), x.stride()
    if x.is_contiguous():
        return tuple(range(rank))
    for order in ((0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))) if rank > 2 else ():
        if x.permute(order).is_contiguous():
            return order
    outermost_first: list[int] = []
    for dim in range(rank):  # Dynamo cannot sort symbolic strides
        outermost_first.insert(
            len([other for other in outermost_first if strides[other] >= strides[dim]]), dim
        )
    return tuple(outermost_first)


def _shaped(spec: NormSpec, parameter: Tensor | None) -> Tensor | None:
    """Drop the dimensions of size 1 that the class needs for broadcasting."""
    if parameter is None or parameter.dim() == 1 or has_heads(spec):
        return parameter
    return parameter.flatten() if spec.kind == "groupnorm" else parameter.reshape(row_shape(spec))


def has_heads(spec: NormSpec) -> bool:
    """Return whether the groups are dimension -2 of the input already, as for a norm of each attention head."""
    is_grouped = spec.kind != "groupnorm" and spec.num_groups > 1
    return is_grouped and spec.weight is not None and spec.weight.shape == (spec.num_groups, *row_shape(spec))


def run_spec(
    spec: NormSpec,
    inputs: Inputs,
    prepared: Prepared,
    order: tuple[int, ...] | None,
    options: ComputeOptions,
    run: Callable,
) -> Tensor:
    """`run` is `dispatch`, or something that stands in for it."""
    call, rows, parameters, dims = prepared
    activation = fused_activation(spec, options)[0] if spec.then else None
    if activation is not None:
        call = replace_fields(call, activation=activation.name, negative_slope=activation.negative_slope)
    given = inputs if rows is inputs.x else Inputs(rows)
    if call.row_groups == 1 or has_heads(spec):
        y = run(call, given, parameters, options).y
    else:
        y = in_groups(call, given, parameters, options, run).y
    y = y if dims is None else y.permute(dims)
    if order is not None and needs_laying_out(spec, order):
        y = y.permute(order).contiguous().permute([order.index(dim) for dim in range(y.dim())])
    for module in spec.then if activation is None else ():
        warn_of_hooks(module)
        y = module(y)
    return y


def fits_shape(spec: NormSpec, shape: torch.Size) -> bool:
    """A class may broadcast its weight, or treat another width in another way."""
    if spec.kind == "groupnorm" or spec.channels_first:
        channels = math.prod(row_shape(spec)) if spec.weight is None else spec.weight.numel()
        return len(shape) > 1 and (shape[1] == channels or (spec.weight is None and not row_shape(spec)))
    row = (spec.num_groups, *row_shape(spec)) if has_heads(spec) else row_shape(spec)
    return len(shape) > 0 and (not row or shape[-len(row) :] == row)


def row_shape(spec: NormSpec) -> tuple[int, ...]:
    """Return an empty shape where the module takes rows of any width."""
    if spec.normalized_shape is not None:
        return tuple(spec.normalized_shape)
    if spec.weight is None:
        return ()
    return (spec.weight.numel(),) if spec.channels_first else tuple(spec.weight.shape)


def fixed_dims(spec: NormSpec, rank: int) -> Sequence[int]:
    """Return the dimensions of the input whose sizes the module settles."""
    if spec.kind == "groupnorm" or spec.channels_first:
        return [1]
    return range(rank - len(row_shape(spec) or (0,)) - has_heads(spec), rank)


def fused_activation(spec: NormSpec, options: ComputeOptions) -> tuple[Activation | None, str]:
    """Return the activation that `spec.then` amounts to if it can run in the norm's kernel, or else why not."""
    acting = [module for module in spec.then if not is_identity(module) or has_hooks_or_wrapper(module)]
    if len(acting) != 1:
        return None, "its output does not go straight to an activation"
    activation = activation_of(acting[0])
    reason = why_unfusible(acting[0], activation, options)
    return None if reason else activation, reason
