"""From a `Call` to a `Spec`: checking the arguments, and settling the dtypes and what backward keeps."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from normsurgery.options import SCALE_DTYPES, ComputeOptions, suggest
from normsurgery.spec import Call, Operands, Spec
from normsurgery.spec.activations import ACTIVATIONS
from normsurgery.spec.formats import SHORTEST_8_BIT_LINE
from normsurgery.spec.geometry import is_channels_last

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS: Any = (int, torch.SymInt, numbers.Integral)
_NUMBERS: Any = (float, torch.SymFloat, numbers.Real)


def refusal(call: Call, operands: Operands) -> tuple[type[Exception], str] | None:
    """The error for an argument of a type that the backends do not take. torch's own norm may still take it."""
    for name, operand in zip(Operands._fields, operands):
        dtype = operand.dtype if isinstance(operand, Tensor) else type(operand).__name__
        if dtype not in DTYPES and name == "x":
            return (
                TypeError,
                f"{call.kind} needs a bfloat16, float16, float32 or float64 tensor as input, not {dtype}.",
            )
        if dtype not in DTYPES and operand is not None:
            return TypeError, f"{name} must be a floating-point tensor of 16 bits or more, not {dtype}."
    kind, over, eps, activation, _ = call
    if not (isinstance(eps, _NUMBERS) and eps >= 0) and not (eps is None and kind == "rmsnorm"):
        return ValueError, f"eps must be a number that is not negative, not {eps!r}."
    if kind == "groupnorm" and not (isinstance(over, _INTEGERS) and over > 0):
        return ValueError, f"num_groups must be a positive integer, not {over!r}."
    if activation is not None and activation not in tuple(ACTIVATIONS):
        return ValueError, f"activation cannot be {activation!r}. {suggest(activation, ACTIVATIONS)}"
    return None


def checked(call: Call, operands: Operands, options: ComputeOptions) -> Spec:
    """As `describe`, for callers that have no stock norm to fall back on."""
    if refused := refusal(call, operands):
        raise refused[0](refused[1])
    return describe(call, operands, options)


def describe(call: Call, operands: Operands, options: ComputeOptions) -> Spec:
    """Of a call without a `refusal`. Raises if shapes or devices disagree, which no norm accepts."""
    x, grouped = operands.x, call.kind == "groupnorm"
    shape, dtype, device = x.shape, x.dtype, x.device
    parameter_shape = _check_groups(shape, call.over) if grouped else _check_row(shape, row_of(call))
    for name, operand in zip(Operands._fields, operands):  # Dynamo 2.7 cannot slice a named tuple
        if operand is None or name == "x":
            continue
        if operand.shape != parameter_shape:
            raise ValueError(f"{name} must have shape {parameter_shape}, not {tuple(operand.shape)}.")
        if operand.device != device:
            raise ValueError(f"{name} is on {operand.device}, but the input is on {device}.")

    out_dtype = dtype if dtype is torch.float64 else autocast_dtype(x) or dtype
    keep = "half" if dtype is torch.float32 and out_dtype is not dtype else "input"
    if (
        options.save_format != "half"
        and math.prod(shape[2:] if grouped else parameter_shape) >= SHORTEST_8_BIT_LINE
    ):
        keep = options.save_format
    if keep != "input" and not needs_gradients(operands):
        keep = "input"
    return Spec(
        call.kind,
        int(call.over) if grouped else len(parameter_shape),
        torch.finfo(torch.promote_types(dtype, torch.float32)).eps if call.eps is None else float(call.eps),
        call.activation,
        call.unit_offset and operands.weight is not None,
        dtype,
        out_dtype,
        keep,
        options.scale_rounding,
        SCALE_DTYPES[options.scale_dtype],
        shape,
        grouped and is_channels_last(x),
    )


def row_of(call: Call) -> tuple[int, ...]:
    over = call.over
    return tuple(over) if isinstance(over, (tuple, list)) or not isinstance(over, _INTEGERS) else (over,)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if device not in ("cuda", "cpu") and (device == "meta" or not torch.amp.is_autocast_available(device)):
        return None
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def needs_gradients(operands: Operands) -> bool:
    for operand in operands:
        if operand is not None and operand.requires_grad:
            return torch.is_grad_enabled()
    return False


def _check_groups(shape: torch.Size, groups: int) -> tuple[int, ...]:
    """Returns the shape of the parameters, as does `_check_row`."""
    if len(shape) < 2:
        raise ValueError(f"groupnorm needs input of shape (N, C, ...), not {tuple(shape)}.")
    if shape[1] % groups:
        raise ValueError(f"the input's {shape[1]} channels are not divisible by num_groups={groups}.")
    return (shape[1],)


def _check_row(shape: torch.Size, row: tuple[int, ...]) -> tuple[int, ...]:
    if not row or shape[-len(row) :] != row:
        raise ValueError(f"normalized_shape {row} is not the end of the input's shape {tuple(shape)}.")
    return row
