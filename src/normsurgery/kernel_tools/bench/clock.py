"""Timing several callables against each other: on the device alone, or as an eager loop sees them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

FLUSH_BYTES = {"cuda": 256 << 20, "cpu": 64 << 20}  # more than the last cache of any of them
MOST_FLUSHES = 256  # about 20 ms of work on an H100
EAGER_CALLS = 20

Run = Callable[[], object]


class HostNeverAhead(RuntimeError):
    """A run waits for the device, so its device time cannot be told from its host time."""


class Clock:
    """All times are milliseconds. The runs take turns, so that drift in clocks and heat falls on all alike."""

    def __init__(self, device: str, seconds: float) -> None:
        """`seconds` is roughly the time to spend on each callable."""
        self.device, self.seconds = device, seconds
        self.flush = torch.zeros(FLUSH_BYTES[device] // 4, device=device)
        self._flushes: dict[Run, int] = {}

    def samples(self, runs: Mapping[str, Run], fewest: int = 5) -> dict[str, list[float]]:
        """Time each from a cold cache.

        On a GPU this is device time: the whole run is queued before any of it starts.
        """
        try:
            return self._rounds(runs, self._on_gpu if self.device == "cuda" else self._on_cpu, fewest)
        finally:
            self._flushes.clear()  # the runs hold tensors

    def compare(self, runs: Mapping[str, Run]) -> dict[str, float]:
        return _medians(self.samples(runs))

    def compare_eager(self, runs: Mapping[str, Run], calls: int = EAGER_CALLS) -> dict[str, float]:
        """Return the time of each call in a loop, which is that of the host or the device, whichever is slower."""

        def loop(run: Run) -> float:
            self._wait()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            self._wait()
            return 1000 * (time.perf_counter() - start) / calls

        return _medians(self._rounds(runs, loop, 5))

    def waits_for_device(self, run: Run) -> bool:
        try:
            self._on_gpu(run)
        except HostNeverAhead:
            return True
        return False

    def _rounds(
        self, runs: Mapping[str, Run], timer: Callable[[Run], float], fewest: int
    ) -> dict[str, list[float]]:
        for run in runs.values():
            run()
        start = time.perf_counter()
        for run in runs.values():
            timer(run)
        count = max(fewest, min(100, int(self.seconds * len(runs) / (time.perf_counter() - start))))
        rounds = [[timer(run) for run in runs.values()] for _ in range(count)]
        return {name: list(times) for name, times in zip(runs, zip(*rounds))}

    def _wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _on_gpu(self, run: Run) -> float:
        """Flushes keep the device busy while the host queues the run, and double until they last long enough."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        while (flushes := self._flushes.setdefault(run, 2)) <= MOST_FLUSHES:
            for _ in range(flushes):
                self.flush.sum()  # a fill would leave the run to write the cache back
            start.record()
            run()
            end.record()
            host_was_ahead = not start.query()
            end.synchronize()
            if host_was_ahead:
                return start.elapsed_time(end)
            self._flushes[run] *= 2
        raise HostNeverAhead("the host never got ahead of the GPU, so kernels cannot be timed alone.")

    def _on_cpu(self, run: Run) -> float:
        self.flush.add_(1)  # a plain fill may bypass the cache
        start = time.perf_counter()
        run()
        return 1000 * (time.perf_counter() - start)


def _medians(samples: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in samples.items()}
