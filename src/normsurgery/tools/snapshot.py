"""Putting a model back as it was, after a tool has changed it and run it."""

from __future__ import annotations

import collections
import random
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery.surgery.swap import skip_reasons

# From a module's attributes: far enough for a cache that is an object with a list of lists.
_DEPTH = 4
_NOT_STATE = (nn.Module, Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)


class RandomState:
    """Of torch, Python and NumPy."""

    def __init__(self) -> None:
        self.numpy: Any = sys.modules.get("numpy")
        self.states = torch.get_rng_state(), random.getstate(), self.numpy and self.numpy.random.get_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        random.setstate(self.states[1])
        if self.numpy:
            self.numpy.random.set_state(self.states[2])
        for device, state in enumerate(self.cuda):
            torch.cuda.set_rng_state(state, device)


class Snapshot:
    """Of the random state, and each module's class, attributes and caches. Not of the values in tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.random = RandomState()
        self.modules = [(m, type(m), vars(m), skip_reasons.get(m)) for m in model.modules()]
        self.contents: dict[int, tuple[Any, list]] = {}
        level: list[Any] = [vars(module) for module in model.modules()]
        for _ in range(_DEPTH):
            level = [inner for value in level for inner in self._note(value)]

    def _note(self, value: Any) -> list:
        """Returns what it holds."""
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, _NOT_STATE):
            return []
        if type(value) not in (list, set, collections.deque) and not isinstance(value, dict):
            value = getattr(value, "__dict__", None)
            if type(value) is not dict:
                return []
        if id(value) in self.contents:
            return []
        self.contents[id(value)] = value, _items(value)
        return self.contents[id(value)][1]

    def restore(self) -> None:
        for module, cls, attributes, reason in self.modules:
            object.__setattr__(module, "__class__", cls)
            object.__setattr__(module, "__dict__", attributes)
            skip_reasons.pop(module, None)
            if reason is not None:
                skip_reasons[module] = reason
        for container, items in self.contents.values():
            if list(map(id, _items(container))) == list(map(id, items)):
                continue
            container.clear()
            if isinstance(container, dict):
                container.update(zip(items[::2], items[1::2]))
            else:
                (container.update if isinstance(container, set) else container.extend)(items)
        self.random.restore()


def _items(container: Any) -> list:
    """Those of a dict alternate between key and value."""
    return (
        [part for pair in container.items() for part in pair]
        if isinstance(container, dict)
        else list(container)
    )
