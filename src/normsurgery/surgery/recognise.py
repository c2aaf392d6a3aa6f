"""Telling what a module is: a norm that can be taken, one that cannot and why, or no norm at all."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from torch import nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

from normsurgery.modules import SWAPS
from normsurgery.surgery import adapters, probe
from normsurgery.surgery.classes import original_class, subclass

_NAMED_LIKE_A_NORM = re.compile(r"(group|layer|rms)_?norm", re.IGNORECASE)
# Composer's own low-precision classes: the stock norm after a cast.
COMPOSER_NORMS = re.compile(r"composer\.algorithms\..*\.LP(Group|Layer)Norm")


class Verdict(NamedTuple):
    kind: str
    replacement: type | None = None
    description: int | None = None  # for an adapted class, which of its descriptions holds
    obstacle: str = ""


def kind_of(module: nn.Module) -> str | None:
    """Cheap: runs no probe."""
    cls = original_class(module)
    for stock in SWAPS:
        if issubclass(cls, stock):
            return stock.__name__.lower()
    for description in adapters.descriptions(cls):
        try:
            return description(module).kind
        except Exception:  # `recognise` reports it
            return "unknown"
    named = _NAMED_LIKE_A_NORM.search(
        module.original_name if isinstance(module, ScriptModule) else cls.__name__
    )
    # An adaptive layer that holds a norm is not one itself.
    if named is None or any(kind_of(child) for child in module.children()):
        return None
    return f"{named.group(1).lower()}norm"


def recognise(module: nn.Module, kind: str) -> Verdict:
    cls = original_class(module)
    if isinstance(module, ScriptModule):
        return Verdict(kind, obstacle="it is already scripted")
    if parametrize.is_parametrized(module):
        return Verdict(kind, obstacle="it is parametrized")
    if "forward" in vars(module):
        return Verdict(kind, obstacle="its forward was replaced on the instance")
    if cls in SWAPS:
        return Verdict(kind, SWAPS[cls])
    owner = adapters.forward_owner(cls)
    if owner in SWAPS or is_composers(owner):
        return Verdict(kind, stock_subclass(cls))
    if owner in SWAPS.values():
        return Verdict(kind, cls)
    if owner.__name__ == "FP32LayerNorm":
        return Verdict(kind, obstacle="it asks for fp32")
    obstacle = f"{cls.__name__} has its own forward (see register_norm)"
    for index, description in enumerate(adapters.descriptions(cls)):
        difference = probe.mismatch(module, description)
        if difference is None:
            return Verdict(kind, adapters.adapted(cls), index)
        obstacle = obstacle if index else difference
    return Verdict(kind, obstacle=obstacle)


def is_composers(cls: type) -> bool:
    return COMPOSER_NORMS.fullmatch(f"{cls.__module__}.{cls.__name__}") is not None


@functools.cache
def stock_subclass(base: type) -> type:
    """The derivation for a subclass that computes what torch's class does."""
    ours = next(ours for stock, ours in SWAPS.items() if issubclass(base, stock))
    return subclass(base, stock_subclass, ours)
