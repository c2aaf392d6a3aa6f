"""Tensor subclasses that only carry metadata, as MONAI's `MetaTensor` does.

Such a class hands each function on to torch, and then labels the result. So it is shown torch's own norm, and when it
hands that on, the answer is what our kernels have computed. A class that does anything else is known by that.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import tree_leaves, version_if_known, without_function_modes
from normsurgery.spec import Call, Parameters, operators

_interceptors: weakref.WeakSet[type] = weakref.WeakSet()


def may_carry_metadata(x: Any) -> bool:
    """Return whether it is a subclass with plain memory that has not been seen to intercept a norm."""
    cls = type(x)
    if (
        cls is Tensor
        or not isinstance(x, Tensor)
        or isinstance(x, nn.Parameter)
        or torch.compiler.is_compiling()
    ):
        return False
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and cls not in _interceptors


def only_carries_metadata(x: Tensor) -> bool:
    """Act as `may_carry_metadata`, after showing it a norm that nothing computes."""
    if not may_carry_metadata(x) or x.dim() == 0:
        return may_carry_metadata(x)
    call = Call("layernorm", x.shape[-1:], 1e-5)
    return labelled(bare(x), call, x, Parameters()) is not None


def bare(x: Tensor) -> Tensor:
    """Return the same memory and place in the graph, as a plain tensor."""
    with without_function_modes():
        return x.as_subclass(Tensor)


def labelled(y: Tensor, call: Call, x: Tensor, parameters: Parameters) -> Tensor | None:
    """Return `y`, with the type and metadata that stock would give it.

    None if the class of `x` computes something else.
    """
    try:
        with _Answering(y, type(x)):
            return operators.stock(call, x, parameters)
    except _Intercepted:
        _interceptors.add(type(x))
        return None


class _Intercepted(Exception):
    """The subclass did not hand a function on as it got it, or changed the result."""


class _Answering(torch.overrides.TorchFunctionMode):
    def __init__(self, answer: Tensor, cls: type[Tensor]) -> None:
        super().__init__()
        self.answer, self.cls, self.version = answer, cls, version_if_known(answer)
        self.awaited: list | None = None  # the function and the arguments that the subclass is to hand on
        self.is_inside = False

    def __torch_function__(
        self, function: Callable, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        # Tensors are told by identity, and numbers by value.
        call = [function, *(id(v) if isinstance(v, Tensor) else v for v in tree_leaves((args, kwargs or {})))]
        if self.is_inside:
            if call != self.awaited:
                return function(*args, **(kwargs or {}))
            self.awaited = None
            return self.answer
        if not (args and isinstance(args[0], self.cls)):
            return function(*args, **(kwargs or {}))
        self.awaited, self.is_inside = call, True
        with self:
            result = self.cls.__torch_function__(function, (self.cls,), args, kwargs or {})  # type: ignore[attr-defined]
        self.is_inside = False
        if self.awaited is not None or not self._is_answer(result):
            raise _Intercepted
        return result

    def _is_answer(self, result: object) -> bool:
        """A class that returns plain tensors would not be shown the next step, which would then run again."""
        if not isinstance(result, self.cls) or version_if_known(self.answer) != self.version:
            return False
        with without_function_modes():
            return result.dtype is self.answer.dtype and self.answer.is_set_to(result)
