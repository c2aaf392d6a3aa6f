"""Applying surgery and undoing it."""

from __future__ import annotations

import copy
import warnings
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn
from torch.jit import ScriptModule

from normsurgery.modules import LowPrecision
from normsurgery.notices import NormSurgeryWarning
from normsurgery.options import ComputeOptions, Options, SurgeryKeywords
from normsurgery.surgery import parents
from normsurgery.surgery.classes import original_class, set_class
from normsurgery.surgery.recognise import Verdict, recognise
from normsurgery.surgery.selection import Selector, find_norms, is_wrapper, require_module, resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack

Model = TypeVar("Model", bound=nn.Module)

# Why the last surgery left a norm alone. Kept here, so that such a norm carries no trace of it.
skip_reasons: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def apply_low_precision_norm(model: Model, **options: Unpack[SurgeryKeywords]) -> Model:
    """Swap the model's norms for low-precision ones, in place, and return it.

    Only the norms' classes change, so parameters, hooks and optimizers stay valid. Applying again replaces the
    options. docs/options.md describes them; a bad one is refused before anything changes.
    """
    parsed = Options.parse(options)
    require_module(model)
    target = resolve(model, parsed.attribute)
    selector, norms = Selector(target, parsed), find_norms(target)
    decisions, known = {}, dict[Any, Verdict]()
    for norm in norms:
        objection = selector.objection(norm)
        decisions[norm.module] = (
            Verdict(norm.kind, obstacle=objection) if objection else recognise(norm.module, norm.kind, known)
        )
    if parsed.enabled:
        for message in [*selector.idle_patterns(norms), *_nothing_taken(target, list(decisions.values()))]:
            warnings.warn(message, NormSurgeryWarning, stacklevel=2)

    restore_torch_norms(target)
    compute = parsed.compute()
    for module, decision in decisions.items():
        if decision.replacement is None:
            skip_reasons[module] = decision.obstacle
            continue
        set_class(module, decision.replacement)
        vars(module)["low_precision"] = copy.copy(compute)  # since they hold the norm's own record
        if decision.description is not None:
            vars(module)["low_precision_description"] = decision.description
            vars(module)["low_precision_probed"] = decision.probed
    _equip_parents(target)
    return model


def restore_torch_norms(model: Model) -> Model:
    """Undo surgery, and nothing that other libraries have done, in place, and return the model."""
    require_module(model)
    for module in model.modules():
        set_class(module, original_class(module))
        parents.unequip(module)
        skip_reasons.pop(module, None)
        if isinstance(vars(module).get("low_precision"), ComputeOptions):
            del module.low_precision
            vars(module).pop("low_precision_description", None)
            vars(module).pop("low_precision_probed", None)
    return model


def _nothing_taken(target: nn.Module, decisions: list[Verdict]) -> list[str]:
    if any(decision.replacement for decision in decisions):
        return []
    reasons = "; ".join(dict.fromkeys(decision.obstacle for decision in decisions))
    return [
        f"No norm in {type(target).__name__} was swapped: {reasons or 'it has no GroupNorm, LayerNorm or RMSNorm'}."
    ]


def _equip_parents(module: nn.Module) -> bool:
    """Returns whether `module` is or holds a norm that may fuse, recompute or need a trial."""
    if isinstance(module, LowPrecision):
        options = module.low_precision
        return options.fuse_activation or options.recompute_output or options.output_dtype == "auto"
    if isinstance(module, ScriptModule) or not any([_equip_parents(child) for child in module.children()]):
        return False
    # A container is never called, and a wrapper has its own rules for attributes.
    if type(module).forward is not nn.Module.forward and not is_wrapper(module):
        parents.equip(module)
    return True
