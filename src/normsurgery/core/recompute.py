"""`recompute_output`: whoever saves a norm's output for backward gets a way to rebuild it instead.

While a scope is open, saved-tensor hooks see everything that autograd saves, and recognise a norm's
output, or any view of it, by its storage.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import (
    FakeTensor,
    allows_saved_tensor_hooks,
    eager_unless_inlined,
    has_storage,
    version_of,
)
from normsurgery.notices import warn_once
from normsurgery.spec import Operands, Saved, Spec

Rebuild = Callable[[Spec, Operands, Saved], Tensor]


class _State(threading.local):
    scope: _Scope | None = None
    other_hooks = False


_state = _State()


def step_aside(reason: str) -> None:
    warn_once("recompute_output does not apply " + reason + ". Results are unaffected.")


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    """The scope in which `recompute_output` acts.

    Surgery opens it around every module that holds such a norm. Open it by hand around calls of
    `normsurgery.functional` and the layers that consume their results.
    """
    if _state.scope is not None or not torch.is_grad_enabled() or not allows_saved_tensor_hooks():
        yield
        return
    scope, hooks = None, contextlib.nullcontext()
    if not _hooks_are_set():
        scope = _Scope()
        hooks = torch.autograd.graph.saved_tensors_hooks(scope.pack, _unpack)  # type: ignore[assignment]
    before = _state.other_hooks
    _state.scope, _state.other_hooks = scope, scope is None
    try:
        with hooks:
            yield
    finally:
        _state.scope, _state.other_hooks = None, before
        if scope is not None:
            scope.outputs.clear()  # autograd holds on to `pack` for as long as the graph lives


def rebuildable(run: Callable[[], Tensor], rebuild: Rebuild, spec: Spec) -> Tensor:
    """The result of `run`, an autograd Function that saves what `layouts.packed` gives."""
    scope = _state.scope
    packed = 0 if scope is None else scope.packed
    y = run()
    if scope is not None and scope.packed > packed:
        if y.numel():
            scope.add(y, _Rebuilder(y, rebuild, spec))
    elif scope is not None or _state.other_hooks:
        step_aside("where activation checkpointing or other saved-tensor hooks decide what is kept")
    else:
        step_aside("to a norm that is called outside its parent module and outside normsurgery.recomputing()")
    return y


class _Kept(NamedTuple):
    """A tensor saved as it is. Hooks turn off autograd's check for in-place changes, so this repeats it."""

    tensor: Tensor
    version: int

    def get(self) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {tuple(self.tensor.shape)} is at version {version_of(self.tensor)}; "
                f"expected version {self.version} instead."
            )
        return self.tensor


def _keep(tensor: Tensor) -> _Kept:
    # A result that held its own grad_fn would never be freed. A leaf stays itself, for sharding
    # libraries that swap its data.
    return _Kept(tensor if tensor.grad_fn is None else tensor.detach(), version_of(tensor))


class _Rebuilder:
    """Rebuilds one output, once for all the consumers in a backward pass."""

    def __init__(self, y: Tensor, rebuild: Rebuild, spec: Spec) -> None:
        values, scales, mean, rstd, *others = y.grad_fn.saved_tensors  # type: ignore[union-attr]
        self.values, self.statistics = _keep(values), (scales, mean, rstd)
        # Copies, because FSDP may have freed the parameters when a later layer's backward runs.
        self.operands = Operands(None, *(t if t is None else t.detach().clone() for t in others))
        self.rebuild, self.spec, self.version = rebuild, spec, version_of(y)
        self.consumers = self.served = 0
        self.output: Tensor | None = None

    def get(self) -> Tensor:
        output = self.output
        if output is None:
            scales, mean, rstd = self.statistics
            saved = Saved(self.values.get(), scales, mean, rstd, self.spec.keep == "input")
            with torch.no_grad():
                output = self.rebuild(self.spec, self.operands, saved)
        self.served += 1
        self.output = output if self.served % self.consumers else None
        return output


class _View(NamedTuple):
    rebuilder: _Rebuilder
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any

    def get(self) -> Tensor:
        return self.rebuilder.get().as_strided(self.shape, self.strides, self.offset)


class _Scope:
    def __init__(self) -> None:
        self.outputs: dict[StorageWeakRef, _Rebuilder] = {}
        self.packed = 0

    def add(self, y: Tensor, rebuilder: _Rebuilder) -> None:
        self.outputs = {storage: known for storage, known in self.outputs.items() if not storage.expired()}
        self.outputs[StorageWeakRef(y.untyped_storage())] = rebuilder

    def pack(self, tensor: Tensor) -> _Kept | _View:
        self.packed += 1
        if type(tensor) not in (Tensor, FakeTensor) or tensor.layout != torch.strided or tensor.is_nested:
            return _keep(tensor)
        rebuilder = (
            self.outputs.get(StorageWeakRef(tensor.untyped_storage())) if has_storage(tensor) else None
        )
        if rebuilder is None or tensor.dtype != rebuilder.spec.out_dtype or tensor.is_neg():
            return _keep(tensor)
        if version_of(tensor) != rebuilder.version:
            step_aside("to an output that is changed in place")
            return _keep(tensor)
        rebuilder.consumers += 1
        return _View(rebuilder, tensor.shape, tensor.stride(), tensor.storage_offset())


@eager_unless_inlined
def _unpack(packed: Any) -> Tensor:
    return packed.get()


def _hooks_are_set() -> bool:
    # torch 2.7 cannot be asked, but it refuses to disable hooks that are in use.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True
