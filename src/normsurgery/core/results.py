"""Finding the tensors in what a module returns."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_DEEPEST = 5  # levels of containers around a tensor


def tensors_within(value: object, depth: int = _DEEPEST) -> list[Tensor]:
    """A model may return them in any object, such as a distribution."""
    if isinstance(value, Tensor):
        return [value]
    if depth == 0 or isinstance(value, nn.Module | type | torch.fx.Proxy):
        return []
    if not isinstance(value, tuple | list):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return [tensor for item in value for tensor in tensors_within(item, depth - 1)]
