"""A scale and a shift for each sample and channel, and how they fold into a weight and a bias."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normsurgery.core.arguments import DTYPES, dtype_of
from normsurgery.spec import Call, Inputs, Parameters, replace_fields


def by_sample(value: Tensor, call: Call, shape: torch.Size, channels: tuple[int, ...]) -> Tensor | None:
    """Return `value`, which broadcasts against the input, as (samples or 1, *channels). None if it varies otherwise."""
    rank = len(shape)
    first = 1 if call.kind == "groupnorm" or call.channels_first else rank - len(channels)
    if value.dim() > rank or first == 0:
        return None
    sizes = [1] * (rank - value.dim()) + list(value.shape)
    for dim in range(rank):
        may_vary = dim == 0 or first <= dim < first + len(channels)
        if sizes[dim] != 1 and not (may_vary and sizes[dim] == shape[dim]):
            return None
    compact = value.reshape(sizes[0], *sizes[first : first + len(channels)])
    return compact if compact.shape[1:] == channels else compact.expand(sizes[0], *channels)


def checked_modulation(
    name: str, value: Any, call: Call, x: Tensor, channels: tuple[int, ...]
) -> Tensor | None:
    """Check a function's `scale`, `shift` or `add`, and return it in the form that dispatch takes."""
    if value is None:
        return None
    if dtype_of(value) not in DTYPES:
        raise TypeError(f"{name} must be a floating-point tensor of 16 bits or more, not {dtype_of(value)}.")
    if value.device != x.device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {x.device}.")
    if x.dim() == len(channels):
        raise ValueError(f"{name} needs an input with a dimension for the samples, not {tuple(x.shape)}.")
    if value.dim() > 1 and value.shape[1:] == channels and value.shape[0] in (1, x.shape[0]):
        return value
    if value.dim() == x.dim() and (compact := by_sample(value, call, x.shape, channels)) is not None:
        return compact
    if value.shape == x.shape and call.kind != "groupnorm" and not call.channels_first:
        return value
    raise ValueError(
        f"{name} must have one value for each sample and channel: shape {(x.shape[0], *channels)}, or that with ones "
        "for the input's other dimensions. A norm over the last dimensions also takes the input's own shape. "
        f"It has shape {tuple(value.shape)}."
    )


def folded(call: Call, inputs: Inputs, parameters: Parameters) -> tuple[Call, Inputs, Parameters]:
    """Return the same norm with scale and shift in its weight and bias. These are small, and autograd unfolds them.

    It serves a compiler, and a scale that all samples share. Otherwise the kernels fold them.
    """
    weight, bias, unit_offset = parameters.weight, parameters.bias, call.unit_offset
    scale, shift = inputs.scale, inputs.shift
    # The GroupNorm kernels add no 1 to a weight.
    can_be_weight = weight is None and bias is None and not (call.scale_offset and call.kind == "groupnorm")
    if scale is not None and can_be_weight:
        weight, unit_offset = scale, call.scale_offset
    elif scale is not None:
        gain = _wide(scale) + 1 if call.scale_offset else _wide(scale)
        weight = gain if weight is None else gain * (_wide(weight) + 1 if unit_offset else weight)
        bias, unit_offset = None if bias is None else gain * bias, False
    if shift is not None:
        bias = shift if bias is None else _wide(bias) + shift
    widest = scale if shift is None else shift if scale is None or scale.shape[0] == 1 else scale
    # A branch makes a plain bool of a symbolic one. Dynamo 2.7 cannot trace `bool`.
    per_sample, shape = (True, widest.shape) if widest.shape[0] != 1 else (False, widest.shape[1:])
    weight, bias = [
        p if p is None or p.shape == shape else p.expand(shape) if per_sample else p.reshape(shape)
        for p in (weight, bias)
    ]
    call = replace_fields(call, unit_offset=unit_offset, per_sample=per_sample)
    return call, replace_fields(inputs, scale=None, shift=None), Parameters(weight, bias)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
