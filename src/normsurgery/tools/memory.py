"""Watching torch's operators: the memory that they leave alive, and the work that they launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import TorchDispatchMode, tree_leaves

Result = TypeVar("Result")


def live_bytes(forward: Callable[[], Result]) -> tuple[Result, int]:
    """The result of `forward`, and the bytes of storage that it allocated and that anything still holds.

    It works on fake tensors too, which makes full-size models cheap to count.
    """
    with _Allocations() as allocations:
        result = forward()
    return result, sum(size for storage, size in allocations.sizes.items() if not storage.expired())


def peak_bytes(step: Callable[[], object]) -> int:
    """The most that the storage which `step` allocates takes at once."""
    with _Allocations(tracks_peak=True) as allocations:
        step()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    def __init__(self, tracks_peak: bool = False) -> None:
        super().__init__()
        self.tracks_peak, self.peak = tracks_peak, 0
        # Python's own weak references to a storage can be cleared while it is still alive.
        self.sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self.sizes[StorageWeakRef(storage)] = storage.nbytes()
            if self.tracks_peak:
                self.sizes = {known: size for known, size in self.sizes.items() if not known.expired()}
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}


class TorchLaunches(TorchDispatchMode):
    """Notes the torch operators that would launch work: all but allocations and views."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not (operator.is_view or "empty" in operator.__name__):
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))
