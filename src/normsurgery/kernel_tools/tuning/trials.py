"""Checking and timing candidates in a second process, since a faulty kernel takes its CUDA context with it."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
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

PATIENCE_SECONDS = 180
ROUNDS = 25


class Worker:
    """Calls functions in a process that is replaced after any failure."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._running = context.Process(target=_serve, args=(theirs,), daemon=True), ours
            self._running[0].start()
            theirs.close()
        connection = self._running[1]
        try:
            connection.send((function, arguments))
            hung = f"it took over {PATIENCE_SECONDS} s", None
            failure, result = connection.recv() if connection.poll(PATIENCE_SECONDS) else hung
        except (EOFError, ConnectionError):
            failure = "it crashed the process"
        if failure:
            self.close()
            raise Rejected(failure)
        return result

    def close(self) -> None:
        if self._running is not None:
            process, connection = self._running
            self._running = None
            process.kill()
            process.join()
            connection.close()


class DeviceTrials:
    """An implementation of `search.Trials`."""

    def __init__(self, worker: Worker, workload: Workload, device: str) -> None:
        self.verify = functools.partial(worker.call, _verify, workload, device)
        self.time = functools.partial(worker.call, _time, workload, device)


def _serve(connection: Connection) -> None:
    while True:
        function, arguments = connection.recv()
        try:
            connection.send(("", function(*arguments)))
        except Exception as error:
            connection.send((cause(error), None))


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
