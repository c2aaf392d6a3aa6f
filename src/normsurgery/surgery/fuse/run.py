"""What rewritten code calls.

Each method does just what the expression that it replaces would do, unless a waiting norm can take the step. So the
analysis only decides where to try, and hooks or modules that were added after surgery are respected.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery._compat import FakeTensor, has_hooks_or_wrapper
from normsurgery.modules import LowPrecision
from normsurgery.patches import is_unedited
from normsurgery.surgery.activations import STEP_MODULES, warn_of_hooks
from normsurgery.surgery.fuse.forms import CALLS, FORMS, Form
from normsurgery.surgery.fuse.patterns import ANYWHERE, BEFORE, may_follow
from normsurgery.surgery.fuse.readers import FIRST_ARGUMENT, Place
from normsurgery.surgery.fuse.waiting import (
    Sum,
    Waiting,
    WaitingNorm,
    start_called_norm,
    start_norm,
)
from normsurgery.surgery.swap import parents
from normsurgery.surgery.swap.called import CALLED_NORMS, CalledNorm, bound_arguments, kind_of_function

_HARMLESS_TYPES = (Tensor, nn.Parameter, FakeTensor, tuple, list, dict, torch.Size)


class Rewritten(NamedTuple):
    """A function of the model, with what it was when it was read, and the copy that runs in its place."""

    original: object
    code: CodeType
    defaults: tuple | None
    copy: Callable
    receives: tuple[int, ...]  # the positions of the arguments that may still be waiting


class Run:
    """One call of a fused `forward`, with the helpers that it enters."""

    def __init__(self, functions: tuple[Rewritten, ...], places: list[Place], module: nn.Module) -> None:
        self.functions, self.places, self.module = functions, places, module
        self.called: dict[str, CalledNorm] = module.__dict__.get(CALLED_NORMS) or {}
        self.waiting: list[Waiting] = []

    def another(self) -> Run:
        return Run(self.functions, self.places, self.module)

    def read(self, value: object) -> Any:
        return value.result() if isinstance(value, Waiting) else value

    def mark(self, value: object, index: int, root: object) -> object:
        """Tell a waiting norm where in the code its readers are to be found."""
        if isinstance(value, Waiting):
            value.place, value.root = self.places[index], root if isinstance(root, nn.Module) else None
        return value

    def share_sum(self, value: object) -> object:
        """Let a sum go on waiting, although other code can read it too. Compute anything else."""
        if not isinstance(value, Sum):
            return self.read(value)
        value.is_shared = True
        return value

    def pass_own_sum(self, value: object) -> object:
        """Let a sum go on waiting if no other code can read it. Compute anything else."""
        return value if isinstance(value, Sum) and not value.is_shared else self.read(value)

    def flush(self, passed: object = None) -> object:
        """Compute all that waits, before code that could notice. Return the argument, to fit into an expression."""
        # Last first, so that a norm gets to compute the sum that it was handed.
        while self.waiting:
            self.waiting.pop().result()
        return passed

    def flush_unless_harmless(self, value: object) -> object:
        """For what is unpacked, or has a method called that is harmless on a tensor. Other objects may do anything."""
        if self.waiting and not (type(value) in _HARMLESS_TYPES or value is torch or value is isinstance):
            self.flush()
        return value

    def device(self, value: object) -> object:
        return (value.x if isinstance(value, Waiting) and value.value is None else self.read(value)).device

    def add(self, left: object, right: object) -> object:
        """For a sum that need not wait. Its first term may have been waiting for a norm within the second."""
        self.flush()
        return self.read(left) + self.read(right)

    def step(self, index: int, /, *operands: object, **keywords: object) -> object:
        """Evaluate the expression `FORMS[index]`."""
        form, others = FORMS[index], list(operands)
        subject = others.pop(form.subject)
        for position, operand in enumerate(others):
            if isinstance(operand, Waiting):
                others[position] = operand.result()
        if isinstance(subject, Waiting):
            if form.step.order != BEFORE and _takes(subject, form, others, keywords):
                return subject
            if subject.value is None:
                self.flush()  # a norm may be about to compute it
            subject = subject.result()
        if form.step.order == BEFORE and (started := form.step.take(subject, *others)) is not None:
            self.waiting.append(started)
            return started
        self.flush()
        return form.as_written(*others[: form.subject], subject, *others[form.subject :], **keywords)

    def call(self, callee: Any, /, *args: object, **kwargs: object) -> object:
        """It may be a norm, a step, a function that was rewritten too, or anything else."""
        first, is_module = args[0] if args else None, isinstance(callee, nn.Module)
        if isinstance(callee, LowPrecision):
            rest = [self.read(value) for value in args[1:]] if len(args) > 1 else []
            if args and not kwargs and (norm := start_norm(callee, first, rest)) is not None:
                self.waiting.append(norm)
                return norm
        elif self.called and (kind := kind_of_function(callee) or "") in self.called:
            rest = [self.read(value) for value in args[1:]]
            bound = bound_arguments(kind, (*args[:1], *rest), kwargs)
            if bound is not None and (norm := start_called_norm(self.called[kind], *bound)) is not None:
                self.waiting.append(norm)
                return norm
        elif isinstance(first, WaitingNorm) and (type(callee) in STEP_MODULES or not is_module):
            others = [callee] if len(args) == 1 else [callee] + [self.read(value) for value in args[1:]]
            for form in CALLS:
                fits = form.is_open_ended or (len(args) + 1 == len(form.names) and not kwargs)
                if fits and _takes(first, form, others, kwargs):
                    return first
        if isinstance(first, Waiting) and is_module:
            if first.place is None or first.place is FIRST_ARGUMENT:
                first.place, first.root = FIRST_ARGUMENT, callee
        function, owner = function_of(callee)
        for each in self.functions:
            if each.original is function and _may_enter(each, callee):
                given = list(args) if owner is None else [owner, *args]
                for index, value in enumerate(given):
                    if index not in each.receives or (isinstance(value, Sum) and value.is_shared):
                        given[index] = self.read(value)
                return each.copy(*given, **kwargs, _normsurgery=self)
        self.flush()
        return callee(*[value.result() if isinstance(value, Waiting) else value for value in args], **kwargs)


def function_of(callee: object) -> tuple[object, object]:
    """Return the function that a call runs, and what that is bound to, if anything."""
    if isinstance(callee, nn.Module):
        return None if isinstance(callee, torch.jit.ScriptModule) else type(callee).forward, callee
    return (callee.__func__, callee.__self__) if isinstance(callee, MethodType) else (callee, None)


def _may_enter(rewritten: Rewritten, callee: object) -> bool:
    is_hidden = isinstance(callee, nn.Module) and not can_enter(callee)
    return not is_hidden and is_unedited(rewritten.original, rewritten.code, rewritten.defaults)


def can_enter(module: nn.Module) -> bool:
    """Return whether a copy of its class's `forward` may stand in for its call.

    A Sequential's own fusions are its parent's too. Dynamo cannot tell our `forward` from another library's.
    """
    if type(module).forward is nn.Sequential.forward and not torch.compiler.is_compiling():
        return not (
            has_hooks_or_wrapper(module, own_forward_counts=False) or parents.has_foreign_forward(module)
        )
    return not has_hooks_or_wrapper(module)


def _takes(norm: object, form: Form, others: list[object], keywords: dict[str, object]) -> bool:
    step = form.step
    if not (isinstance(norm, WaitingNorm) and norm.value is None and step.order > norm.order):
        return False
    if not norm.norm.low_precision.fuse_activation or not (
        step.only_after is None or may_follow(step, norm.order)
    ):
        return False
    for callee in others[: len(form.callees)]:
        if isinstance(callee, nn.Module) and has_hooks_or_wrapper(callee):
            if len(form.callees) == 1 and step.recognise is not None and step.recognise(callee) is not None:
                warn_of_hooks(callee)
            return False
    is_taken = step.take(norm, *others, **keywords)
    if is_taken and step.order != ANYWHERE:
        norm.order = step.order
    return is_taken
