"""Putting a model back as it was, after a tool has changed it and run it."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import random
import sys
import types
from collections.abc import Callable
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery.surgery.swap import skip_reasons

# From a module's attributes: far enough for a cache that is an object with a dict of lists of lists.
_DEPTH = 6
_NOT_STATE = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_CONTAINERS = (dict, list, set, collections.deque)
_UNSET = object()


class RandomState:
    """Of torch, Python and NumPy."""

    def __init__(self) -> None:
        self.numpy: ModuleType | None = sys.modules.get("numpy")
        self.of_torch, self.of_python = torch.get_rng_state(), random.getstate()
        self.of_numpy = self.numpy and self.numpy.random.get_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def has_drawn_outside_torch(self) -> bool:
        of_numpy = self.numpy and self.numpy.random.get_state()
        return random.getstate() != self.of_python or pickle.dumps(of_numpy) != pickle.dumps(self.of_numpy)

    def restore(self) -> None:
        torch.set_rng_state(self.of_torch)
        random.setstate(self.of_python)
        if self.numpy:
            self.numpy.random.set_state(self.of_numpy)
        for device, state in enumerate(self.cuda):
            torch.cuda.set_rng_state(state, device)


class Snapshot:
    """Of the random state, and each module's class, attributes and caches. Not of the values in tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.random = RandomState()
        self.modules = [(m, type(m), vars(m), skip_reasons.get(m)) for m in model.modules()]
        self.held_tensors: list[Tensor] = []  # parameters, buffers, and any others among the attributes
        self._undo: list[Callable[[], object]] = []
        seen: dict[int, object] = {}
        level: list[object] = [vars(module) for module in model.modules()]
        for _ in range(_DEPTH):
            new = {id(value): value for value in level if id(value) not in seen}
            seen |= new
            level = [inner for value in new.values() for inner in self._note(value)]

    def _note(self, value: object) -> list:
        """Returns what it holds."""
        if isinstance(value, Tensor):
            self.held_tensors.append(value)
        if isinstance(value, (Tensor, *_NOT_STATE)):
            return []
        if undo := _saved_state(value, self.random.numpy):
            self._undo.append(undo)
            return []
        held = _items(value) if isinstance(value, (tuple, *_CONTAINERS)) else []
        if isinstance(value, _CONTAINERS):
            self._undo.append(functools.partial(_refill, value, held))
        slots = {slot: _read(slot, value) for slot in _slots_of(type(value))}
        if slots:
            self._undo.append(functools.partial(_refill_slots, value, slots))
        attributes = getattr(value, "__dict__", None)
        return [*held, *slots.values(), *([attributes] if type(attributes) is dict else [])]

    def restore(self) -> None:
        for module, cls, attributes, reason in self.modules:
            object.__setattr__(module, "__class__", cls)
            object.__setattr__(module, "__dict__", attributes)
            skip_reasons.pop(module, None)
            if reason is not None:
                skip_reasons[module] = reason
        for undo in self._undo:
            undo()
        self.random.restore()


def _saved_state(value: Any, numpy: ModuleType | None) -> Callable[[], object] | None:
    """Return a function that puts back the state of a generator or an array, which Python cannot see."""
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if numpy and isinstance(value, numpy.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if numpy and isinstance(value, numpy.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if numpy and type(value) is numpy.ndarray and value.flags.writeable:
        return functools.partial(numpy.copyto, value, value.copy())
    return None


def _items(container: Any) -> list:
    """Those of a dict alternate between key and value."""
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _refill(container: Any, items: list) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        # One by one, since a subclass may have its own `update`. That of a Counter counts the pairs.
        for key, value in zip(items[::2], items[1::2]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _slots_of(cls: type) -> list[MemberDescriptorType]:
    owners = [owner for owner in cls.__mro__ if "__slots__" in vars(owner)]
    return [slot for o in owners for slot in vars(o).values() if isinstance(slot, types.MemberDescriptorType)]


def _read(slot: MemberDescriptorType, owner: object) -> object:
    with contextlib.suppress(AttributeError):
        return slot.__get__(owner)
    return _UNSET


def _refill_slots(owner: object, slots: dict[MemberDescriptorType, object]) -> None:
    for slot, value in slots.items():
        if _read(slot, owner) is value:
            continue
        if value is _UNSET:
            slot.__delete__(owner)
        else:
            slot.__set__(owner, value)
