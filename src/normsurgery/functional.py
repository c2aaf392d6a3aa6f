"""The norms as functions, with the signatures of `torch.nn.functional`.

Each computes `activation(norm(x) * (1 + scale) + shift)` in one kernel. `activation` is "silu", "relu", "gelu",
"gelu_tanh", "mish", "leaky_relu" (with `negative_slope`) or None. `scale` and `shift` have one value for each
sample and channel, as (N, C) or in a shape that broadcasts against the input. Over the last dimensions, they may also
have the input's own shape.

All take the keyword options `backend`, `save_format`, `scale_rounding`, `scale_dtype` and
`recompute_output`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from normsurgery.core.arguments import activation_refusal, channels_of, dtype_of, refusal
from normsurgery.core.modulation import checked_modulation
from normsurgery.dispatch import dispatch, in_groups
from normsurgery.options import ComputeKeywords, compute_options, suggest
from normsurgery.spec import INTEGERS, Call, Inputs, Parameters, operators, replace_fields, row_of
from normsurgery.spec.activations import GATE_ACTIVATIONS

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["group_norm", "layer_norm", "rms_norm"]


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    add: Tensor | None = None,
    **options: Unpack[ComputeKeywords],
) -> Tensor:
    """Apply GroupNorm. With a group for each channel, it is InstanceNorm.

    With `add`, which is shaped as `scale` is, it is the norm of `input + add`.
    """
    call = Call("groupnorm", num_groups, eps, activation, False, negative_slope)
    return _run(call, Inputs(input, None, scale, shift, None, add), Parameters(weight, bias), options)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    channels_first: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    gate_first: bool = False,
    num_groups: int = 1,
    **options: Unpack[ComputeKeywords],
) -> Any:
    """Apply LayerNorm over the trailing `normalized_shape`, or with `channels_first` over dimension 1.

    With a `residual`, it returns the norm of `input + residual`, and that sum. A `gate` of the input's shape
    multiplies the result by `gate_activation(gate)`, which is "silu" or "sigmoid"; with `gate_first`, it multiplies the
    input. With `num_groups`, each of that many parts of the last dimension is normalised on its own.
    """
    call = Call("layernorm", normalized_shape, eps, activation, False, negative_slope, bool(channels_first))
    if gate is not None or num_groups != 1:
        call = _with_gate(call, gate_activation, gate_first, num_groups)
    return _run(call, Inputs(input, residual, scale, shift, gate), Parameters(weight, bias), options)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    channels_first: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    gate_first: bool = False,
    num_groups: int = 1,
    **options: Unpack[ComputeKeywords],
) -> Any:
    """Act as `layer_norm`, without a mean or a bias. As in torch, `eps` defaults to fp32's epsilon."""
    call = Call("rmsnorm", normalized_shape, eps, activation, False, negative_slope, bool(channels_first))
    if gate is not None or num_groups != 1:
        call = _with_gate(call, gate_activation, gate_first, num_groups)
    return _run(call, Inputs(input, residual, scale, shift, gate), Parameters(weight), options)


def _run(call: Call, inputs: Inputs, parameters: Parameters, keywords: ComputeKeywords) -> Any:
    options = compute_options(keywords)
    if type(call.groups_or_shape) is list and call.kind != "groupnorm":
        # A route is kept under its call, and a list cannot be part of a key.
        call = replace_fields(call, groups_or_shape=tuple(call.groups_or_shape))
    if not operators.is_plain(call, inputs):
        inputs = _checked(call, inputs)
    run = dispatch if call.row_groups == 1 else in_groups
    y, total = run(call, inputs, parameters, options)
    return y if inputs.residual is None else (y, total)


def _with_gate(call: Call, gate_activation: object, gate_first: object, num_groups: object) -> Call:
    if gate_activation not in GATE_ACTIVATIONS:
        raise ValueError(
            f"gate_activation cannot be {gate_activation!r}. {suggest(gate_activation, GATE_ACTIVATIONS)}"
        )
    row = row_of(call)
    if num_groups != 1 and (call.channels_first or len(row) != 1):
        raise ValueError("num_groups needs a norm over the last dimension alone.")
    if num_groups != 1 and not (
        isinstance(num_groups, INTEGERS) and num_groups > 0 and row[0] % num_groups == 0
    ):
        raise ValueError(f"num_groups must be a positive integer that divides {row[0]}, not {num_groups!r}.")
    return replace_fields(
        call, gate_activation=gate_activation, gate_first=bool(gate_first), row_groups=num_groups
    )


def _checked(call: Call, inputs: Inputs) -> Inputs:
    """Checks the inputs that torch's own functions do not have."""
    x = inputs.x
    if refused := activation_refusal(call):
        raise refused[0](refused[1])
    if not isinstance(x, Tensor) or (call.kind == "groupnorm" and refusal(call, x, Parameters()) is not None):
        return inputs
    channels = channels_of(call, x.shape)
    _check_like_input("residual", inputs.residual, x)
    _check_like_input("gate", inputs.gate, x)
    if (add := checked_modulation("add", inputs.add, call, x, channels)) is not None:
        inputs = replace_fields(inputs, add=operators.spread(add.expand(x.shape[:2]), x.dim(), True, True))
    scale = checked_modulation("scale", inputs.scale, call, x, channels)
    return replace_fields(
        inputs, scale=scale, shift=checked_modulation("shift", inputs.shift, call, x, channels)
    )


def _check_like_input(name: str, value: object, x: Tensor) -> None:
    if value is None:
        return
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        raise TypeError(f"{name} must be a floating-point tensor, not {dtype_of(value)}.")
    if value.shape != x.shape:
        raise ValueError(f"{name} must have the input's shape {tuple(x.shape)}, not {tuple(value.shape)}.")
    if value.device != x.device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {x.device}.")
