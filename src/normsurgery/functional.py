"""The norms as functions, with the signatures of `torch.nn.functional`.

All take the keyword options `backend`, `save_format`, `scale_rounding`, `scale_dtype` and
`recompute_output`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from normsurgery.dispatch import dispatch
from normsurgery.options import ComputeKeywords, compute_options
from normsurgery.spec import Call, Operands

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
    **options: Unpack[ComputeKeywords],
) -> Tensor:
    """GroupNorm, followed in the same kernel by `activation`: "silu", "relu", "gelu" or None."""
    return dispatch(
        Call("groupnorm", num_groups, eps, activation),
        Operands(input, weight, bias),
        compute_options(options),
    )


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **options: Unpack[ComputeKeywords],
) -> Tensor:
    """LayerNorm over the trailing `normalized_shape`."""
    return dispatch(
        Call("layernorm", normalized_shape, eps), Operands(input, weight, bias), compute_options(options)
    )


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **options: Unpack[ComputeKeywords],
) -> Tensor:
    """RMSNorm over the trailing `normalized_shape`. As in torch, `eps` defaults to fp32's epsilon."""
    return dispatch(Call("rmsnorm", normalized_shape, eps), Operands(input, weight), compute_options(options))
