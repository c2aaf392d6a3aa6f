"""Checking a call's arguments, and settling its dtypes and what backward keeps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normsurgery.backends.contract import Norm
from normsurgery.options import SCALE_DTYPES, ComputeOptions, suggest

ACTIVATIONS = ("silu", "relu", "gelu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (int, torch.SymInt)
# On shorter lines a scale for every line would eat up what 8 bits save.
SHORTEST_8_BIT_LINE = 8


class Call(NamedTuple):
    """What a norm computes, in the terms of `torch.nn.functional`."""

    kind: str  # "groupnorm", "layernorm" or "rmsnorm"
    over: int | Sequence[int]  # num_groups, or normalized_shape
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None
    activation: str | None = None
    unit_offset: bool = False  # scale by 1 + weight


def row_of(call: Call) -> tuple[int, ...]:
    return (call.over,) if isinstance(call.over, _INTEGERS) else tuple(call.over)  # type: ignore[arg-type]


def describe(x: Tensor, call: Call, options: ComputeOptions) -> Norm:
    """Raises, naming the cause, unless the call is one that the backends can run."""
    kind, _, weight, bias, eps, activation, unit_offset = call
    dtype = x.dtype if isinstance(x, Tensor) else type(x).__name__
    if dtype not in DTYPES:
        raise TypeError(f"{kind} needs a bfloat16, float16, float32 or float64 tensor as input, not {dtype}.")
    shape, device = x.shape, x.device
    parameter_shape = _check_groups(shape, call) if kind == "groupnorm" else _check_row(shape, call)
    _check_parameter("weight", weight, parameter_shape, device)
    _check_parameter("bias", bias, parameter_shape, device)
    if eps is None and kind == "rmsnorm":
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if eps is None or not eps >= 0:
        raise ValueError(f"eps must be a number that is not negative, not {eps!r}.")

    out_dtype = dtype if dtype is torch.float64 else autocast_dtype(x) or dtype
    keep = "half" if dtype is torch.float32 and out_dtype is not dtype else "input"
    if options.save_format != "half":
        line = math.prod(shape[2:] if kind == "groupnorm" else parameter_shape)
        keep = options.save_format if line >= SHORTEST_8_BIT_LINE else keep
    size: Any = call.over if kind == "groupnorm" else len(parameter_shape)
    storage = keep, options.scale_rounding, SCALE_DTYPES[options.scale_dtype]
    return Norm(
        kind, size, float(eps), activation, unit_offset and weight is not None, dtype, out_dtype, *storage
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if device not in ("cuda", "cpu") and (device == "meta" or not torch.amp.is_autocast_available(device)):
        return None
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def needs_gradients(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    )


def _check_groups(shape: torch.Size, call: Call) -> tuple[int, ...]:
    """Returns the shape of the parameters, as does `_check_row`."""
    groups = call.over
    if not isinstance(groups, _INTEGERS) or groups < 1:
        raise ValueError(f"num_groups must be a positive integer, not {groups!r}.")
    if len(shape) < 2:
        raise ValueError(f"groupnorm needs input of shape (N, C, ...), not {tuple(shape)}.")
    if shape[1] % groups:
        raise ValueError(f"the input's {shape[1]} channels are not divisible by num_groups={groups}.")
    if call.activation is not None and call.activation not in ACTIVATIONS:
        raise ValueError(f"activation cannot be {call.activation!r}. {suggest(call.activation, ACTIVATIONS)}")
    return (shape[1],)


def _check_row(shape: torch.Size, call: Call) -> tuple[int, ...]:
    row = row_of(call)
    if not row or shape[-len(row) :] != row:
        raise ValueError(f"normalized_shape {row} is not the end of the input's shape {tuple(shape)}.")
    return row


def _check_parameter(
    name: str, parameter: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> None:
    if parameter is None:
        return
    if not isinstance(parameter, Tensor) or parameter.dtype not in DTYPES:
        got = parameter.dtype if isinstance(parameter, Tensor) else type(parameter).__name__
        raise TypeError(f"{name} must be a floating-point tensor, not {got}.")
    if parameter.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(parameter.shape)}.")
    if parameter.device != device:
        raise ValueError(f"{name} is on {parameter.device}, but the input is on {device}.")
