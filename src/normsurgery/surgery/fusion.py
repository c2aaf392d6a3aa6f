"""Running a GroupNorm and the activation after it as one kernel.

The parent does the fusing, so the norm and the activation still compute what they did when anything else
calls them. It decides on every call, so hooks or modules added after surgery are respected.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from normsurgery.core.routes import is_exporting
from normsurgery.modules import LowPrecisionGroupNorm, group_norm_module
from normsurgery.surgery import rewrite
from normsurgery.surgery.activations import activation_name, is_observed, why_unfusible
from normsurgery.surgery.classes import original_class, scripting_as, subclass


def obstacle(norm: Any, activation: Any) -> str:
    """Why `activation(norm(x))` cannot be one kernel right now, or nothing."""
    if not isinstance(norm, LowPrecisionGroupNorm) or type(norm).forward is not LowPrecisionGroupNorm.forward:
        return "it is not a stock GroupNorm"
    return "it has hooks" if is_observed(norm) else why_unfusible(activation, norm.low_precision)


def norm_then_activation(norm: Any, activation: Any, x: Tensor) -> Tensor:
    if obstacle(norm, activation) or is_exporting(x):
        return activation(norm(x))
    return group_norm_module(norm, x, activation_name(activation))


def pairs(parent: nn.Module) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    """Each child whose output provably goes to one other module alone, with that module."""
    forward = original_class(parent).forward  # type: ignore[attr-defined]
    if "forward" in vars(parent):
        return
    if forward is nn.Sequential.forward:
        yield from itertools.pairwise(parent)  # type: ignore[arg-type]
    elif rewritten := rewrite.fuse_calls(forward):
        for site in rewritten.sites:
            if site.is_reachable(parent) and isinstance(getattr(parent, site.norm, None), nn.Module):
                yield getattr(parent, site.norm), getattr(parent, site.activation, None)


def why_no_pair(parent: nn.Module) -> str:
    forward = original_class(parent).forward  # type: ignore[attr-defined]
    if "forward" not in vars(parent) and (forward is nn.Sequential.forward or rewrite.fuse_calls(forward)):
        return "its output does not go straight to an activation"
    return f"the forward of {type(parent).__name__} is not one that fusion recognises"


def fusing(base: type) -> type:
    """The derivation for a parent of norms."""
    return _fusing(base, base.forward)  # type: ignore[attr-defined]


@functools.cache
def _fusing(base: type, forward: Callable) -> type:
    if forward is nn.Sequential.forward:
        return subclass(base, fusing, forward=scripting_as(forward, _sequential_forward))
    rewritten = rewrite.fuse_calls(forward)
    if rewritten is None:  # a pickle from another version of the library
        return base
    return subclass(
        base, fusing, forward=rewritten.forward, **{rewrite.HELPER: staticmethod(norm_then_activation)}
    )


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
