"""Changing a norm's class and changing it back, which leaves every other thing about it alone."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable

from torch import nn

from normsurgery._compat import own_annotations
from normsurgery.modules import SWAPS, reduce_swapped

_STOCK = {ours: stock for stock, ours in SWAPS.items()}
# By a wrapper's name and bases. Equal modules must share a class, or torch.compile compiles each anew.
_wrappers: weakref.WeakValueDictionary[tuple, type] = weakref.WeakValueDictionary()


class _Unannounced:
    """Keeps a base's `__init_subclass__` from running: it may need arguments, or fill a registry."""

    def __init_subclass__(cls, **keywords: object) -> None:
        pass


def subclass(base: type, *mixins: type, **members: object) -> type:
    """Return a subclass that passes for `base` by name, since libraries save and look up classes that way."""

    def reduce(self: nn.Module, protocol: int) -> tuple:
        return reduce_swapped(self, protocol, derived, base)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    # TorchScript reads `Final` and the like from the nearest class with annotations, which would be a mixin.
    members["__annotations__"] = next(filter(None, map(own_annotations, base.__mro__)), {})
    members = {**names, "_derived_from": base, "__reduce_ex__": reduce, **members}
    if not issubclass(base, _Unannounced):
        mixins = (_Unannounced, *mixins)
    derived = type(base)(base.__name__, (*mixins, base), members)  # type: ignore[misc]
    return derived


def original_class(module: nn.Module) -> type:
    """Its class before surgery, and before FSDP2 or a parametrization subclassed it."""
    cls = _unwrapped(type(module))
    return _STOCK.get(cls) or vars(cls).get("_derived_from", cls)


def set_class(module: nn.Module, cls: type) -> None:
    """Make it a `cls`, under whatever FSDP2 or a parametrization put on top."""
    if _unwrapped(type(module)) is not cls:
        module.__class__ = _rewrapped(type(module), cls)


def _is_wrapper(cls: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and len(cls.__bases__) == 2 and issubclass(cls.__bases__[0], fsdp.FSDPModule):
        return True
    return cls.__module__ == "torch.nn.utils.parametrize" and cls.__name__.startswith("Parametrized")


def _unwrapped(cls: type) -> type:
    return _unwrapped(cls.__bases__[-1]) if _is_wrapper(cls) else cls


def _rewrapped(cls: type, core: type) -> type:
    if not _is_wrapper(cls):
        return core
    bases = (*cls.__bases__[:-1], _rewrapped(cls.__bases__[-1], core))
    rewrapped = type(cls)(cls.__name__, bases, dict(vars(cls)))  # type: ignore[misc]
    if cls.__name__.startswith("Parametrized"):  # each module's holds its own properties
        return rewrapped
    _wrappers[cls.__name__, cls.__bases__] = cls
    return _wrappers.setdefault((cls.__name__, bases), rewrapped)


def scripting_as(original: Callable, replacement: Callable) -> Callable:
    """Return `replacement`, except that TorchScript compiles `original` in its place.

    TorchScript follows `__wrapped__` to the source, but looks names up in the outer function's globals. So
    `replacement` may use no global.
    """
    # A code object of its own, because torch.compile keeps its cache on it, and its shapes under its name.
    code = replacement.__code__.replace(
        co_name=original.__qualname__.replace(".", "_").replace("<locals>", "")
    )
    outer = types.FunctionType(code, original.__globals__, closure=replacement.__closure__)
    return functools.update_wrapper(outer, original)
