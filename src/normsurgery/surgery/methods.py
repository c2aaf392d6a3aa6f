"""The code that a norm class may run, found without running it."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from normsurgery.surgery.watch import mentioned

Functions = tuple[tuple[Any, str, Any, Any, Any], ...]  # owner, name, function, its code and its defaults


def functions_of(cls: type) -> Functions:
    """`forward`, the methods that it may call in this class and above it, and the helpers that those name."""
    places: list[tuple[Any, str]] = []
    names = ["forward"]
    for name in names:
        for owner in cls.__mro__:
            is_own = (owner is cls or name in vars(owner)) and owner not in nn.Module.__mro__
            if is_own and inspect.isfunction(getattr(owner, name, None)):
                method = inspect.unwrap(getattr(owner, name))
                names += [used for used in method.__code__.co_names if used not in names]
                places += [(owner, name), *_helpers(method)]
    functions = {place: getattr(*place) for place in places}
    return tuple((*place, each, each.__code__, each.__defaults__) for place, each in functions.items())


def names_in(functions: Functions) -> set[str]:
    return {
        name for _, _, function, _, _ in functions for name in mentioned(inspect.unwrap(function).__code__)
    }


def _helpers(method: Any) -> list[tuple[Any, str]]:
    """The functions of its file that it names, those that they name in turn, and what each has imported."""
    file, names = method.__globals__, list(method.__code__.co_names)
    for name in names:
        if inspect.isfunction(helper := file.get(name)) and helper.__globals__ is file:
            names += [used for used in helper.__code__.co_names if used not in names]
    owner = _File(file)
    return [(owner, name) for name in names if inspect.isfunction(file.get(name))]


class _File:
    """Global variables as attributes. Code from a notebook or from `exec` need not be in any module."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables
