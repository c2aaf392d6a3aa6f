"""Which kind of layer keeps each tensor that is alive after forward: the last whose backward reads it."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery import _compat

NORMS, CHECKPOINTS, LOSS, UNREAD = "norms", "checkpoints", "the loss", "not read by backward"


class Keepers:
    """It reads the call stack, because a hook on a module would turn fusion off."""

    def __init__(self) -> None:
        self.norms: set[nn.Module] = set()
        self._kinds: dict[int, str] = {}  # by the number of the autograd node
        self._sizes: dict[StorageWeakRef, int] = {}
        self._keepers: dict[StorageWeakRef, str] = {}

    def on_forward_operator(self) -> None:
        if (node := _compat.number_of_newest_node()) not in self._kinds:
            module = _compat.innermost_module()
            self._kinds[node] = (
                LOSS if module is None else NORMS if module in self.norms else type(module).__name__
            )

    def end_forward(self, sizes: dict[StorageWeakRef, int]) -> None:
        self._sizes = dict(sizes)

    def on_backward_reads(self, tensors: Iterable[Tensor], by_norm: bool) -> None:
        for tensor in tensors:
            storage = StorageWeakRef(tensor.untyped_storage())
            if storage not in self._sizes or self._keepers.get(storage) == CHECKPOINTS:
                continue
            if torch.is_grad_enabled():  # so forward is running again
                self._keepers[storage] = CHECKPOINTS
            else:
                self._keepers[storage] = NORMS if by_norm else self._kind_of_running_node()

    def _kind_of_running_node(self) -> str:
        """An operator that changes a view in place gets its node after it has run, so no operator saw that one."""
        node = _compat.number_of_running_node()
        if node not in self._kinds:
            node = max((earlier for earlier in self._kinds if earlier < node), default=node)
        return self._kinds.get(node, LOSS)

    def bytes_by_kind(self) -> dict[str, int]:
        totals: collections.Counter[str] = collections.Counter()
        for storage, size in self._sizes.items():
            totals[self._keepers.get(storage, UNREAD)] += size
        return {kind: size for kind, size in totals.most_common() if size}
