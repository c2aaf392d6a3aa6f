"""Checking and timing candidates in a second process, since a faulty kernel takes its CUDA context with it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.plans import Tuning
from normsurgery.backends.settings import override
from normsurgery.kernel_tools.bench.clock import Clock
from normsurgery.kernel_tools.bench.norms import cause
from normsurgery.kernel_tools.check import Case, check_case
from normsurgery.kernel_tools.tuning.search import Rejected
from normsurgery.kernel_tools.workloads import Workload, with_gradients
from normsurgery.tools.process import in_another_process

PATIENCE_SECONDS = 180
ROUNDS = 25


class Worker(contextlib.ExitStack):
    """Calls functions in a process that is replaced after any failure."""

    _remote: Any = None

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        try:
            if self._remote is None:
                self._remote = self.enter_context(in_another_process(_Caller, patience=PATIENCE_SECONDS))
            return self._remote.call(function, arguments)
        except Exception as error:
            self._remote = None
            self.close()
            raise Rejected(cause(error)) from None


class _Caller:
    def call(self, function: Callable[..., object], arguments: tuple) -> object:
        return function(*arguments)


class DeviceTrials:
    """An implementation of `search.Trials`."""

    def __init__(self, worker: Worker, workload: Workload, device: str) -> None:
        self.verify = functools.partial(worker.call, _verify, workload, device)
        self.time = functools.partial(worker.call, _time, workload, device)


def _verify(workload: Workload, device: str, tuning: Tuning) -> str:
    with recording() as launches:
        outcome = check_case(Case(workload, {"recompute_output": True}, {"tuning": tuning}), device)
    if outcome.problems:
        raise ValueError("; ".join(outcome.problems))
    # Each launch counts once, because the first step with `recompute_output` repeats some to check them.
    return "\n".join(sorted({repr((n.name, n.programs, n.scalars, n.constants)) for n in launches}))


def _time(workload: Workload, device: str, *tunings: Tuning) -> tuple[list[float], ...]:
    tensors = workload.random_tensors(device)

    def step(tuning: Tuning) -> list[torch.Tensor]:
        with override(tuning=tuning):
            return with_gradients(workload.ours(tensors, backend="triton"), tensors)

    runs = {str(index): functools.partial(step, tuning) for index, tuning in enumerate(tunings)}
    return tuple(Clock(device, 0).samples(runs, ROUNDS).values())
