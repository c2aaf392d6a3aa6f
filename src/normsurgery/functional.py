"""The norms as functions, with the signatures of `torch.nn.functional`.

Each computes `activation(norm(x) * (1 + scale) + shift)` in one kernel. `activation` is "silu", "relu", "gelu",
"gelu_tanh", "mish", "leaky_relu" (with `negative_slope`) or None. `scale` and `shift` have one value for each
sample and channel, as (N, C) or in a shape that broadcasts against the input.

All take the keyword options `backend`, `save_format`, `scale_rounding`, `scale_dtype` and
`recompute_output`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from normsurgery.core.arguments import activation_refusal, channels_of, dtype_of, refusal
from normsurgery.core.modulation import checked_modulation
from normsurgery.dispatch import dispatch
from normsurgery.options import ComputeKeywords, compute_options
from normsurgery.spec import Call, Inputs, Parameters, changed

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
    **options: Unpack[ComputeKeywords],
) -> Tensor:
    """GroupNorm. With a group for each channel, it is InstanceNorm."""
    call = Call("groupnorm", num_groups, eps, activation, False, negative_slope)
    return _run(call, Inputs(input, None, scale, shift), Parameters(weight, bias), options)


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
    **options: Unpack[ComputeKeywords],
) -> Any:
    """LayerNorm over the trailing `normalized_shape`, or with `channels_first` over dimension 1.

    With a `residual`, it returns the norm of `input + residual`, and that sum.
    """
    call = Call("layernorm", normalized_shape, eps, activation, False, negative_slope, bool(channels_first))
    return _run(call, Inputs(input, residual, scale, shift), Parameters(weight, bias), options)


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
    **options: Unpack[ComputeKeywords],
) -> Any:
    """As `layer_norm`, without a mean or a bias. As in torch, `eps` defaults to fp32's epsilon."""
    call = Call("rmsnorm", normalized_shape, eps, activation, False, negative_slope, bool(channels_first))
    return _run(call, Inputs(input, residual, scale, shift), Parameters(weight), options)


def _run(call: Call, inputs: Inputs, parameters: Parameters, keywords: Any) -> Any:
    options = compute_options(keywords)
    if type(call.over) is list and call.kind != "groupnorm":
        call = changed(call, over=tuple(call.over))  # so that its route can be kept
    if inputs.residual is not None or inputs.scale is not None or inputs.shift is not None:
        inputs = _checked(call, inputs)
    y, total = dispatch(call, inputs, parameters, options)
    return y if inputs.residual is None else (y, total)


def _checked(call: Call, inputs: Inputs) -> Inputs:
    """Checks the inputs that torch's own functions do not have."""
    x = inputs.x
    if refused := activation_refusal(call):
        raise refused[0](refused[1])
    if not isinstance(x, Tensor) or (call.kind == "groupnorm" and refusal(call, x, Parameters()) is not None):
        return inputs
    channels = channels_of(call, x.shape)
    _check_residual(inputs.residual, x)
    scale = checked_modulation("scale", inputs.scale, call, x, channels)
    return Inputs(x, inputs.residual, scale, checked_modulation("shift", inputs.shift, call, x, channels))


def _check_residual(residual: Any, x: Tensor) -> None:
    if residual is None:
        return
    if not (isinstance(residual, Tensor) and residual.is_floating_point()):
        raise TypeError(f"residual must be a floating-point tensor, not {dtype_of(residual)}.")
    if residual.shape != x.shape:
        raise ValueError(
            f"residual must have the input's shape {tuple(x.shape)}, not {tuple(residual.shape)}."
        )
    if residual.device != x.device:
        raise ValueError(f"residual is on {residual.device}, but the input is on {x.device}.")
