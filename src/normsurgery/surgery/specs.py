"""What a norm class other than torch's computes, and how to run that on the backends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery.dispatch import dispatch, in_groups
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Inputs, Parameters, changed
from normsurgery.surgery.activations import Activation, activation_of, is_identity, is_observed, why_unfusible

INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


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


class Description(NamedTuple):
    """What surgery has inferred about a module, which holds it as a plain tuple. The strings name its attributes."""

    kind: str
    eps: str | float | None = 0.0
    weight: str | None = None
    bias: str | None = None
    num_groups: int = 1
    normalized_shape: tuple[int, ...] | None = None
    unit_offset: bool = False
    channels_first: bool = False
    factor: float = 1.0
    gate_activation: str | None = None
    gate_first: bool = False
    settings: tuple[tuple[str, Any], ...] = ()  # it holds only while these other attributes have these values


def described(description: Description, module: Any) -> NormSpec:
    eps, weight, bias = description.eps, description.weight, description.bias
    return NormSpec(
        description.kind,
        getattr(module, eps) if isinstance(eps, str) else eps,  # type: ignore[arg-type]
        None if weight is None else getattr(module, weight),
        None if bias is None else getattr(module, bias),
        description.num_groups,
        description.normalized_shape,
        description.unit_offset,
        description.channels_first,
        factor=description.factor,
        gate_activation=description.gate_activation,
        gate_first=description.gate_first,
    )


class Probed(NamedTuple):
    """What the probe found out about one module, which holds it as a plain tuple."""

    ranks: tuple[int, ...] = ()  # of the inputs that the description holds for; empty for 0.1.0's rule
    has_own_dtype: bool = (
        False  # it casts around the norm, and so keeps its dtype with `output_dtype="autocast"` too
    )
    keeps_layout: bool = False  # a channels-first norm returns contiguous output for contiguous input
    is_elementwise: bool = False  # a LayerNorm keeps a permuted layout, as every RMSNorm class does
    may_lack_gate: bool = False  # without its gate, it is the plain norm


class Prepared(NamedTuple):
    call: Call
    x: Tensor
    parameters: Parameters
    dims: tuple[int, ...] | None = None  # that the result is permuted by


Describe = Callable[[Any], NormSpec]


def prepare(spec: NormSpec, x: Tensor, probed: Probed) -> Prepared:
    """The call in our terms, without what follows the norm."""
    weight, bias = spec.weight, spec.bias if isinstance(spec.bias, Tensor) else None
    if spec.channels_first or spec.kind == "groupnorm" or (weight is not None and weight.dim() > 1):
        weight, bias = _shaped(spec, weight), _shaped(spec, bias)
    over: Any = row_shape(spec) or (x.shape[1:2] if spec.channels_first else x.shape[-1:])
    dims, rank, planar = None, x.dim(), spec.channels_first and probed.keeps_layout
    if spec.channels_first and not planar:
        x, dims = x.movedim(1, -1), (0, rank - 1, *range(1, rank - 1))
    elif is_elementwise(spec, probed) and not planar and len(over) == 1 and rank > 2 and not is_in_order(x):
        # It keeps the layout that a `movedim` has left.
        if spec.num_groups == 1 and spec.gate_activation is None and is_in_order(x.movedim(-1, 1)):
            x, dims, planar = x.movedim(-1, 1), (0, *range(2, rank), 1), True
    call = Call(
        spec.kind,
        spec.num_groups if spec.kind == "groupnorm" else over,
        spec.eps,
        unit_offset=spec.unit_offset,
        channels_first=planar,
        gate_activation=spec.gate_activation or "silu",
        gate_first=spec.gate_first,
        row_groups=1 if spec.kind == "groupnorm" else spec.num_groups,
    )
    if spec.factor != 1:
        if weight is None:
            weight = x.new_ones(x.shape[1:2] if spec.kind == "groupnorm" else over, dtype=torch.float32)
        weight = (weight.float() + 1 if spec.unit_offset else weight.float()) * spec.factor
        call = changed(call, unit_offset=False)
    return Prepared(call, x, Parameters(weight, bias), dims)


def _shaped(spec: NormSpec, parameter: Tensor | None) -> Tensor | None:
    """Without the ones that the class needs for broadcasting."""
    if parameter is None or parameter.dim() == 1 or has_heads(spec):
        return parameter
    return parameter.flatten() if spec.kind == "groupnorm" else parameter.reshape(row_shape(spec))


def has_heads(spec: NormSpec) -> bool:
    """Whether the groups are dimension -2 of the input already, as for a norm of each attention head."""
    is_grouped = spec.kind != "groupnorm" and spec.num_groups > 1
    return is_grouped and spec.weight is not None and spec.weight.shape == (spec.num_groups, *row_shape(spec))


def run_spec(
    spec: NormSpec, inputs: Inputs, probed: Probed, options: ComputeOptions, run: Any = dispatch
) -> Tensor:
    """`run` stands in for the backends."""
    call, rows, parameters, dims = prepare(spec, inputs.x, probed)
    activation = fused_activation(spec, options)[0] if spec.then else None
    if activation is not None:
        call = changed(call, activation=activation.name, negative_slope=activation.negative_slope)
    given = inputs if rows is inputs.x else Inputs(rows)
    if call.row_groups == 1 or has_heads(spec):
        y = run(call, given, parameters, options).y
    else:
        y = in_groups(call, given, parameters, options, run).y
    if needs_laying_out(spec, probed, call, rows):
        laid_out = torch.empty_like(rows, dtype=y.dtype)
        y = y if laid_out.is_contiguous() else laid_out.copy_(y)
    y = y if dims is None else y.permute(dims)
    for module in spec.then if activation is None else ():
        y = module(y)
    return y


def is_elementwise(spec: NormSpec, probed: Probed) -> bool:
    return spec.kind == "rmsnorm" or probed.is_elementwise


def needs_laying_out(spec: NormSpec, probed: Probed, call: Call, x: Tensor) -> bool:
    """A class that is written elementwise keeps any other permuted layout too, and a later view may need it."""
    return is_elementwise(spec, probed) and not call.channels_first and not is_in_order(x)


def is_in_order(x: Tensor) -> bool:
    """Whether it is contiguous, or a slice of something that is."""
    if x.is_contiguous():
        return True
    strides = [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
    return all(strides[index] >= strides[index + 1] > 0 for index in range(len(strides) - 1))


def row_shape(spec: NormSpec) -> tuple[int, ...]:
    """Empty where the module takes rows of any width."""
    if spec.normalized_shape is not None:
        return tuple(spec.normalized_shape)
    if spec.weight is None:
        return ()
    return (spec.weight.numel(),) if spec.channels_first else tuple(spec.weight.shape)


def fixed_dims(spec: NormSpec, rank: int) -> Sequence[int]:
    """The dimensions of the input whose sizes the module settles."""
    if spec.kind == "groupnorm" or spec.channels_first:
        return [1]
    return range(rank - len(row_shape(spec) or (0,)) - has_heads(spec), rank)


def fused_activation(spec: NormSpec, options: ComputeOptions) -> tuple[Activation | None, str]:
    """The activation that `spec.then` amounts to if it can run in the norm's kernel, or else why not."""
    acting = [module for module in spec.then if not is_identity(module) or is_observed(module)]
    if len(acting) != 1:
        return None, "its output does not go straight to an activation"
    activation = activation_of(acting[0])
    reason = why_unfusible(acting[0], activation, options)
    return None if reason else activation, reason
