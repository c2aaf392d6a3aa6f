"""Merging partial (count, mean, M2) with torch operators: across pieces, or across devices."""

from __future__ import annotations

import torch
from torch import Tensor


def merge_moments(count: Tensor, mean: Tensor, m2: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the mean and M2 of the parts along `dims`. Empty parts must hold finite values."""
    share = count / count.sum(dims, keepdim=True).clamp(min=1)
    rough = (share * mean).sum(dims, keepdim=True)
    # Deviations from a rough mean are small, so adding them up loses nothing to a large mean.
    deviation = torch.where(count > 0, mean - rough, 0)
    correction = (share * deviation).sum(dims, keepdim=True)
    return (rough + correction).flatten(), (m2 + count * (deviation - correction).square()).sum(dims)
