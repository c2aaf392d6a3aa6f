"""Running a GroupNorm and the activation after it as one kernel.

The parent does the fusing, so the norm and the activation still compute what they did when anything else
calls them. It decides on every call, so hooks or modules added after surgery are respected.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from normsurgery._released import fusing as fusing
from normsurgery.core.routes import is_exporting
from normsurgery.modules import LowPrecisionGroupNorm, group_norm_module, is_patched
from normsurgery.patches import is_forward_of
from normsurgery.surgery import rewrite
from normsurgery.surgery.activations import activation_name, is_observed, why_unfusible


def obstacle(norm: Any, activation: Any) -> str:
    """Why `activation(norm(x))` cannot be one kernel right now, or nothing."""
    if not isinstance(norm, LowPrecisionGroupNorm) or is_patched(norm):
        return "it is not a stock GroupNorm"
    if not is_forward_of(type(norm).forward, LowPrecisionGroupNorm):
        return "it is not a stock GroupNorm"
    return (
        "it has hooks or is wrapped" if is_observed(norm) else why_unfusible(activation, norm.low_precision)
    )


def norm_then_activation(norm: Any, activation: Any, x: Tensor) -> Tensor:
    if obstacle(norm, activation) or is_exporting(x):
        return activation(norm(x))
    return group_norm_module(norm, x, activation_name(activation))


def fused_forward(forward: Callable) -> Callable | None:
    """What computes the same as a parent's `forward`, with each pair in one kernel."""
    if is_forward_of(forward, nn.Sequential):
        return _sequential_forward
    rewritten = rewrite.fuse_calls(forward, norm_then_activation)
    return None if rewritten is None else rewritten.forward


def pairs(parent: nn.Module) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    """Each child whose output provably goes to one other module alone, with that module."""
    forward = type(parent).forward
    if is_forward_of(forward, nn.Sequential):
        yield from itertools.pairwise(parent)  # type: ignore[arg-type]
    elif rewritten := rewrite.fuse_calls(forward, norm_then_activation):
        for site in rewritten.sites:
            if site.is_reachable(parent) and isinstance(getattr(parent, site.norm, None), nn.Module):
                yield getattr(parent, site.norm), getattr(parent, site.activation, None)


def _sequential_forward(self: nn.Sequential, input: Any) -> Any:
    modules, index = list(self), 0
    while index < len(modules):
        if isinstance(modules[index], LowPrecisionGroupNorm) and index + 1 < len(modules):
            if not obstacle(modules[index], modules[index + 1]):
                input = norm_then_activation(modules[index], modules[index + 1], input)
                index += 2
                continue
        input = modules[index](input)
        index += 1
    return input
