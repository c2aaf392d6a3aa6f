"""The class that surgery gives a norm of any class but torch's three, and when that runs the class's own `forward`."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

from torch import Tensor, nn

from normsurgery.core.routes import is_exporting, note_fallback
from normsurgery.modules import SWAPS, LowPrecision, ready_to_script
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.outputs.readers import AS_STOCK, OutputForm
from normsurgery.patches import is_forward_of
from normsurgery.spec import Inputs
from normsurgery.surgery.classes import original_class, scripting_as, set_class, subclass
from normsurgery.surgery.recognition import has_stock_forward, recognise, stock_class_of
from normsurgery.surgery.recognition.description import NormSpec, fused_activation, run_spec
from normsurgery.surgery.recognition.real_call import ConfirmedCall, confirmed_call, prepared
from normsurgery.surgery.recognition.registry import forward_owner

# Weak, so that a class that was defined in a function can be freed.
_classes: weakref.WeakValueDictionary[tuple, type] = weakref.WeakValueDictionary()


def swapped_class(base: type[nn.Module]) -> type:
    if base in SWAPS or issubclass(base, LowPrecision):
        return SWAPS.get(base, base)
    # The key has ids, so that it keeps no class alive. The derived class holds each of these objects.
    key = id(base), id(base.forward)
    if (derived := _classes.get(key)) is None and has_stock_forward(base):
        derived = subclass(base, SWAPS[stock_class_of(base)], low_precision_base=base)  # type: ignore[index]
    return _classes.setdefault(key, derived or _adapted(base))


def empty_norm(base: type) -> nn.Module:
    """Return a swapped norm for pickle or `copy` to fill."""
    return object.__new__(swapped_class(base))


def spec_of(norm: object) -> NormSpec | None:
    """Describe a norm that surgery has adapted. None for any other module."""
    return norm.low_precision_recognition.describe(norm) if isinstance(norm, Adapted) else None


def kind_of_taken(norm: Any) -> str:
    spec = spec_of(norm)
    return norm.low_precision_stock.__name__.lower() if spec is None else spec.kind


class Adapted(LowPrecision):
    low_precision_recognition: Any = None
    low_precision_forward: tuple
    forward: object

    def __prepare_scriptable__(self) -> nn.Module:
        return ready_to_script(self, not self.low_precision_recognition.reads.hold_for(self))

    def __setstate__(self: Any, state: dict) -> None:
        """A pickle holds nothing that was found out about the class, which may have changed since."""
        super().__setstate__(state)  # type: ignore[misc]
        for name in ("low_precision_description", "low_precision_probed"):  # of formats 1 to 3
            vars(self).pop(name, None)
        if self.low_precision_recognition is not None:  # in a copy
            return
        cls, found = original_class(self), recognise(self, [], in_any_state=True)
        if found is not None and found.describe is not None and not found.obstacle:
            vars(self)["low_precision_recognition"] = found
            return
        set_class(self, cls)
        vars(self).pop("low_precision_recognition", None)
        is_patched = not is_forward_of(cls.forward, forward_owner(cls))  # type: ignore[attr-defined]
        remedy = (
            "which is patched: apply surgery again"
            if is_patched
            else "unless you call register_norm before loading"
        )
        warn_once(f"{cls.__qualname__} runs its own forward, {remedy}.")


def _adapted(base: type[nn.Module]) -> type:
    names, run = tuple(inspect.signature(base.forward).parameters)[1:3], _run

    def forward(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        y = run(self, args, kwargs, names)
        return base.forward(self, *args, **kwargs) if y is None else y

    ours = scripting_as(base.forward, forward)
    # In a tuple, so that it does not become a method.
    return subclass(base, Adapted, forward=ours, low_precision_forward=(ours,))


def _run(norm: nn.Module, args: tuple, kwargs: dict[str, object], names: tuple[str, ...]) -> Tensor | None:
    """Return None for a call that the class's own `forward` has to take. `names` are its first two parameters."""
    # A wrapper may still hold our `forward` after the class was restored.
    if not isinstance(norm, Adapted):
        return None
    given = [*args, *[kwargs[name] for name in names[len(args) :] if name in kwargs]] if kwargs else args
    if not given or not isinstance(given[0], Tensor) or is_exporting(given[0]):
        return None
    x, options = given[0], norm.low_precision
    is_whole = len(given) == len(args) + len(kwargs) and (args or names[0] in kwargs)
    confirmed = confirmed_call(norm, x, x.dtype, given[1:] if is_whole else None)
    if isinstance(confirmed, str):
        note_fallback(options, confirmed, [x, *norm.parameters()])
        return None
    return run_confirmed(*confirmed, AS_STOCK, Inputs(x, gate=given[1] if len(given) > 1 else None), options)


def run_confirmed(
    known: ConfirmedCall, spec: NormSpec, form: OutputForm, inputs: Inputs, options: ComputeOptions
) -> Tensor:
    if spec.then and fused_activation(spec, options)[0] is None:
        form = AS_STOCK  # those modules are the readers
    return run_spec(
        spec,
        inputs,
        prepared(known, spec, inputs.x),
        known.order,
        options,
        functools.partial(known.run, None, form),
    )
