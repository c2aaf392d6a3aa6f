"""Timing several callables against each other, each from a cold cache."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

FLUSH_BYTES = {"cuda": 256 << 20, "cpu": 64 << 20}  # more than the last cache of any of them


class Clock:
    def __init__(self, device: str, seconds: float) -> None:
        """`seconds` is roughly the time to spend on each callable."""
        self.device, self.seconds = device, seconds
        self.flush = torch.empty(FLUSH_BYTES[device], dtype=torch.uint8, device=device)

    def compare(self, runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """Median milliseconds. The runs take turns, so that drift in clocks and heat falls on all alike."""
        for run in runs.values():
            run()
        typical = statistics.mean(self._rounds(list(runs.values()), 1)[0])
        rounds = self._rounds(list(runs.values()), max(5, min(100, int(1000 * self.seconds / typical))))
        return {name: statistics.median(times) for name, times in zip(runs, zip(*rounds))}

    def _rounds(self, runs: list[Callable[[], object]], count: int) -> list[list[float]]:
        timer = self._on_gpu if self.device == "cuda" else self._on_cpu
        return [[timer(run) for run in runs] for _ in range(count)]

    def _on_gpu(self, run: Callable[[], object]) -> float:
        """Includes any wait for the host beyond the flush, as an eager training loop would have it."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.flush.zero_()
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    def _on_cpu(self, run: Callable[[], object]) -> float:
        self.flush.add_(1)  # a plain fill may bypass the cache
        start = time.perf_counter()
        run()
        return 1000 * (time.perf_counter() - start)
