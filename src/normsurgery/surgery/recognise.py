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
from normsurgery.spec import KINDS
from normsurgery.surgery import adapters, probe, wrappers
from normsurgery.surgery.classes import original_class, subclass
from normsurgery.surgery.inference import NORMALISES, infer
from normsurgery.surgery.registry import forward_owner, written_description
from normsurgery.surgery.specs import INSTANCE_NORMS

_NAMED_LIKE_A_NORM = re.compile(r"(group|layer|rms)_?norm", re.IGNORECASE)
# By the id of the base, so that a class that was defined in a function can be freed.
_subclasses: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Verdict(NamedTuple):
    kind: str
    replacement: type | None = None
    description: Any = None  # for an adapted class: what was inferred, or 0 for its written one
    obstacle: str = ""
    probed: tuple = ()


def kind_of(module: nn.Module) -> str | None:
    """None for a module that is no norm. One that only looks like a norm has a kind too, so that `summary` lists it."""
    cls = original_class(module)
    if issubclass(cls, INSTANCE_NORMS):
        return "instancenorm"
    stock = next((stock.__name__.lower() for stock in SWAPS if issubclass(cls, stock)), None)
    if (describe := written_description(cls)) is not None:
        try:
            return describe(module).kind
        except Exception:  # `recognise` reports it
            return stock or "unknown"
    if adapters.is_adapted(module):  # whatever has become of its class since
        return adapters.kind_of_taken(module)
    name = module.original_name if isinstance(module, ScriptModule) else cls.__name__
    inferred = infer(module).kind
    if inferred in KINDS or stock:
        return inferred if inferred in KINDS else stock
    named = _NAMED_LIKE_A_NORM.search(name)
    if named is None:
        # The search was cut short, so only its name can tell.
        return inferred if inferred and re.search("(?<!batch)norm", name.lower()) else None
    # An adaptive layer that holds a norm is not one itself.
    if any(kind_of(child) for child in module.children()):
        return None
    # Nor is one that only makes the scale and shift for a norm elsewhere.
    code = getattr(inspect.unwrap(vars(forward_owner(cls))["forward"]), "__code__", None)
    if any(True for _ in module.children()) and code and not any(map(NORMALISES.search, code.co_names)):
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
    owner = forward_owner(cls)
    if owner in SWAPS or is_composers(owner):
        if not computes_as(owner.forward, _stock_of(cls)):  # type: ignore[attr-defined]
            return Verdict(kind, obstacle=f"{owner.__name__}.forward is patched")
        return Verdict(kind, SWAPS.get(cls) or stock_subclass(cls))
    if owner in SWAPS.values():
        return Verdict(kind, cls)
    if getattr(module, "track_running_stats", False):
        return Verdict(kind, obstacle="it tracks running statistics")
    if (describe := written_description(cls)) is None:
        _, description, probed, obstacle = infer(module)
        if description is None:
            return Verdict(
                kind, obstacle=obstacle or f"{cls.__name__} has its own forward (see register_norm)"
            )
        return Verdict(kind, adapters.adapted(cls, is_probed=True), tuple(description), probed=tuple(probed))
    if (key := probe.signature(module)) not in known:
        outcome = probe.probe(module, describe)
        if isinstance(outcome, str):
            known[key] = Verdict(kind, obstacle=outcome)
        else:
            known[key] = Verdict(kind, adapters.adapted(cls, is_probed=True), 0, probed=tuple(outcome))
    return known[key]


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
