"""Watching a `forward` while it is probed, since a few matching samples are no proof that it is a norm.

A fixed series of smooth operators that agrees with a norm at random points is that norm. So each operator has to be
one of a few, and no Python may decide anything by a tensor's values or by the input's length.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import tree_leaves, tree_map
from normsurgery.surgery.recognition.sandbox import Refusal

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

_RANDOM = re.compile(
    "dropout|rand|bernoulli|normal$|uniform|multinomial|poisson|exponential|rrelu|gumbel|cauchy"
)


class OperatorChecker(torch.overrides.TorchFunctionMode):
    """For any number of calls. An operator that is no part of a norm is harmless to run, and so is only noted."""

    def __init__(self, has_gate: bool, is_strict: bool) -> None:
        super().__init__()
        self.allowed, self.is_strict = _HARMLESS | _GATES if has_gate else _HARMLESS, is_strict
        self.problem = ""
        self.hidden_sizes: set[int] = set()  # that the code gets only as a `_Length`
        self.made: set[StorageWeakRef] = set()  # the storages that the running call has allocated
        self.operators: list[str] = []  # of the last call, as are the constants
        self.constants: set[float] = set()

    def run(self, forward: Callable, *inputs: Tensor) -> object:
        self.operators, self.constants, self.made = [], set(), set()
        with self:
            return forward(*inputs)

    def casts_around_torchs_norm(self) -> bool:
        return sum(name in TORCHS_NORMS for name in self.operators) == 1 and not CASTS.isdisjoint(
            self.operators
        )

    def __torch_function__(
        self, function: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__.strip("_")
        given = tree_leaves((args, kwargs))
        self.operators.append(name)
        self.constants.update(value for value in given if type(value) is float)
        selects = name == "getitem" and any(
            part not in (None, ..., slice(None)) for part in tree_leaves(args[1])
        )
        is_random = _RANDOM.search(name) and (kwargs or {}).get("p") != 0
        if is_random or (self.is_strict and (name not in self.allowed or selects)):
            self.problem = self.problem or f"it uses {name}, which is no part of a norm"
        if is_random:  # before it draws from the process's generator
            raise Refusal(f"it uses {name}, which is no part of a norm")
        if name not in _VIEWS and any(isinstance(value, _Length) for value in given):
            _refuse_length()
        kwargs, tensors = kwargs or {}, [value for value in given if isinstance(value, Tensor)]
        written = (
            tree_leaves(kwargs.get("out", tensors[:1]))
            if _changes_in_place(function.__name__, kwargs)
            else []
        )
        if self.is_strict and any(
            tensor is not None and _storage_of(tensor) not in self.made for tensor in written
        ):
            raise Refusal("it changes a tensor in place that it has not made")
        if name in _ARITHMETIC and _broadcast_size(tensors) > LARGEST_TENSOR:
            raise MemoryError("its result would be too large.")
        if self.hidden_sizes:
            args, kwargs = tree_map(lambda v: v.size if isinstance(v, _Length) else v, (args, kwargs))
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and _storage_of(result) not in map(_storage_of, tensors):
            self.made.add(_storage_of(result))
        if self.hidden_sizes and name in ("shape", "size"):
            return tuple(map(self._hidden, result)) if isinstance(result, tuple) else self._hidden(result)
        return result

    def _hidden(self, size: int) -> _Length | int:
        return _Length(size) if size in self.hidden_sizes else size


def _refuse_length(*operands: object) -> NoReturn:
    raise Refusal("what it does depends on the size of its input")


def _broadcast_size(tensors: list[Tensor]) -> int:
    sizes_by_dimension = itertools.zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    return math.prod(map(max, sizes_by_dimension))


class _Length:
    """A size that may differ from call to call. It serves only for reshaping."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __index__(self) -> int:
        return self.size

    def __mul__(self, other: int) -> _Length:
        return _Length(self.size * operator.index(other))

    __rmul__ = __mul__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __int__ = __hash__ = (
        _refuse_length
    )


def _changes_in_place(name: str, kwargs: dict[str, object]) -> bool:
    is_named_so = re.fullmatch(r"[a-z]\w*[a-z0-9]_|(__)?(i(add|sub|mul|div|truediv|pow)|setitem)(__)?", name)
    return bool(is_named_so or kwargs.get("inplace") or kwargs.get("out") is not None)


def _storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
