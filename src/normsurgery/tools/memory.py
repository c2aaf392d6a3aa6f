"""Watching torch's operators: the memory that they leave alive, and the work that they launch."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import TorchDispatchMode, tree_leaves

Result = TypeVar("Result")


def live_bytes(forward: Callable[[], Result]) -> tuple[Result, int]:
    """The result of `forward`, and the bytes of storage that it allocated and that anything still holds.

    It counts this machine's operators. `normsurgery.estimate` counts those of a GPU.
    """
    with Allocations() as allocations:
        result = forward()
    return result, allocations.alive()


class Allocations(TorchDispatchMode):
    """Follows the storage that operators allocate inside it. `peak` is the most that was alive at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._bytes = 0
        # Python's reference to a storage can be cleared while the storage is alive, so it only says when to look.
        self._storages: dict[weakref.ref, tuple[StorageWeakRef, int]] = {}
        self._maybe_freed: collections.deque[weakref.ref] = collections.deque()

    def alive(self) -> int:
        for _ in range(len(self._maybe_freed)):
            reference = self._maybe_freed.popleft()
            if self._storages[reference][0].expired():
                self._bytes -= self._storages.pop(reference)[1]
            else:
                self._maybe_freed.append(reference)
        return self._bytes

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            reference = weakref.ref(storage, self._maybe_freed.append)
            if reference not in self._storages:
                self._storages[reference] = StorageWeakRef(storage), storage.nbytes()
                self._bytes += storage.nbytes()
                self.peak = max(self.peak, self.alive())
        return result


def dense_tensors(values: Any) -> list[torch.Tensor]:
    return [t for t in tree_leaves(values) if isinstance(t, torch.Tensor) and t.layout == torch.strided]


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in dense_tensors(values)}


def launches_work(operator: Any) -> bool:
    """All do but allocations, views and questions about a tensor."""
    name = operator.__name__
    return not (operator.is_view or operator.namespace == "prim" or "empty" in name or "_unsafe_view" in name)


class TorchLaunches(TorchDispatchMode):
    """Notes the torch operators that would launch work."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if launches_work(operator):
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))
