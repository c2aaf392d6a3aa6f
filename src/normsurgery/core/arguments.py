"""From a `Call` to a `Spec`: checking the arguments, and settling the dtypes and what backward keeps."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from normsurgery.options import SCALE_DTYPES, ComputeOptions, suggest
from normsurgery.spec import INTEGERS, Call, Inputs, Parameters, Spec, layouts, row_of
from normsurgery.spec.activations import ACTIVATIONS
from normsurgery.spec.formats import SHORTEST_8_BIT_LINE
from normsurgery.spec.geometry import is_channels_last

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ACTIVATION_NAMES = (None, *ACTIVATIONS)
_NUMBERS: Any = (float, torch.SymFloat, numbers.Real)


def refusal(call: Call, x: object, parameters: Parameters) -> tuple[type[Exception], str] | None:
    """Return the error for an argument of a type that the backends do not take. torch's own norm may still take it."""
    if dtype_of(x) not in DTYPES:
        return (
            TypeError,
            f"{call.kind} needs a bfloat16, float16, float32 or float64 tensor as input, not {dtype_of(x)}.",
        )
    for name, parameter in zip(Parameters._fields, parameters):
        if parameter is not None and dtype_of(parameter) not in DTYPES:
            return (
                TypeError,
                f"{name} must be a floating-point tensor of 16 bits or more, not {dtype_of(parameter)}.",
            )
    kind, over, eps = call.kind, call.groups_or_shape, call.eps
    if not (isinstance(eps, _NUMBERS) and eps >= 0) and not (eps is None and kind == "rmsnorm"):
        return ValueError, f"eps must be a number that is not negative, not {eps!r}."
    if kind == "groupnorm" and not (isinstance(over, INTEGERS) and over > 0):
        return ValueError, f"num_groups must be a positive integer, not {over!r}."
    return None if call.activation is None else activation_refusal(call)


def activation_refusal(call: Call) -> tuple[type[Exception], str] | None:
    if call.activation not in _ACTIVATION_NAMES:
        return (
            ValueError,
            f"activation cannot be {call.activation!r}. {suggest(call.activation, ACTIVATIONS)}",
        )
    if not isinstance(call.negative_slope, _NUMBERS):
        return ValueError, f"negative_slope must be a number, not {call.negative_slope!r}."
    return None


def dtype_of(value: object) -> Any:
    """Return a tensor's dtype. Anything else gets the name of its type, for a message."""
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def checked(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Spec:
    """Act as `describe`, for callers that have no stock norm to fall back on."""
    if refused := refusal(call, inputs.x, parameters):
        raise refused[0](refused[1])
    return describe(call, inputs, parameters, options)


def describe(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Spec:
    """Build the checked form of a call that the backends support. Raise if shapes or devices disagree."""
    x, grouped = inputs.x, call.kind == "groupnorm"
    shape, dtype, device = x.shape, x.dtype, x.device
    channels = parameter_shape = channels_of(call, shape)
    if call.per_sample:
        parameter_shape = (shape[0], *channels)
    elif call.row_groups > 1:
        parameter_shape = (call.row_groups, *channels)
    for name, parameter in zip(Parameters._fields, parameters):
        if parameter is not None and parameter.shape != parameter_shape:
            raise ValueError(f"{name} must have shape {parameter_shape}, not {tuple(parameter.shape)}.")
        if parameter is not None and parameter.device != device:
            raise ValueError(f"{name} is on {parameter.device}, but the input is on {device}.")

    wanted = _wanted(inputs, parameters)
    out_dtype = dtype if dtype is torch.float64 else autocast_dtype(x) or dtype
    keep = "half" if dtype is torch.float32 and out_dtype is not dtype else "input"
    if options.save_format != "half" and math.prod(shape[2:] if grouped else channels) >= SHORTEST_8_BIT_LINE:
        keep = options.save_format
    if inputs.gate is not None and call.gate_first:
        keep = "input"  # the gate's gradient needs it, and x̂ has lost it wherever the gate is shut
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps if call.eps is None else float(call.eps)
    spec = Spec(
        kind=call.kind,
        size=int(call.groups_or_shape) if grouped else len(channels),
        eps=eps,
        activation=call.activation,
        unit_offset=call.unit_offset and parameters.weight is not None,
        in_dtype=dtype,
        out_dtype=call.out_dtype or out_dtype,
        keep=keep if wanted else "input",
        scale_rounding=options.scale_rounding,
        scale_dtype=SCALE_DTYPES[options.scale_dtype],
        shape=shape,
        channels_last=grouped and is_channels_last(x),
        negative_slope=float(call.negative_slope) if call.activation == "leaky_relu" else 0.0,
        channels_first=call.channels_first,
        per_sample=call.per_sample,
        weight_dtype=None if parameters.weight is None else parameters.weight.dtype,
        bias_dtype=None if parameters.bias is None else parameters.bias.dtype,
        residual_dtype=None if inputs.residual is None else inputs.residual.dtype,
        wanted=wanted,
        itemsize=min(dtype.itemsize, out_dtype.itemsize, (call.out_dtype or dtype).itemsize),
        row_groups=call.row_groups,
        add_dtype=None if inputs.add is None else inputs.add.dtype,
    )
    return spec if inputs.gate is None else _with_gate(spec, call, inputs)


def _with_gate(spec: Spec, call: Call, inputs: Inputs) -> Spec:
    return spec._replace(
        gate_activation=call.gate_activation,
        gate_first=call.gate_first,
        gate_dtype=inputs.gate.dtype,
        shift_dtype=None if inputs.shift is None else inputs.shift.dtype,
        gate_stride=layouts.row_stride(inputs.gate, spec.row_dims),
        shift_stride=layouts.row_stride(inputs.shift, spec.row_dims),
        modulates=call.modulates,
    )


def _wanted(inputs: Inputs, parameters: Parameters) -> tuple[str, ...]:
    wanted: list[str] = []
    for name, tensor in zip(Inputs._fields + Parameters._fields, [*inputs, *parameters]):
        name = "x" if name == "residual" else name
        if tensor is not None and tensor.requires_grad and name not in wanted:
            wanted.append(name)
    # Dynamo cannot ask about inference mode.
    is_recorded = torch.is_grad_enabled() if torch.compiler.is_compiling() else is_recording_graph()
    return tuple(wanted) if is_recorded else ()


def is_recording_graph() -> bool:
    """Return whether torch's own operators record a graph. In inference mode they do not, even under `enable_grad`."""
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def channels_of(call: Call, shape: torch.Size) -> tuple[int, ...]:
    """Return the shape of the norm's parameters. Raises unless the input's shape fits the call."""
    if call.kind == "groupnorm":
        if len(shape) < 2:
            raise ValueError(f"groupnorm needs input of shape (N, C, ...), not {tuple(shape)}.")
        if shape[1] % call.groups_or_shape:
            raise ValueError(
                f"the input's {shape[1]} channels are not divisible by num_groups={call.groups_or_shape}."
            )
        return (shape[1],)
    row = row_of(call)
    if call.channels_first and (not row or shape[1:2] != row):
        raise ValueError(f"normalized_shape {row} is not dimension 1 of the input's shape {tuple(shape)}.")
    if not call.channels_first and (not row or shape[-len(row) :] != row):
        raise ValueError(f"normalized_shape {row} is not the end of the input's shape {tuple(shape)}.")
    return row


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if device not in ("cuda", "cpu") and (device == "meta" or not torch.amp.is_autocast_available(device)):
        return None
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
