"""The first pass: finding the norms, changing their classes, and changing them back."""

from __future__ import annotations

import warnings
import weakref

from torch import nn

from normsurgery.modules import LowPrecision
from normsurgery.notices import NormSurgeryWarning
from normsurgery.options import ComputeOptions, Options
from normsurgery.surgery.classes import original_class, set_class
from normsurgery.surgery.swap import parents
from normsurgery.surgery.swap.adapted import swapped_class
from normsurgery.surgery.swap.called import CALLED_NORMS, CalledNorm
from normsurgery.surgery.swap.selection import LocatedNorm, Selector

# Why the last surgery left a norm alone, by its module and its kind. Kept here, so that it carries no trace.
skip_reasons: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()


def swap_norms(model: nn.Module, norms: list[LocatedNorm], options: Options) -> None:
    """Undo any earlier surgery, swap the selected norms, and note why the others are left alone."""
    selector = Selector(model, options)
    obstacles = [selector.objection(norm) or norm.recognition.obstacle for norm in norms]
    if options.enabled:
        for message in [*selector.idle_patterns(norms), *_nothing_taken(model, obstacles)]:
            warnings.warn(message, NormSurgeryWarning, stacklevel=3)

    restore_norms(model)
    for norm, obstacle in zip(norms, obstacles):
        own = options.compute()  # each norm gets a copy, since that holds its record
        own.record.name = norm.names[0]
        if obstacle:
            skip_reasons.setdefault(norm.module, {})[norm.kind] = obstacle
        elif norm.is_called:
            vars(norm.module).setdefault(CALLED_NORMS, {})[norm.kind] = CalledNorm(norm.kind, own)
        else:
            set_class(norm.module, swapped_class(original_class(norm.module)))
            vars(norm.module)["low_precision"] = own
            if norm.recognition.describe is not None:
                vars(norm.module)["low_precision_recognition"] = norm.recognition


def restore_norms(model: nn.Module) -> None:
    for module in model.modules():
        set_class(module, original_class(module))
        parents.remove_forward(module)
        skip_reasons.pop(module, None)
        vars(module).pop(CALLED_NORMS, None)
        if isinstance(vars(module).get("low_precision"), ComputeOptions):
            del module.low_precision
            vars(module).pop("low_precision_recognition", None)
            as_built = vars(module).pop("low_precision_as_built", None)
            if as_built and isinstance(module, LowPrecision):  # a user's subclass of ours stays one
                vars(module).update(low_precision=as_built, low_precision_as_built=as_built)


def _nothing_taken(model: nn.Module, obstacles: list[str]) -> list[str]:
    if not all(obstacles):
        return []
    reasons = "; ".join(dict.fromkeys(obstacles)) or "it has no GroupNorm, LayerNorm or RMSNorm"
    return [f"No norm in {type(model).__name__} was swapped: {reasons}."]
