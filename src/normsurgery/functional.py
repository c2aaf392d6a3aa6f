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

from normsurgery.core.arguments import activation_refusal, channels_of, refusal
from normsurgery.core.modulation import checked_modulation
from normsurgery.dispatch import dispatch, dispatch_around
from normsurgery.options import ComputeKeywords, compute_options
from normsurgery.spec import Around, Call, Operands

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
    return _run(call, Operands(input, weight, bias), scale, shift, None, options)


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
    return _run(call, Operands(input, weight, bias), scale, shift, residual, options)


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
    return _run(call, Operands(input, weight), scale, shift, residual, options)


def _run(call: Call, operands: Operands, scale: Any, shift: Any, residual: Any, keywords: Any) -> Any:
    options, x = compute_options(keywords), operands.x
    if scale is None and shift is None and residual is None and not call.channels_first:
        return dispatch(call, operands, options)
    if refused := activation_refusal(call):
        raise refused[0](refused[1])
    if isinstance(x, Tensor) and (call.kind != "groupnorm" or refusal(call, Operands(x)) is None):
        channels = channels_of(call, x.shape)
        scale = checked_modulation("scale", scale, call, x, channels)
        shift = checked_modulation("shift", shift, call, x, channels)
        _check_residual(residual, x)
    return dispatch_around(call, operands, Around(scale, shift, residual, True), options)


def _check_residual(residual: Any, x: Tensor) -> None:
    if residual is None:
        return
    if not (isinstance(residual, Tensor) and residual.is_floating_point()):
        given = residual.dtype if isinstance(residual, Tensor) else type(residual).__name__
        raise TypeError(f"residual must be a floating-point tensor, not {given}.")
    if residual.shape != x.shape:
        raise ValueError(
            f"residual must have the input's shape {tuple(x.shape)}, not {tuple(residual.shape)}."
        )
    if residual.device != x.device:
        raise ValueError(f"residual is on {residual.device}, but the input is on {x.device}.")
