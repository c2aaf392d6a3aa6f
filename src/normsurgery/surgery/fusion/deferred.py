"""What rewritten code calls. A norm waits, as a `Pending`, for the steps that its kernel can take over.

Every method here does just what the expression that it replaces would do, unless it can hand the step to a
waiting norm. So the rewriting only decides where to try. It also sees to it that a waiting norm has run before any
other code could notice, and that a norm is handed a step only if nothing else can read its output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery.core.routes import is_exporting
from normsurgery.modules import LowPrecision
from normsurgery.surgery.activations import activation_of, is_observed, is_plain, is_sigmoid, why_unfusible
from normsurgery.surgery.fusion.pending import (
    Pending,
    Sum,
    WaitingNorm,
    Widened,
    is_fusible_tensor,
    waiting_norm,
)


class Rewritten(NamedTuple):
    """A helper or a method that rewritten code may call."""

    original: Callable
    position: int  # of the helper's argument that may be waiting; -1 for a method
    function: Callable


class Deferred:
    """One run of a rewritten function."""

    def __init__(self, table: list[Rewritten]) -> None:
        self.table = table
        self.waiting: list[Pending] = []

    def read(self, value: Any) -> Any:
        return value.result() if isinstance(value, Pending) else value

    def flush(self) -> None:
        # Last first, so that a norm gets to compute the sum that it was handed.
        while self.waiting:
            self.waiting.pop().result()

    def finish(self, value: Any) -> Any:
        self.flush()
        return self.read(value)

    def receiver(self, value: Any) -> Any:
        """Of a method that is harmless on a tensor. On anything else, it may do anything."""
        if type(value) is not Tensor and type(value) is not nn.Parameter and value is not torch:
            self.flush()
        return value

    def device(self, value: Any) -> Any:
        return (value.parts[0].x if _is_open(value) else self.read(value)).device

    def add(self, left: Any, right: Any) -> Any:
        if isinstance(left, Pending) and left.value is None:
            self.flush()  # a norm may be about to compute it
        left = self.read(left)
        return self._wait(Sum(left, right)) if Sum.takes(left, right) else left + right

    def widen(self, value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        is_to_fp32 = not kwargs and (name, args) in (("float", ()), ("to", (torch.float32,)))
        if is_to_fp32 and is_fusible_tensor(value) and value.dtype is not torch.float32:
            return self._wait(Widened(value))
        return getattr(self.receiver(value), name)(*args, **kwargs)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(callee, nn.Module):
            if isinstance(callee, LowPrecision) and (norm := waiting_norm(callee, args[0])) is not None:
                return self._wait(norm)
            if is_plain(callee, nn.Identity) and _is_open(args[0]):
                return args[0]
            if is_plain(callee, nn.Sequential) and (_is_open(args[0]) or not is_exporting(args[0])):
                return self.sequence(callee, args[0])
        for position, value in enumerate(args):
            if _is_open(value):
                if position == 0 and _activate(value, callee, activation_of(callee, args[1:], kwargs)):
                    return value
                if (helper := self._helper(callee, position)) is not None:
                    return helper(*args, **kwargs, _normsurgery=self)
        self.flush()
        return callee(*[self.read(value) for value in args], **kwargs)

    def sequence(self, modules: Any, value: Any) -> Any:
        for module in modules:
            value = self.call(module, value)
        return value

    def call_in_place(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> None:
        """For a statement that drops the result."""
        activation = activation_of(callee, args, kwargs) if _is_open(value) else None
        if not (activation is not None and activation[2] and _activate(value, callee, activation)):
            callee(self.finish(value), *args, **kwargs)

    def swish(self, sigmoid: Any, value: Any) -> Any:
        """`value * sigmoid(value)`, or with None, `value * value.sigmoid()`."""
        if _is_open(value) and (sigmoid is None or is_sigmoid(sigmoid)) and _activate(value, None, _SILU):
            return value
        value = self.finish(value)
        return value * (value.sigmoid() if sigmoid is None else sigmoid(value))

    def times(self, left: Any, right: Any) -> Any:
        norm, other = (left, right) if _is_open(left) else (right, left)
        return norm if _is_open(norm) and norm.times(other) else self.finish(left) * self.finish(right)

    def plus(self, left: Any, right: Any) -> Any:
        norm, other = (left, right) if _is_open(left) else (right, left)
        return norm if _is_open(norm) and norm.plus(other) else self.finish(left) + self.finish(right)

    def method(self, value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if _is_open(value):
            if name in ("relu", "relu_"):
                if not args and not kwargs and _activate(value, None, _RELU):
                    return value
            elif value.method(name, args, kwargs):
                return value
        return getattr(self.finish(value), name)(*args, **kwargs)

    def own(self, owner: Any, name: str) -> Any:
        """`owner.name`, or the rewritten form of that method."""
        for original, position, function in self.table:
            if position < 0 and getattr(type(owner), name, None) is original and name not in owner.__dict__:
                return functools.partial(function, owner)
        return getattr(owner, name)

    def _wait(self, pending: Pending) -> Pending:
        self.waiting.append(pending)
        return pending

    def _helper(self, callee: Any, position: int) -> Callable | None:
        if not self.table or (isinstance(callee, nn.Module) and is_observed(callee)):
            return None
        called, owner = function_of(callee)
        for original, index, function in self.table:
            if original is called and index == position + (owner is not None):
                return function if owner is None else functools.partial(function, owner)
        return None


_SILU, _RELU = ("silu", 0.01, False), ("relu", 0.01, False)


def function_of(callee: Any) -> tuple[Any, Any]:
    """The function that a call runs, and what that is bound to, if anything."""
    if isinstance(callee, nn.Module):
        return None if isinstance(callee, torch.jit.ScriptModule) else type(callee).forward, callee
    return (callee.__func__, callee.__self__) if isinstance(callee, MethodType) else (callee, None)


def _is_open(value: Any) -> bool:
    return isinstance(value, WaitingNorm) and value.value is None


def _activate(norm: WaitingNorm, callee: Any, activation: Any) -> bool:
    return not why_unfusible(callee, activation, norm.options) and norm.activate(activation[0], activation[1])
