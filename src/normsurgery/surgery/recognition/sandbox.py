"""Running a class's `forward` so that all that it reads is known, and so that it has no effect.

Each function runs as a copy whose `self`, global variables and closure pass through here. A plain value is noted, and
looked at again on every call of the norm. In a strict run, anything else that is not known to be pure is refused.
"""

from __future__ import annotations

import builtins
import copy
import dis
import enum
import functools
import inspect
import math
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from normsurgery.patches import is_torchs, is_unedited

MISSING = "no such attribute"
_PLAIN = (int, float, str, torch.dtype, enum.Enum, type(None))
_PURE_BUILTINS = set(
    """len getattr hasattr any all min max abs sum round callable range zip enumerate reversed sorted map slice
    tuple list int float bool str""".split()
)
# Other parts of torch write files, or tell the code that it is on a GPU, under autocast or on several ranks.
_PURE_IN_TORCH = set(
    "Tensor Size finfo autocast is_tensor is_scripting is_tracing is_compiling var_mean std_mean".split()
)
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR"}


class Refusal(BaseException):
    """It stops the `forward` before an effect, and no `except Exception` in there can swallow it."""


class Reads:
    """What a class has read, with the values that it found."""

    def __init__(self) -> None:
        self.attributes: dict[str, Any] = {}  # of the module
        self.tensors: list[str] = []
        self.methods: list[str] = []
        self.others: list[
            tuple[Any, str, Any]
        ] = []  # a holder such as a file or a class, a name in it, its value
        self.functions: list[tuple[object, object, object]] = []  # with their code and their defaults

    def hold_for(self, module: nn.Module) -> bool:
        """Return whether the class would find the same now, in this module.

        Dynamo traces this, and so guards each value.
        """
        for name, value in self.attributes.items():
            now = getattr(module, name, MISSING)
            if not (now is value or _is_same(now, value)):
                return False
        for holder, name, value in self.others:
            now = getattr(holder, name, MISSING)
            if not (now is value or _is_same(now, value)):
                return False
        for function, code, defaults in self.functions:
            if not is_unedited(function, code, defaults):
                return False
        for name in self.tensors:
            if not isinstance(getattr(module, name, None), Tensor):
                return False
        return not (self.methods and any([name in module.__dict__ for name in self.methods]))


def _is_same(now: object, before: object) -> bool:
    if isinstance(before, (*_PLAIN, tuple, list, MethodType)):
        return type(now) is type(before) and now == before
    return now is before


def is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, tuple | list) and all(map(is_plain, value)))


class Sandbox:
    """For any number of calls on one copy of a module. A registered class may do what a strict run would refuse."""

    def __init__(self, module: nn.Module, reads: Reads, is_strict: bool) -> None:
        self.module, self.reads, self.is_strict = module, reads, is_strict
        self.self_, self.refusal, self._names_own_class = _Self(self), "", False
        self._copied_lists: list[
            tuple[str, Any, Any]
        ] = []  # each list that was read, as a copy and as it was

    def forward(self, *inputs: Tensor) -> Any:
        self._note(type(self.module), "forward")
        result = self.call(type(self.module).forward, self.self_, *inputs)
        for name, copied, original in self._copied_lists:
            if self.is_strict and copied != original:
                self.refuse(f"it has a side effect on {name}")
        if self.refusal:  # which a bare `except` has swallowed
            self.refuse(self.refusal)
        return result

    def refuse(self, reason: str, *unused: object, **unused_keywords: object) -> NoReturn:
        self.refusal = reason
        raise Refusal(reason)

    def attribute(self, name: str, after: type | None = None) -> Any:
        """Read it from the module, or as `super()` in the class `after` would."""
        module, classes = self.module, type(self.module).__mro__
        if name == "__class__":
            self._names_own_class = True
            return type(module)
        classes = classes[classes.index(after) + 1 :] if after else classes
        member = next((vars(cls)[name] for cls in classes if name in vars(cls)), None)
        if isinstance(member, FunctionType | staticmethod | classmethod | property) and (
            after or name not in vars(module)
        ):
            self._note(classes[0], name)
            if not after and name not in self.reads.methods:
                self.reads.methods.append(name)
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            given = [] if isinstance(member, staticmethod) else [self.self_]
            method = functools.partial(self.call, function, *given)
            return method() if isinstance(member, property) else method
        value = getattr(module, name, MISSING)
        if isinstance(value, Tensor):
            self.reads.tensors += [name] * (name not in self.reads.tensors)
        elif is_plain(value) and name != "training":
            self.reads.attributes.setdefault(name, copy.deepcopy(value))
        elif self.is_strict and name != "training":
            self.refuse(f"it reads self.{name}, where a change could not be noticed")
        if value is MISSING:
            raise AttributeError(name)
        return self._checked_copy(f"self.{name}", value) if isinstance(value, list) else value

    def call(self, function: object, /, *args: object, **kwargs: object) -> Any:
        if type(function) is not FunctionType:
            return self.outside("its forward", function)(*args, **kwargs)
        code, cells = function.__code__, dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if self.is_strict and _stores(code):
            self.refuse("it has a side effect, or keeps statistics")
        if not any(known is function for known, _, _ in self.reads.functions):
            self.reads.functions.append((function, code, function.__defaults__))
        owner = cells["__class__"].cell_contents if "__class__" in cells else None
        closure = [
            cell if name == "__class__" else CellType(self.read(_Cell(cell), "contents", name))
            for name, cell in cells.items()
        ]
        defaults = tuple(self.outside("a default argument", value) for value in function.__defaults__ or ())
        twin = FunctionType(code, _Globals(self, function.__globals__, owner), None, defaults, tuple(closure))
        twin.__kwdefaults__ = {
            name: self.outside(name, v) for name, v in (function.__kwdefaults__ or {}).items()
        }
        return twin(*args, **kwargs)

    def read(self, holder: object, name: str, path: str) -> Any:
        """Read what lies outside the module. `path` is what the code calls it."""
        value = getattr(holder, name, MISSING)
        # torch's own modules, types and compiled functions stay as they are.
        if not (isinstance(value, ModuleType | torch.dtype) or inspect.isbuiltin(value) or value is Tensor):
            self._note(holder, name)
        if value is MISSING:
            raise AttributeError(path)
        return self.outside(path, value)

    def outside(self, path: str, value: object) -> Any:
        """Return what the code gets in place of a value from outside the module."""
        if is_plain(value):
            return self._checked_copy(path, value) if isinstance(value, list) else value
        name, package = (
            getattr(value, "__name__", ""),
            str(getattr(value, "__module__", "")).partition(".")[0],
        )
        # The `forward` of one of torch's modules is read like the model's own code.
        if (is_torchs(value) and name != "forward") or (isinstance(value, type) and package == "torch"):
            # The watch on operators judges those that it sees.
            if (
                name in _PURE_IN_TORCH
                or hasattr(Tensor, name)
                or hasattr(nn.functional, name)
                or "norm" in name
            ):
                return value
        elif type(value) is FunctionType:
            return functools.partial(self.call, value)
        is_pure = getattr(value, "__self__", None) is math or isinstance(value, torch.autocast)
        if isinstance(value, Tensor) and self.is_strict:
            self.refuse(f"it reads {path}, where a change could not be noticed")
        return (
            value
            if is_pure or not (self.is_strict or isinstance(value, ModuleType))
            else _Outside(self, path, value)
        )

    def builtin(self, name: str, owner: type | None) -> object:
        value = getattr(builtins, name)
        if name == "super":
            return functools.partial(self._super, owner)
        if name == "type":
            return lambda thing: self.attribute("__class__") if thing is self.self_ else type(thing)
        if name == "isinstance":
            return lambda thing, classes: isinstance(thing, _unwrapped(classes))
        if self.is_strict and not (
            name in _PURE_BUILTINS or (isinstance(value, type) and issubclass(value, Exception))
        ):
            self.refuse(f"it calls {name}, which may have a side effect")
        return value

    def _super(self, owner: type | None, *given: object) -> _Self:
        if given and self._names_own_class:
            self.refuse("it passes its own class to super(), and surgery would change that class")
        return _Self(self, _unwrapped(given[0]) if given else owner)

    def _note(self, holder: object, name: str) -> None:
        if not any(known == holder and each == name for known, each, _ in self.reads.others):
            value = getattr(holder, name, MISSING)
            self.reads.others.append(
                (holder, name, copy.deepcopy(value) if isinstance(value, list) and is_plain(value) else value)
            )

    def _checked_copy(self, path: str, values: list) -> list:
        self._copied_lists.append((path, copy.deepcopy(values) if is_plain(values) else list(values), values))
        return self._copied_lists[-1][1]


class _Self:
    """It stands in for `self`, or with `after` for the result of `super()`."""

    def __init__(self, sandbox: Sandbox, after: type | None = None) -> None:
        object.__setattr__(self, "parts", (sandbox, after))

    def __getattribute__(self, name: str) -> object:
        sandbox, after = object.__getattribute__(self, "parts")
        return sandbox.attribute(name, after)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(object.__getattribute__(self, "parts")[0].module, name, value)


class _Globals(dict):
    def __init__(self, sandbox: Sandbox, variables: dict[str, object], owner: type | None) -> None:
        no_import = {"__import__": functools.partial(sandbox.refuse, "it imports a module while it runs")}
        super().__init__(
            __name__=variables.get("__name__"), __builtins__=no_import if sandbox.is_strict else builtins
        )
        self.sandbox, self.variables, self.owner = sandbox, variables, owner

    def __missing__(self, name: str) -> object:
        if name not in self.variables and hasattr(builtins, name):
            return self.sandbox.builtin(name, self.owner)
        return self.sandbox.read(_Items(self.variables), name, name)


class _Outside:
    """It stands in for a module, a config or any other object, and allows only reading from it."""

    def __init__(self, sandbox: Sandbox, path: str, value: Any) -> None:
        self.parts = sandbox, path, value

    def __getattribute__(self, name: str) -> object:
        sandbox, path, value = _parts(self)
        return sandbox.read(value, name, f"{path}.{name}")

    def __getitem__(self, key: object) -> object:
        sandbox, path, table = _parts(self)
        if not (isinstance(table, dict) and isinstance(key, str)):
            _refuse_use(self)
        # transformers' table of activations holds classes, and hands out instances.
        sandbox.read(_Items(table), key, path)
        return sandbox.outside(f"{path}[{key!r}]", table[key])

    def __call__(self, *args: object, **kwargs: object) -> object:
        sandbox, path, value = _parts(self)
        if isinstance(value, nn.Module):
            return sandbox.read(type(value), "forward", path)(self, *args, **kwargs)
        if hasattr(value, "cache_info"):
            return sandbox.call(value.__wrapped__, *args, **kwargs)
        sandbox.refuse(f"it calls {path}, which is no part of a norm")


def _refuse_use(outside: _Outside, *unused: object) -> NoReturn:
    sandbox, path, _ = _parts(outside)
    sandbox.refuse(f"it reads {path}, where a change could not be noticed")


for _name in ("__bool__", "__eq__", "__ne__", "__contains__", "__iter__", "__len__", "__float__", "__str__"):
    setattr(_Outside, _name, _refuse_use)


def _parts(outside: _Outside) -> tuple[Sandbox, str, Any]:
    return object.__getattribute__(outside, "parts")


def _unwrapped(classes: object) -> Any:
    if type(classes) is tuple:
        return tuple(map(_unwrapped, classes))
    return _parts(classes)[2] if type(classes) is _Outside else classes


class _Items:
    """A dict's items as attributes. Code from a notebook or from `exec` need not be in any module."""

    def __init__(self, items: dict[str, object]) -> None:
        self.__dict__ = items

    def __eq__(self, other: object) -> bool:
        return type(other) is _Items and self.__dict__ is other.__dict__


class _Cell:
    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    @property
    def contents(self) -> object:
        return self.cell.cell_contents

    def __eq__(self, other: object) -> bool:
        return type(other) is _Cell and self.cell is other.cell


@functools.lru_cache(maxsize=256)
def _stores(code: CodeType) -> bool:
    return any(
        step.opname in _STORES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in dis.get_instructions(code)
    )
