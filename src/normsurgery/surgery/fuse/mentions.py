"""A quick look at compiled code for torch's norm functions, which saves reading the source of most modules."""

from __future__ import annotations

import contextlib
from types import FunctionType, ModuleType

from torch import nn

from normsurgery.surgery.functions import codes_within
from normsurgery.surgery.fuse.frames import DEEPEST
from normsurgery.surgery.swap.called import kind_of_function


class Mentions:
    """It finds the kinds of norm that code may call, and remembers its answers."""

    def __init__(self) -> None:
        self._known: dict[tuple[FunctionType, type], set[str]] = {}

    def of_module(self, module: nn.Module) -> set[str]:
        """Look in its `forward`, and in any function that it holds as an attribute."""
        cls = type(module)
        held = [value for value in vars(module).values() if callable(value)]
        return set().union(*(self.of(value, cls) for value in (cls.forward, *held)))

    def of(self, value: object, cls: type, depth: int = 0) -> set[str]:
        """Look in a function, and in the helpers and the methods of `cls` that it names."""
        if kind := kind_of_function(value):
            return {kind}
        if type(value) is not FunctionType or depth > DEEPEST or _is_library_code(value):
            return set()
        if (value, cls) not in self._known:
            self._known[value, cls] = set()  # so that recursion ends
            self._known[value, cls] = set().union(
                *(self.of(each, cls, depth + 1) for each in _named_by(value, cls))
            )
        return self._known[value, cls]


def _is_library_code(function: FunctionType) -> bool:
    """torch's decorators lead on to the model's code."""
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package == "normsurgery" or (package == "torch" and not hasattr(function, "__wrapped__"))


def _named_by(function: FunctionType, cls: type) -> list[object]:
    names = {name for code in codes_within(function.__code__) for name in code.co_names}
    spaces = [function.__globals__, *map(vars, cls.__mro__)]
    values = [space[name] for space in spaces for name in names & space.keys()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            values.append(cell.cell_contents)
    seen = set()
    for value in values:  # which grows, for a path such as `torch.nn.functional.layer_norm`
        if isinstance(value, ModuleType) and id(value) not in seen:
            seen.add(id(value))
            values += [vars(value)[name] for name in names & vars(value).keys()]
    return [value.__func__ if type(value) is staticmethod else value for value in values]
