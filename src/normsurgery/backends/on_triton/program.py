"""What a stage of a call does every time: a list of allocations, and a list of launches."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from normsurgery._compat import QUICK_ALLOCATORS, count_dispatch_modes, current_gpu
from normsurgery.backends.on_triton import building
from normsurgery.backends.on_triton.launch import Blank, Launcher


class Program:
    """It is planned with a `Blank` for each tensor. `run` takes the tensors themselves, in records of the same form."""

    def __init__(
        self, given: Sequence[Any], made: dict[Blank, tuple], steps: list[tuple], device: torch.device
    ) -> None:
        """`made` has the shape, the strides and the dtype of each new tensor.

        Each step is a function, the tuple of values that it takes, and a name for what it returns.
        """
        values = [
            None,
            *(each for record in given for each in (record if isinstance(record, tuple) else [record])),
        ]
        values += [*made, *(result for *_, result in steps)]
        self._made, self._device = list(made.values()), device
        self._gpu = device.index if device.type == "cuda" else None
        self._allocate_quickly = QUICK_ALLOCATORS.get(device.type, self._allocate)
        self._steps = [(_runner(step), _picker(taken, values)) for step, taken, _ in steps]
        self._launchers = [step for step, *_ in steps if isinstance(step, Launcher)]
        self.variants = [launcher.variant for launcher in self._launchers]

    def run(self, *given: Any) -> Any:
        if self._gpu is not None and self._gpu != current_gpu():
            with torch.cuda.device(self._gpu):
                return self.run(*given)
        values: list[Any] = [None]
        for record in given:
            values += record if isinstance(record, tuple) else (record,)
        allocate = self._allocate if count_dispatch_modes() else self._allocate_quickly
        for shape, strides, dtype in self._made:
            values.append(allocate(shape, strides, dtype))
        for step, pick in self._steps:
            values.append(step(pick(values)))
        return values[-1]

    def _allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A mode that counts memory sees only this way."""
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def compile_in_background(self) -> None:
        for launcher in self._launchers:
            launcher.compile_in_background()

    def build(self) -> None:
        """Make every kernel ready to start, or raise a `KernelError`."""
        building.wait_unless_threads_are_safe()
        for launcher in self._launchers:
            launcher.build()


def returning(result: Any, steps: list[tuple]) -> Any:
    """Add the steps that put a stage's result together, and return the name of the last one's value."""
    if isinstance(result, tuple):
        parts = tuple(returning(part, steps) if isinstance(part, tuple) else part for part in result)
        steps.append((functools.partial(tuple.__new__, type(result)), parts, object()))
    else:
        steps.append((operator.itemgetter(0), (result,), object()))
    return steps[-1][-1]


def _runner(step: Callable | Launcher) -> Callable:
    return step.start if isinstance(step, Launcher) else step


def _picker(taken: Sequence[Any], values: list[Any]) -> Callable:
    first, *others = map(values.index, taken)
    return operator.itemgetter(first, *others) if others else operator.itemgetter(slice(first, first + 1))
