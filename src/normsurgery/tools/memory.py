"""Watching torch's operators: the memory that they leave alive, and the work that they launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import TorchDispatchMode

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
        self.peak = self._at_most = 0
        # Not Python's weak references, which on torch 2.7 neither die with a storage nor last as long.
        self._sizes: dict[StorageWeakRef, int] = {}

    def alive(self) -> int:
        for freed in list(filter(StorageWeakRef.expired, self._sizes)):
            self._at_most -= self._sizes.pop(freed)
        return self._at_most

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            if (reference := StorageWeakRef(storage)) not in self._sizes:
                self._sizes[reference] = storage.nbytes()
                self._at_most += storage.nbytes()
        if self._at_most > self.peak:
            self.peak = max(self.peak, self.alive())
        return result


def dense_tensors(values: Any) -> list[torch.Tensor]:
    """Those among an operator's arguments or results. torch's own `tree_leaves` takes several times as long."""
    tensors = []
    for value in values if isinstance(values, (tuple, list)) else [values]:
        if type(value) is int:  # Most are, and `isinstance` is slow to say that one is no tensor.
            continue
        if isinstance(value, (tuple, list)):
            tensors += dense_tensors(value)
        elif isinstance(value, dict):
            tensors += dense_tensors(list(value.values()))
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            tensors.append(value)
    return tensors


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in dense_tensors(values)}


def launches_work(operator: Any) -> bool:
    """All do but allocations, views and questions about a tensor."""
    name = operator.__name__
    is_view = operator.is_view or name.startswith(("_unsafe_view", "unsafe_split"))
    return not (is_view or operator.namespace == "prim" or "empty" in name)


class TorchLaunches(TorchDispatchMode):
    """Notes the torch operators that would launch work."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if launches_work(operator):
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))
