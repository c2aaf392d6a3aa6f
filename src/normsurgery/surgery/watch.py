"""Watching a `forward` while it is probed, since a few matching samples are no proof that it is a norm.

A fixed series of smooth operators that agrees with a norm at random points is that norm. So each operator has to be
one of a few, no Python may decide anything by a tensor's values or by the input's length, and none may have an effect.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import itertools
import math
import operator
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from normsurgery._compat import tree_leaves, tree_map

TORCHS_NORMS = {"group_norm", "layer_norm", "rms_norm", "instance_norm"}
CASTS = set("float double half bfloat16 to type type_as".split())
_VIEWS = set(
    """view view_as reshape reshape_as flatten unflatten permute transpose movedim moveaxis swapaxes contiguous squeeze
    unsqueeze expand expand_as clone getitem""".split()
)
_ARITHMETIC = set(
    """add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv true_divide neg addcmul
    pow square sqrt rsqrt reciprocal mean sum var std var_mean std_mean
    norm linalg_norm linalg_vector_norm normalize""".split()
)
_QUESTIONS = set("shape size dim ndim dtype device is_contiguous is_floating_point".split())
_HARMLESS = TORCHS_NORMS | CASTS | _VIEWS | _ARITHMETIC | _QUESTIONS
_GATES = {"silu", "sigmoid"}
# In an input or a result. On a guessed input, a module that is no norm may broadcast to many gigabytes.
LARGEST_TENSOR = 1 << 22

_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR"}
_PURE_BUILTINS = set(
    """len isinstance issubclass getattr hasattr any all min max abs sum callable round locals
    get items keys values __getitem__""".split()
)
_PURE_MODULES = {
    "math",
    "contextlib",
    "functools",
    "typing",
    "collections",
    "abc",
    "enum",
    "importlib",
    "normsurgery",
}
# Other parts of torch write files, or tell the code that it is on a GPU or on several ranks.
_TORCHS_PURE = re.compile(
    r"torch(\.(nn|amp|jit|compiler|overrides|functional|linalg|autograd\.grad_mode|_tensor|_VF|_jit_internal)\b.*)?"
    # After the first torch.compile in a process, these note each module that is made or freed.
    r"|torch\._dynamo\.(mutation_guard|utils)"
)
_IN_PLACE = re.compile(r"[a-z_]*[a-z]_|__i(add|sub|mul|div|truediv|pow)__|__set(item)?__")


class Refusal(BaseException):
    """It stops the `forward` before an effect, and no `except Exception` in there can swallow it."""


class Operators(torch.overrides.TorchFunctionMode):
    """It only takes names, since a registered class may do what a `Watch` would stop."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.append(function.__name__)
        return function(*args, **(kwargs or {}))


class Watch(torch.overrides.TorchFunctionMode):
    """Of any number of calls. An operator that is no part of a norm is harmless to run, and so is only noted."""

    def __init__(self, has_gate: bool) -> None:
        super().__init__()
        self.allowed = _HARMLESS | _GATES if has_gate else _HARMLESS
        self.problem = ""
        self.hidden_sizes: set[int] = set()  # that the code gets only as a `_Length`
        self.made: set[int] = set()  # the addresses of the storages that the running call has allocated
        self.names: set[str] = set()  # that its code mentions
        self.operators: list[str] = []  # of the last call, as are the constants
        self.constants: set[float] = set()

    def run(self, forward: Callable, *inputs: Tensor) -> Any:
        self.operators, self.constants, self.made = [], set(), set()
        profiler: Any = sys.getprofile()
        with self, contextlib.ExitStack() as undo:
            # A finaliser or a callback that ran meanwhile would pass for the module's code.
            if gc.isenabled():
                gc.disable()
                undo.callback(gc.enable)
            # cProfile's cannot be set as a function.
            undo.callback(getattr(profiler, "enable", functools.partial(sys.setprofile, profiler)))
            sys.setprofile(self._on_event)
            result = forward(*inputs)
            # Python removes a profiler that has raised, so the rest of that call went unwatched.
            if sys.getprofile() != self._on_event:
                raise Refusal("it may have a side effect, in code that ignores errors")
            return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__.strip("_")
        given = tree_leaves((args, kwargs))
        self.operators.append(name)
        self.constants.update(value for value in given if type(value) is float)
        selects = name == "getitem" and any(
            part not in (None, ..., slice(None)) for part in tree_leaves(args[1])
        )
        if name not in self.allowed or selects:
            self.problem = self.problem or f"it uses {name}, which is no part of a norm"
        if name not in _VIEWS and any(isinstance(value, _Length) for value in given):
            _refuse_length()
        kwargs, tensors = kwargs or {}, [value for value in given if isinstance(value, Tensor)]
        is_in_place = _IN_PLACE.fullmatch(function.__name__) or kwargs.get("inplace")
        written = tensors[:1] if is_in_place else tree_leaves(kwargs.get("out"))
        if any(tensor is not None and _address(tensor) not in self.made for tensor in written):
            raise Refusal("it changes a tensor in place that it has not made")
        if name in _ARITHMETIC and _broadcast_size(tensors) > LARGEST_TENSOR:
            raise MemoryError("its result would be too large.")
        if self.hidden_sizes:
            args, kwargs = tree_map(lambda v: v.size if isinstance(v, _Length) else v, (args, kwargs))
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and _address(result) not in map(_address, tensors):
            self.made.add(_address(result))
        if self.hidden_sizes and name in ("shape", "size"):
            return tuple(map(self._hidden, result)) if isinstance(result, tuple) else self._hidden(result)
        return result

    def _hidden(self, size: int) -> Any:
        return _Length(size) if size in self.hidden_sizes else size

    def _on_event(self, frame: FrameType, event: str, builtin: Any) -> None:
        if event == "c_call" and _is_users(frame) and not _is_pure(builtin):
            raise Refusal(f"it calls {builtin.__qualname__}, which may have a side effect")
        if event != "call":
            return
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if _is_users(frame):
            self.names |= mentioned(code)
            if code.co_name != "__init__" and _stores(code):
                raise Refusal("it has a side effect, or keeps statistics")
            if "cuda" in code.co_consts and "device" in code.co_names:
                self.problem = self.problem or "it may act otherwise on a GPU"
        elif frame.f_back is not None and _is_users(frame.f_back):
            is_pure = module.partition(".")[0] in _PURE_MODULES or _TORCHS_PURE.fullmatch(module)
            if not is_pure:
                raise Refusal(f"it calls {module}.{code.co_name}, which is no part of a norm")


def mentioned(code: CodeType) -> set[str]:
    """With its strings, which `getattr` may take for names."""
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}


def _is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("torch", "normsurgery") and package not in sys.stdlib_module_names


@functools.lru_cache(maxsize=256)
def _stores(code: CodeType) -> bool:
    return any(
        step.opname in _STORES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in dis.get_instructions(code)
    )


def _is_pure(builtin: Any) -> bool:
    package = (getattr(builtin, "__module__", None) or "").partition(".")[0]
    is_of_a_value = isinstance(getattr(builtin, "__self__", None), Tensor | tuple | str | int | float)
    return is_of_a_value or package in ("torch", "math") or builtin.__name__ in _PURE_BUILTINS


def _refuse_length(*operands: Any) -> Any:
    raise Refusal("what it does depends on the size of its input")


def _broadcast_size(tensors: list[Tensor]) -> int:
    sizes_by_dimension = itertools.zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    return math.prod(map(max, sizes_by_dimension))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Length:
    """A size that may differ from call to call. It serves only for reshaping."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __index__(self) -> int:
        return self.size

    def __mul__(self, other: Any) -> _Length:
        return _Length(self.size * operator.index(other))

    __rmul__ = __mul__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __int__ = __hash__ = (
        _refuse_length
    )
