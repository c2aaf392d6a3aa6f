"""Watching torch's operators: the memory that they leave alive, and the work that they launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import TorchDispatchMode

Result = TypeVar("Result")
# Of an allocation, a number that names it and its bytes. The same number with no bytes frees it.
Event = tuple[int, int]


def live_bytes(forward: Callable[[], Result]) -> tuple[Result, int]:
    """Return the result of `forward`, and the bytes of storage that it allocated and that anything still holds.

    It counts this machine's operators. `normsurgery.estimate` counts those of a GPU.
    """
    with Allocations() as allocations:
        result = forward()
    return result, allocations.alive()


class Allocations(TorchDispatchMode):
    """Follows the storage that operators allocate inside it. `peak` is the most that was alive at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._alive = 0
        self.events: list[Event] = []
        # Not Python's weak references, which on torch 2.7 neither die with a storage nor last as long.
        self.sizes: dict[StorageWeakRef, int] = {}

    def alive(self) -> int:
        for freed in list(filter(StorageWeakRef.expired, self.sizes)):
            self._alive -= self.sizes.pop(freed)
            self.events.append((freed.cdata, 0))
        return self._alive

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = operator(*args, **(kwargs or {}))
        given = {tensor.untyped_storage() for tensor in dense_tensors((args, kwargs))}
        for storage in (tensor.untyped_storage() for tensor in dense_tensors(result)):
            if (
                storage not in given
                and storage.nbytes()
                and (reference := StorageWeakRef(storage)) not in self.sizes
            ):
                self._alive = self.alive() + storage.nbytes()
                self.sizes[reference], self.peak = storage.nbytes(), max(self.peak, self._alive)
                self.events.append((reference.cdata, storage.nbytes()))
        return result


def dense_tensors(values: object) -> list[torch.Tensor]:
    """Return the dense tensors among an operator's arguments or results.

    torch's `tree_leaves` takes several times as long.
    """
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


def launches_work(operator: Any) -> bool:
    """Return False only for allocations, views and questions about a tensor."""
    name = operator.__name__
    is_view = operator.is_view or name.startswith(("_unsafe_view", "unsafe_split"))
    is_question = operator.namespace == "prim" or name.startswith("promote_types")
    return not (is_view or is_question or "empty" in name)


class TorchLaunches(TorchDispatchMode):
    """Notes the torch operators that would launch work."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if launches_work(operator):
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))
