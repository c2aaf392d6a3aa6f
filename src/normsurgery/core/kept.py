"""Finding what was worked out for an earlier call that is like this one, in its tensors and in its thread's state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from normsurgery import _compat
from normsurgery.backends import settings
from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.core.arguments import autocast_dtype
from normsurgery.patches import computes_only
from normsurgery.spec.layouts import ALIGNMENT, LARGEST_OFFSET, has_memory

MOST_KEYS, MOST_FOR_ONE_KEY = 256, 32  # so that inputs of ever new shapes do not fill the memory
Keep = Callable[[Any], None]


def find(table: dict, key: tuple, *operands: Any) -> tuple[Any, Keep | None]:
    """Return the value for a call with those settings and operands, or else a function that keeps one.

    There is neither under a tracer, for unusual tensors, or for settings that cannot be a key.
    """
    if _compat.is_tracing():
        if _compat.is_tracing(function_modes_too=False):
            return None, None
        modes = tuple(map(type, _compat.function_modes()))
        if not all(map(computes_only, modes)):
            return None, None
        key = key, modes
    state, tensors = [key, settings.current, torch.is_grad_enabled()], []
    try:
        for operand in operands:
            if operand is None:
                state.append(None)
                continue
            address = operand.data_ptr() if type(operand) in PLAIN_TYPES else 0
            if address <= LARGEST_OFFSET and not (address and has_memory(operand)):
                return None, None
            state.append(address % ALIGNMENT)
            tensors.append(operand)
        key = (tensors[0].numel(), *state)
        for are_alike, device, narrow, value in table.get(key, ()):
            if are_alike(*tensors) and (narrow is None or narrow is torch.get_autocast_dtype(device)):
                return value, None
    except (RuntimeError, TypeError, IndexError):
        # A tensor is sparse, a setting is a list, or the input is None.
        return None, None
    is_usual = _compat.GUARDS_TENSORS and not any(tensor.is_nested for tensor in tensors)
    return None, functools.partial(_keep, table, key, tensors) if is_usual else None


def _keep(table: dict, key: tuple, tensors: list, value: object) -> None:
    if len(table) >= MOST_KEYS:
        table.clear()
    entry = _compat.tensor_guard(tensors), tensors[0].device.type, autocast_dtype(tensors[0]), value
    table[key] = [entry, *table.get(key, ())][:MOST_FOR_ONE_KEY]
