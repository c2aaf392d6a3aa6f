"""Checking a rebuild against the tensor that it replaces, the first time that a norm makes it.

Each way from the norm to a kind of consumer is checked once. Only that first time waits for the device.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.autograd.graph import Node

from normsurgery._compat import NODE_KINDS
from normsurgery.surgery.recompute.sources import Replay, can_compare, has_values

ROUNDING = 2.0**-7  # relative: a cast on the way may round a rebuilt value to its neighbour in bf16
PIECES = 8  # that are compared in turn, so that the check needs little memory


def verdict(replay: Replay, tensor: Tensor, consumer: Node | None) -> bool | None:
    """Return whether `replay` makes `tensor`. None if that cannot be told in this step."""
    verdicts, way = replay.kept_by[0].source.history.verdicts, (replay.path, NODE_KINDS.get(type(consumer)))
    if way in verdicts:
        return verdicts[way]
    if not has_values(tensor):
        return True
    if not can_compare(tensor):
        return None
    sources = [kept.source for kept in replay.kept_by]
    # The steps only move values, so none can be further off than in the norm's own rebuild.
    errors = [
        float(source.history.errors.get(part, 0))
        for source in sources
        for part in ("output", "input")
        if part in replay.path
    ]
    is_conclusive = all(source.is_measured for source in sources) and math.isfinite(sum(errors))
    allowed = max(errors) * (1 + ROUNDING if is_conclusive else 2)
    agrees = math.isfinite(allowed) and _agree(replay, tensor, allowed)
    if agrees or is_conclusive:
        return verdicts.setdefault(way, agrees)
    for source in sources:  # those errors were of an earlier step, so the next one measures again
        source.history.errors.clear()
    return None


def _agree(replay: Replay, tensor: Tensor, allowed: float) -> bool:
    with torch.no_grad():
        rebuilt, real = torch.atleast_1d(replay.make(), tensor)
        longest = max(range(real.dim()), key=real.size)
        pairs = zip(rebuilt.chunk(PIECES, longest), real.chunk(PIECES, longest))
        return rebuilt.shape == real.shape and all(
            torch.allclose(*pair, ROUNDING, allowed, True) for pair in pairs
        )
