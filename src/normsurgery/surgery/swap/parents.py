"""The `forward` that surgery sets on a parent, which is a module that holds swapped norms. Its class stays as it is.

It is an ordinary bound method, which runs the class's `forward` with whatever the two later passes have added. A parent
to which they add nothing gets none. It has no settings: each norm's own decide, on every call.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import fx, nn
from torch.jit import ScriptModule

from normsurgery import _compat, pickles
from normsurgery.core.routes import is_exporting
from normsurgery.modules import LowPrecision
from normsurgery.options import ComputeOptions
from normsurgery.patches import is_unedited
from normsurgery.surgery import wrappers
from normsurgery.surgery.functions import codes_within
from normsurgery.surgery.swap.called import called_norms
from normsurgery.surgery.swap.entries import binder, entry, owner_of_entry
from normsurgery.surgery.swap.selection import is_wrapper

# What the later passes do to one parent. They run again when it is unpickled, or when its class is edited.
# `surgery/__init__.py` fills this in, because those passes import this module.
LATER_PASSES: list[Callable[[nn.Module], None]] = []
# Equal blocks share one, or torch.compile would compile each anew. It lives as long as a parent holds it.
_shared: weakref.WeakValueDictionary[tuple, ParentForward] = weakref.WeakValueDictionary()


class Around(functools.partial):
    """A function of ours around another library's `forward`, which is its first argument."""


class ParentForward:
    """It runs in place of `own`, the class's `forward`: `fused` if there is one, and all of it through `around`."""

    def __init__(self, own: Any, fused: Any, around: Callable | None) -> None:
        self.own, self.code, self.defaults = own, own.__code__, own.__defaults__
        self.fused, self.around = fused, around
        self.bind = binder(own)
        self.function = entry(own, self, None if around else fused)

    def is_current(self, module: nn.Module) -> bool:
        return type(module).forward is self.own and is_unedited(self.own, self.code, self.defaults)

    def is_set_on(self, module: Any) -> bool:
        """Dynamo 2.7 cannot look into a method, but the wrappers that libraries set are no methods."""
        is_method = isinstance(module.forward, MethodType)
        return is_method and (torch.compiler.is_compiling() or module.forward.__func__ is self.function)

    def start(self, module: nn.Module) -> Any:
        """Return the `Run` for the edited code in `function` itself, or None if this call needs `enter`."""
        is_tracing = _compat.is_tracing()
        if not self.is_current(module) or (is_tracing and is_exporting(None)):
            return None
        is_traced = is_tracing and torch.compiler.is_dynamo_compiling()
        called = module if is_traced else _compat.module_being_called(depth=2)
        return self.fused.start(module) if called is module or called is None else None

    def enter(self, module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
        is_tracing = _compat.is_tracing()
        is_traced = is_tracing and torch.compiler.is_dynamo_compiling()
        called = module if is_traced else _compat.module_being_called(depth=2)
        if called is not module and called is not None and _has_attributes_of(called, module):
            remove_forward(called)
            return called.forward(*args, **kwargs)
        is_current = self.is_current(module)
        if not is_current and self.is_set_on(module):
            return _renewed(module)(*args, **kwargs)
        if exports := is_tracing and is_exporting(None):
            _compat.pin_tensors_of_exported_root()
        # A wrapper may hold this method from before a change. Then it runs what a stock method would: its own function.
        if not is_current or self.fused is None or exports:
            forward = functools.partial(self.own, module, *args, **kwargs)
        else:
            forward = functools.partial(self.fused.run, module, args, kwargs)
        return forward() if is_traced or exports or self.around is None else self.around(forward)


_compat.eager_unless_inlined(ParentForward.start, with_callees=False)
_compat.eager_unless_inlined(ParentForward.enter, with_callees=False)


def parents_within(model: nn.Module) -> list[nn.Module]:
    """Return each module that has a `forward`, and a taken norm at any depth.

    A wrapper such as DDP is left out, because it has its own rules for attributes.
    """
    return [
        module
        for module in model.modules()
        if not isinstance(module, LowPrecision | ScriptModule)
        and type(module).forward is not nn.Module.forward
        and options_within(module)
        and not is_wrapper(module)
    ]


def options_within(module: nn.Module) -> list[ComputeOptions]:
    if isinstance(module, LowPrecision):
        return [module.low_precision]
    if module is None:
        return []
    called = [norm.low_precision for norm in called_norms(module).values()]
    return called + [options for child in children_of(module).values() for options in options_within(child)]


def children_of(module: nn.Module) -> dict[str, Any]:
    """While a cycle of references is unpickled, a module may still be empty."""
    return _compat.members(module, "modules") if "training" in vars(module) else {}


def can_set_forward(parent: nn.Module) -> bool:
    return not (has_foreign_forward(parent) or why_no_forward(parent))


def set_forward(parent: nn.Module, fused: object = None, around: Callable | None = None) -> None:
    """It keeps what an earlier pass has added."""
    own, before = type(parent).forward, _ours_in(vars(parent).get("forward"))
    if before is not None:
        fused, around = fused or before.fused, around or before.around
    # The key has ids, so that it keeps nothing alive. The value holds each of these objects.
    key = tuple(map(id, (own, own.__code__, own.__defaults__, fused, around)))
    forward = _shared.get(key) or _shared.setdefault(key, ParentForward(own, fused, around))
    for name, function in {"forward": forward.function, **_COPIERS}.items():
        vars(parent)[name] = MethodType(function, parent)


def remove_forward(module: nn.Module) -> None:
    """Under another library's wrapper ours has to stay, and then does what the class's `forward` does."""
    attributes = vars(module)
    if isinstance(attributes.get("forward"), Around):
        attributes["forward"] = attributes["forward"].args[0]
    for name in _ours_among(attributes):
        del attributes[name]


def why_no_forward(module: nn.Module) -> str:
    cls = type(module)
    if not _compat.SEES_MODULE_CALLS or type(cls.forward) is not FunctionType:
        return "its parent's forward is not a plain method"
    if isinstance(module, fx.GraphModule):
        return "its parent is a GraphModule, which makes its own class and its own copies"
    # A deep copy of a bound method copies its module, so code that deep-copies each attribute may never end.
    for name in ("__deepcopy__", "__getstate__"):
        method = getattr(cls, name, None)
        if type(method) is FunctionType and not method.__module__.startswith("torch."):
            if name == "__deepcopy__" or any("deepcopy" in c.co_names for c in codes_within(method.__code__)):
                return f"its parent has a {name} of its own"
    return ""


def running_forward(module: nn.Module) -> ParentForward | None:
    """Return the one that a call of the module reaches, through any wrappers."""
    return _ours_in(wrappers.find(module, _ours_in)) if "forward" in vars(module) else None


def has_foreign_forward(module: nn.Module) -> bool:
    """Return whether another library has given it a `forward`.

    They leave the class's there when they take a wrapper off.
    """
    if (forward := module.__dict__.get("forward")) is None:
        return False
    is_plain = type(forward) is MethodType and forward == MethodType(type(module).forward, module)
    return not is_plain and "forward" not in _ours_among(vars(module))


def empty_parent(make: Callable[..., nn.Module], arguments: tuple) -> nn.Module:
    """Return one for pickle or `copy` to fill, which then gets its `forward`."""
    module = make(*arguments)

    def fill(state: dict) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        _run_passes(module)

    vars(module)["__setstate__"] = fill
    return module


def _run_passes(parent: nn.Module) -> None:
    for later_pass in LATER_PASSES:
        later_pass(parent)


def _ours_in(value: object) -> ParentForward | None:
    return owner_of_entry(value.__func__ if type(value) is MethodType else value)


def _renewed(module: nn.Module) -> Callable:
    """Return its `forward`, after the class's has been replaced or edited."""
    if torch.compiler.is_compiling():
        return functools.partial(type(module).forward, module)
    remove_forward(module)
    if can_set_forward(module):
        set_forward(module)  # even if it is idle, so that it fuses again once a patch is undone
    _run_passes(module)
    return module.forward


# Copies. These two methods copy a module's attributes wholesale, and a copy needs a `forward` that is bound to itself.


def _replicate(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), _compat.REPLICATE)(module)
    for name in _ours_among(vars(replica)):
        vars(replica)[name] = MethodType(vars(replica)[name].__func__, replica)
    return replica


def _reduce(module: nn.Module, protocol: int) -> tuple:
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    make, arguments, state, *rest = reduced
    ours = _ours_among(state)
    state = {name: value for name, value in state.items() if name not in ours}
    return *pickles.reduced("parent", make, arguments), state, *rest


_COPIERS: dict[str, Callable] = {_compat.REPLICATE: _replicate, "__reduce_ex__": _reduce}
for _name, _copier in _COPIERS.items():
    _copier.__name__ = _name  # pickle finds a bound method again by this name


def _ours_among(attributes: dict[str, object]) -> list[str]:
    names = [name for name in _COPIERS if getattr(attributes.get(name), "__func__", None) is _COPIERS[name]]
    return [*names, "forward"] if names and _ours_in(attributes.get("forward")) else names


def _has_attributes_of(copy: object, original: nn.Module) -> bool:
    """Return whether its `__dict__` was copied by hand.

    One that was only given the original's `forward` means to run it.
    """
    return getattr(vars(copy).get("__reduce_ex__"), "__self__", None) is original
