"""Telling what a module is: a norm that can be taken, one that cannot and why, or no norm at all."""

from __future__ import annotations

import inspect
import re
import weakref
from typing import Any, NamedTuple

from torch import nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

from normsurgery.modules import SWAPS
from normsurgery.patches import COMPOSER_NORMS, computes_as
from normsurgery.surgery import adapters, probe, wrappers
from normsurgery.surgery.classes import original_class, subclass

_NAMED_LIKE_A_NORM = re.compile(r"(group|layer|rms)_?norm", re.IGNORECASE)
_NORMALISES = re.compile("norm|sqrt|var|std|mean|pow", re.IGNORECASE)
# By the id of the base, so that a class that was defined in a function can be freed.
_subclasses: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Verdict(NamedTuple):
    kind: str
    replacement: type | None = None
    description: int | None = None  # for an adapted class, which of its descriptions holds
    obstacle: str = ""
    probed: tuple = ()


def kind_of(module: nn.Module) -> str | None:
    """Cheap: runs no probe."""
    cls = original_class(module)
    if issubclass(cls, adapters.INSTANCE_NORMS):
        return "instancenorm"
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
    # Nor is one that only makes the scale and shift for a norm elsewhere.
    code = getattr(inspect.unwrap(vars(adapters.forward_owner(cls))["forward"]), "__code__", None)
    if any(True for _ in module.children()) and code and not any(map(_NORMALISES.search, code.co_names)):
        return None
    return f"{named.group(1).lower()}norm"


def recognise(module: nn.Module, kind: str, known: dict[Any, Verdict]) -> Verdict:
    """`known` collects the probe's verdicts, so that equal modules are probed once."""
    cls = original_class(module)
    if isinstance(module, ScriptModule):
        return Verdict(kind, obstacle="it is already scripted")
    if parametrize.is_parametrized(module):
        return Verdict(kind, obstacle="it is parametrized")
    if "forward" in vars(module):
        return Verdict(kind, obstacle=replaced(module))
    owner = adapters.forward_owner(cls)
    if owner in SWAPS or is_composers(owner):
        if not computes_as(owner.forward, _stock_of(cls)):  # type: ignore[attr-defined]
            return Verdict(kind, obstacle=f"{owner.__name__}.forward is patched")
        return Verdict(kind, SWAPS.get(cls) or stock_subclass(cls))
    if owner in SWAPS.values():
        return Verdict(kind, cls)
    if getattr(module, "track_running_stats", False):
        return Verdict(kind, obstacle="it tracks running statistics")
    key = probe.signature(module)
    if key not in known:
        known[key] = _probed(module, kind)
    return known[key]


def _probed(module: nn.Module, kind: str) -> Verdict:
    cls = original_class(module)
    descriptions = adapters.descriptions(cls)
    outcomes = [probe.probe(module, description) for description in descriptions]
    holding = {index: found for index, found in enumerate(outcomes) if not isinstance(found, str)}
    if holding:
        # For two dimensions, a norm over the last is also one over dimension 1.
        index = max(holding, key=lambda index: len(holding[index].ranks))
        return Verdict(kind, adapters.adapted(cls, is_probed=True), index, probed=tuple(holding[index]))
    if descriptions and descriptions[0].__module__ != "normsurgery.integrations.torch":
        return Verdict(kind, obstacle=str(outcomes[0]))
    return Verdict(kind, obstacle=f"{cls.__name__} has its own forward (see register_norm)")


def replaced(module: nn.Module) -> str:
    return f"its forward was replaced on the instance, by {wrappers.author(module)}"


def is_composers(cls: type) -> bool:
    return COMPOSER_NORMS.fullmatch(f"{cls.__module__}.{cls.__name__}") is not None


def stock_subclass(base: type) -> type:
    """The derivation for a subclass that computes what torch's class does."""
    if (derived := _subclasses.get(id(base))) is None:
        derived = subclass(base, stock_subclass, SWAPS[_stock_of(base)], low_precision_base=base)
    return _subclasses.setdefault(id(base), derived)


def _stock_of(cls: type) -> type:
    return next(stock for stock in SWAPS if issubclass(cls, stock))
