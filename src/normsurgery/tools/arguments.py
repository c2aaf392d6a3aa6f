"""The checks that `audit`, `estimate` and `what_fits` share."""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.core.results import tensors_within
from normsurgery.surgery.swap.selection import require_module


def check_arguments(
    model: object, loss_fn: object, autocast_dtype: object, may_be_none: bool = False
) -> None:
    require_module(model)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function from the model to a loss, not {type(loss_fn).__name__}.")
    allowed = (torch.bfloat16, torch.float16, None) if may_be_none else (torch.bfloat16, torch.float16)
    if autocast_dtype not in allowed:
        raise ValueError(f"autocast_dtype must be {' or '.join(map(str, allowed))}, not {autocast_dtype!r}.")


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def is_inference(result: object) -> bool:
    """Return whether `loss_fn` has returned tensors that need no gradient. Otherwise it has to be a scalar loss."""
    tensors = tensors_within(result)
    if tensors and not any(tensor.requires_grad for tensor in tensors):
        return True
    if not isinstance(result, Tensor) or result.numel() != 1:
        got = (
            f"a tensor of shape {tuple(result.shape)}"
            if isinstance(result, Tensor)
            else type(result).__name__
        )
        raise TypeError(
            f"loss_fn must return a scalar tensor, not {got}. For inference, put torch.no_grad() inside it."
        )
    return False
