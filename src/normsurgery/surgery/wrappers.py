"""Looking into a `forward` that another library has set on a module."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

MOST_OBJECTS = 2000


def find(module: nn.Module, is_wanted: Callable[[Any], object]) -> Any:
    """Search what the instance's `forward` holds. A wrapper holds the old `forward`, and a replacement does not."""
    reachable, seen = [vars(module)["forward"]], set()
    for value in reachable:
        if is_wanted(value):
            return value
        if id(value) not in seen and len(reachable) < MOST_OBJECTS:
            seen.add(id(value))
            reachable += _held_by(value, module)
    return None


def author(module: nn.Module) -> str:
    """Return the package that the instance's `forward` comes from."""
    value = vars(module)["forward"]
    while isinstance(value, MethodType | functools.partial):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    name = value.__globals__.get("__name__") if inspect.isfunction(value) else type(value).__module__
    return str(name).partition(".")[0]


def _held_by(value: object, module: nn.Module) -> Iterator[object]:
    if isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        # As accelerate's does, it may find the old `forward` on the module; or in a global.
        for name in value.__code__.co_names:
            yield vars(module).get(name)
            if isinstance(value.__globals__.get(name), MethodType):
                yield value.__globals__[name]
    elif not isinstance(value, nn.Module | Tensor | ModuleType | type):
        yield from (held for name, held in getattr(value, "__dict__", {}).items() if name != "__wrapped__")
