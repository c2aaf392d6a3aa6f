"""Checking a call's arguments, and settling its dtypes and what backward keeps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.backends.contract import Norm
from normsurgery.options import SCALE_DTYPES, ComputeOptions, suggest

ACTIVATIONS = ("silu", "relu", "gelu")
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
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

    @property
    def row(self) -> tuple[int, ...]:
        return tuple(self.over) if isinstance(self.over, tuple | list) else (self.over,)  # type: ignore[return-value]


def describe(x: Tensor, call: Call, options: ComputeOptions) -> Norm:
    """Raises, naming the cause, unless the call is one that the backends can run."""
    if not isinstance(x, Tensor) or x.dtype not in DTYPES:
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{call.kind} needs a bfloat16, float16, float32 or float64 tensor as input, not {got}.")
    if call.kind == "groupnorm":
        size, parameter_shape = _check_groups(x, call), x.shape[1:2]
    else:
        size = _check_row(x, call)
        parameter_shape = x.shape[-size:]
    _check_parameter("weight", call.weight, parameter_shape, x)
    _check_parameter("bias", call.bias, parameter_shape, x)
    eps = call.eps
    if eps is None and call.kind == "rmsnorm":
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if eps is None or not eps >= 0:
        raise ValueError(f"eps must be a number that is not negative, not {eps!r}.")

    out_dtype = output_dtype(x)
    keep = "half" if x.dtype == torch.float32 and out_dtype != x.dtype else "input"
    if options.save_format != "half":
        line = math.prod(x.shape[2:] if call.kind == "groupnorm" else parameter_shape)
        keep = options.save_format if line >= SHORTEST_8_BIT_LINE else keep
    return Norm(
        call.kind,
        size,
        float(eps),
        call.activation,
        call.unit_offset and call.weight is not None,
        x.dtype,
        out_dtype,
        keep,
        options.scale_rounding,
        SCALE_DTYPES[options.scale_dtype],
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if device not in ("cuda", "cpu") and (device == "meta" or not torch.amp.is_autocast_available(device)):
        return None
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def output_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x) or x.dtype


def _check_groups(x: Tensor, call: Call) -> int:
    groups = call.over
    if not isinstance(groups, int | torch.SymInt) or groups < 1:
        raise ValueError(f"num_groups must be a positive integer, not {groups!r}.")
    if x.dim() < 2:
        raise ValueError(f"groupnorm needs input of shape (N, C, ...), not {tuple(x.shape)}.")
    if x.shape[1] % groups:
        raise ValueError(f"the input's {x.shape[1]} channels are not divisible by num_groups={groups}.")
    if call.activation is not None and call.activation not in ACTIVATIONS:
        raise ValueError(f"activation cannot be {call.activation!r}. {suggest(call.activation, ACTIVATIONS)}")
    return groups


def _check_row(x: Tensor, call: Call) -> int:
    row = call.row
    if not row or x.shape[-len(row) :] != row:
        raise ValueError(f"normalized_shape {row} is not the end of the input's shape {tuple(x.shape)}.")
    return len(row)


def _check_parameter(name: str, parameter: Tensor | None, shape: Sequence[int], x: Tensor) -> None:
    if parameter is None:
        return
    if not isinstance(parameter, Tensor) or parameter.dtype not in DTYPES:
        got = parameter.dtype if isinstance(parameter, Tensor) else type(parameter).__name__
        raise TypeError(f"{name} must be a floating-point tensor, not {got}.")
    if parameter.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(parameter.shape)}.")
    if parameter.device != x.device:
        raise ValueError(f"{name} is on {parameter.device}, but the input is on {x.device}.")
