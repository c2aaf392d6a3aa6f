"""Tensors with no elements, which keep one fact about a large tensor without keeping its memory."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


def place_in_graph(tensor: Tensor) -> Tensor:
    """A gradient that is sent to it reaches `tensor`. An ordinary view would keep that alive as its base."""
    (placeholder,) = tensor.unsafe_chunk(1)
    return _emptied(placeholder)


def version_counter(tensor: Tensor) -> Tensor:
    """Its version is that of `tensor`, now and later."""
    return _emptied(tensor.detach())


def _emptied(alias: Tensor) -> Tensor:
    # A subclass, such as a fake tensor, takes only `.data` of its own kind.
    alias.data = _empty_on(alias.device) if type(alias) is Tensor else alias.new_empty(0)
    return alias


@functools.cache
def _empty_on(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)
