"""Telling what a module is: a norm that can be taken, one that cannot and why, or no norm at all.

Two rules keep a class from being taken for something that it is not. All that it reads is known, and is looked at again
on every call (`sandbox`). And the real call has the last word (`real_call`). Before that, `guessing` finds a
description that fits a small copy, unless `registry` has one, and `probe` compares the two.
"""

from __future__ import annotations

import inspect
import re
import weakref
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

from normsurgery.modules import SWAPS
from normsurgery.patches import COMPOSER_NORMS, computes_as
from normsurgery.spec import KINDS
from normsurgery.surgery import wrappers
from normsurgery.surgery.classes import original_class
from normsurgery.surgery.recognition import guessing, probe
from normsurgery.surgery.recognition.description import INSTANCE_NORMS
from normsurgery.surgery.recognition.probe import Recognition
from normsurgery.surgery.recognition.registry import forward_owner, written_description

_NAMED_LIKE_A_NORM = re.compile(r"(group|layer|rms)_?norm", re.IGNORECASE)
_RECENT = 32  # recognitions that a module is compared with before it is probed itself
# Those that swapped norms hold. Equal norms must share one, or torch.compile would compile each anew.
_in_use: weakref.WeakSet[Recognition] = weakref.WeakSet()


def recognise(module: nn.Module, known: list[Recognition], in_any_state: bool = False) -> Recognition | None:
    """Return None for a module that is no norm.

    One that only looks like one gets an obstacle, so that `summary` lists it.

    `known` collects the probe's findings, so that equal modules are probed once. With `in_any_state`, only what the
    module computes counts, and not whether it is wrapped, say.
    """
    cls = original_class(module)
    stock, found = stock_class_of(cls), Recognition()
    if has_stock_forward(cls) and stock is not None:
        owner: Any = forward_owner(cls)
        is_patched = owner not in SWAPS.values() and not computes_as(owner.forward, stock)
        found = Recognition(obstacle=f"{owner.__name__}.forward is patched" if is_patched else "")
    elif getattr(module, "track_running_stats", False) and issubclass(cls, INSTANCE_NORMS):
        found = Recognition(obstacle="it tracks running statistics")
    elif not isinstance(module, ScriptModule):
        found = _probed(module, cls, known)
    kind = _kind(module, cls, found, known)
    if kind is None:
        return None
    obstacle = ("" if in_any_state else _obstacle_in_state(module)) or found.obstacle
    if not (obstacle or found.describe or has_stock_forward(cls)):
        obstacle = f"{cls.__name__} has its own forward (see register_norm)"
    return found if (kind, obstacle) == (found.kind, found.obstacle) else Recognition(kind, obstacle)


def stock_class_of(cls: type) -> type | None:
    return next((stock for stock in SWAPS if issubclass(cls, stock)), None)


def has_stock_forward(cls: type) -> bool:
    """Return whether its `forward` is that of one of torch's three norms, Composer's version of one, or ours."""
    owner = forward_owner(cls)
    return owner in SWAPS or owner in SWAPS.values() or is_composers(owner)


def is_composers(cls: type) -> bool:
    return COMPOSER_NORMS.fullmatch(f"{cls.__module__}.{cls.__name__}") is not None


def replaced(module: nn.Module) -> str:
    return f"its forward was replaced on the instance, by {wrappers.author(module)}"


def _probed(module: nn.Module, cls: type, known: list[Recognition]) -> Recognition:
    """It is asked about every module of a model, so whatever one of those raises only means that it is not taken."""
    written = written_description(cls)
    try:
        if written is None and not guessing.may_be_norm(module):
            return Recognition()
        signature = cls, written, probe.tensor_shapes(module)
        for each in (*known[-_RECENT:], *_in_use):
            if each.signature == signature and each.reads.hold_for(module):
                return each
        with probe.undisturbed():
            found = guessing.guess(module) if written is None else probe.check_written(module, written)
    except Exception as error:
        return Recognition("unknown" if written else "", probe.raised(error))
    found.signature = signature
    found.kind = "instancenorm" if issubclass(cls, INSTANCE_NORMS) else found.kind
    known.append(found)
    if found.describe is not None:
        _in_use.add(found)
    return found


def _kind(module: nn.Module, cls: type, found: Recognition, known: list[Recognition]) -> str | None:
    stock, taken = stock_class_of(cls), vars(module).get("low_precision_recognition")
    if issubclass(cls, INSTANCE_NORMS):
        return "instancenorm"
    if found.kind in KINDS or stock is not None:
        return found.kind if found.kind in KINDS else stock.__name__.lower()  # type: ignore[union-attr]
    if taken is not None or written_description(cls) is not None:  # whatever has become of its class since
        return taken.kind if taken else found.kind
    name = module.original_name if isinstance(module, ScriptModule) else cls.__name__
    if (named := _NAMED_LIKE_A_NORM.search(name)) is None:
        # The search was cut short, so only its name can tell.
        return found.kind if found.kind and re.search("(?<!batch)norm", name.lower()) else None
    # An adaptive layer that holds a norm is not one itself.
    if any(recognise(child, known) for child in module.children()):
        return None
    # Nor is one that only makes the scale and shift for a norm elsewhere.
    code = getattr(inspect.unwrap(vars(forward_owner(cls))["forward"]), "__code__", None)
    if (
        any(True for _ in module.children())
        and code
        and not any(map(guessing.NORMALISES.search, code.co_names))
    ):
        return None
    return f"{named.group(1).lower()}norm"


def _obstacle_in_state(module: nn.Module) -> str:
    if isinstance(module, ScriptModule):
        return "it is already scripted"
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    return replaced(module) if "forward" in vars(module) else ""
