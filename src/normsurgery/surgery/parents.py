"""The `forward` that surgery sets on a parent of norms: an ordinary bound method. The parent's class stays as it is.

It runs the class's `forward`, fused where that is safe, and then releases the outputs that `recompute_output` can
rebuild. It has no settings: each norm's own decide, on every call.
"""

from __future__ import annotations

import ast
import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import fx, nn

from normsurgery import _compat
from normsurgery.core import sites
from normsurgery.core.recompute import releasing
from normsurgery.core.routes import is_exporting
from normsurgery.modules import LowPrecision
from normsurgery.options import ComputeOptions
from normsurgery.patches import is_unedited
from normsurgery.surgery import wrappers
from normsurgery.surgery.fusion.chains import Edit, edits_of
from normsurgery.surgery.fusion.emit import rewritten
from normsurgery.surgery.fusion.follow import chains_of
from normsurgery.surgery.fusion.names import children_of
from normsurgery.surgery.fusion.run import Run
from normsurgery.surgery.fusion.source import RUN, codes_within, function_like

# Equal blocks share one, or torch.compile would compile each anew. It lives as long as a parent holds it.
_stand_ins: weakref.WeakValueDictionary[tuple, StandIn] = weakref.WeakValueDictionary()


class StandIn:
    """What runs in place of one `forward`, with one set of edits."""

    def __init__(self, own: Any, edits: tuple[Edit, ...], releases: bool) -> None:
        self.own, self.code, self.defaults = own, own.__code__, own.__defaults__
        self.edits, self.releases = frozenset(edits), releases
        edited = dict.fromkeys(edit.function for edit in edits)
        self.functions = tuple(rewritten(function, edits) for function in edited)
        self.fused = next((each.copy for each in self.functions if each.original is own), None)
        self.forward = _entry(own, self)

    def is_current(self, module: nn.Module) -> bool:
        return type(module).forward is self.own and is_unedited(self.own, self.code, self.defaults)

    def is_set_on(self, module: Any) -> bool:
        """Dynamo 2.7 cannot look into a method, but the wrappers that libraries set are no methods."""
        is_method = isinstance(module.forward, MethodType)
        return is_method and (torch.compiler.is_compiling() or module.forward.__func__ is self.forward)

    def enter(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        is_watched = _compat.is_watched()
        is_traced = is_watched and torch.compiler.is_dynamo_compiling()
        called = module if is_traced else _compat.module_being_called(depth=2)
        if called is not module and called is not None and _has_attributes_of(called, module):
            unequip(called)
            return called.forward(*args, **kwargs)
        is_current = self.is_current(module)
        if not is_current and self.is_set_on(module):
            return _renewed(module)(*args, **kwargs)
        if exports := is_watched and is_exporting(None):
            _compat.pin_tensors_of_exported_root()
        # A wrapper may hold this method from before a change. Then it runs what a stock method would: its own function.
        if not is_current or self.fused is None or exports:
            forward = functools.partial(self.own, module, *args, **kwargs)
        else:
            forward = functools.partial(Run(self.functions).start, self.fused, module, args, kwargs)
        if is_traced or exports:
            return forward()
        releases = self.releases or not is_current
        return sites.within(
            module, args, kwargs, functools.partial(releasing, forward) if releases else forward
        )


_compat.eager_unless_inlined(StandIn.enter, with_callees=False)


def equip(module: nn.Module, even_if_idle: bool = False) -> None:
    """A module with nothing to fuse, release or try is normally left alone."""
    norms = _options_within(module)
    releases = any(options.recompute_output for options in norms)
    if is_wrapped(module):
        # Ours stays under another library's, or else goes around it without fusing.
        wrapper, running = vars(module)["forward"], running_stand_in(module)
        if releases and not _is_around(wrapper) and not (running and running.releases):
            vars(module)["forward"] = functools.update_wrapper(functools.partial(releasing, wrapper), wrapper)
    elif not why_unequippable(module):
        edits = edits_of(chains_of(module))
        if edits or releases or even_if_idle or any(options.output_dtype == "auto" for options in norms):
            stand_in = _shared_stand_in(type(module).forward, edits, releases)
            for name, function in {"forward": stand_in.forward, **_COPIERS}.items():
                vars(module)[name] = MethodType(function, module)


def _shared_stand_in(own: Any, edits: tuple[Edit, ...], releases: bool) -> StandIn:
    # The key has ids, so that it keeps nothing alive. The stand-in holds each of these objects.
    places = [(id(edit.function), edit.action, edit.node, edit.form) for edit in edits]
    key = (id(own), id(own.__code__), id(own.__defaults__), releases, *places)
    return _stand_ins.get(key) or _stand_ins.setdefault(key, StandIn(own, edits, releases))


def _options_within(module: Any) -> list[ComputeOptions]:
    if isinstance(module, LowPrecision):
        return [module.low_precision]
    children = [] if module is None else children_of(module).values()
    return [options for child in children for options in _options_within(child)]


def unequip(module: nn.Module) -> None:
    """Under another library's wrapper ours has to stay, and then does what the class's `forward` does."""
    attributes = vars(module)
    if _is_around(attributes.get("forward")):
        attributes["forward"] = attributes["forward"].args[0]
    for name in _ours_among(attributes):
        del attributes[name]


def why_unequippable(module: nn.Module) -> str:
    cls = type(module)
    if not (_compat.REPLICATES and _compat.SEES_MODULE_CALLS) or type(cls.forward) is not FunctionType:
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


def running_stand_in(module: nn.Module) -> StandIn | None:
    """The one that a call of the module reaches, through any wrappers."""
    return _stand_in_of(wrappers.find(module, _stand_in_of)) if "forward" in vars(module) else None


def running_edits(module: nn.Module) -> frozenset[Edit]:
    """Those of its next call. Code that has changed under our `forward` is read again then."""
    stand_in = running_stand_in(module)
    if stand_in is None or stand_in.is_current(module):
        return stand_in.edits if stand_in else frozenset()
    return frozenset(edits_of(chains_of(module)) if _stand_in_of(vars(module)["forward"]) else ())


def is_wrapped(module: nn.Module) -> bool:
    """Whether it has a `forward` of its own. Libraries leave the class's there when they take a wrapper off."""
    forward = vars(module).get("forward")
    is_plain = type(forward) is MethodType and forward == MethodType(type(module).forward, module)
    return forward is not None and not is_plain


def equipped(make: Callable[..., nn.Module], arguments: tuple) -> nn.Module:
    """An empty parent for pickle or `copy` to fill, which then gets its `forward`. Pickles name this."""
    module = make(*arguments)

    def fill(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        equip(module)

    vars(module)["__setstate__"] = fill
    return module


def _entry(own: FunctionType, stand_in: StandIn) -> Any:
    """A function that hands any arguments to the stand-in, since `own` may be replaced by one that takes others.

    Its last two lines never run. They give it the variables of `own`: the parameters, for code that looks among
    `co_varnames`, and the closure, where TorchScript looks up the names in the source of `own`.
    """
    code = own.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    text = f"""def forward(_module, /, *_args, **_kwargs):
        return {RUN}.enter(_module, _args, _kwargs)
        [{", ".join(parameters)}] = ()
        [{", ".join(name for name in code.co_freevars if name != "__class__")}]"""
    entry = function_like(own, ast.parse(text).body[0], **{RUN: stand_in})  # type: ignore[arg-type]
    # torch.compile keeps what it learns about shapes under the name of the code.
    name = own.__qualname__.replace(".", "_").replace("<locals>", "")
    entry.__code__ = entry.__code__.replace(co_name=name, co_filename="<normsurgery>")
    # `getfullargspec` reads this. A `__signature__` would give every wrapper of the bound method a `self`.
    unannotated = FunctionType(code, {}, None, own.__defaults__, own.__closure__)
    unannotated.__kwdefaults__ = own.__kwdefaults__
    entry.__text_signature__ = str(inspect.signature(unannotated))
    return functools.update_wrapper(entry, own)


def _stand_in_of(value: Any) -> StandIn | None:
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is not FunctionType or RUN not in function.__code__.co_freevars:
        return None
    return function.__closure__[function.__code__.co_freevars.index(RUN)].cell_contents  # type: ignore[index]


def _renewed(module: nn.Module) -> Callable:
    """Its `forward`, after the class's has been replaced or edited."""
    if torch.compiler.is_compiling():
        return functools.partial(type(module).forward, module)
    unequip(module)
    equip(module, even_if_idle=True)  # so that it fuses again once a patch is undone
    return module.forward


def _is_around(forward: Any) -> bool:
    return type(forward) is functools.partial and forward.func is releasing


# Copies. These two methods copy a module's attributes wholesale, and a copy needs a `forward` that is bound to itself.


def _replicate(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), _compat.REPLICATE)(module)
    for name in _ours_among(vars(replica)):
        vars(replica)[name] = MethodType(vars(replica)[name].__func__, replica)
    return replica


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    make, arguments, state, *rest = reduced
    ours = _ours_among(state)
    state = {name: value for name, value in state.items() if name not in ours}
    return equipped, (make, arguments), state, *rest


_COPIERS: dict[str, Callable] = {_compat.REPLICATE: _replicate, "__reduce_ex__": _reduce}
for _name, _copier in _COPIERS.items():
    _copier.__name__ = _name  # pickle finds a bound method again by this name


def _ours_among(attributes: dict[str, Any]) -> list[str]:
    names = [name for name in _COPIERS if getattr(attributes.get(name), "__func__", None) is _COPIERS[name]]
    return [*names, "forward"] if names and _stand_in_of(attributes.get("forward")) else names


def _has_attributes_of(copy: Any, original: nn.Module) -> bool:
    """Whether its `__dict__` was copied by hand. One that was only given the original's `forward` means to run it."""
    return getattr(vars(copy).get("__reduce_ex__"), "__self__", None) is original
