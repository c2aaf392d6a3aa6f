"""Choosing a `Tuning` for one workload, given a way to check and time candidates."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import NamedTuple, Protocol

from normsurgery.backends.plans import ALTERNATIVES, Tuning

SMALLEST_GAIN = 0.02


class Rejected(RuntimeError):
    """A candidate gave a wrong result, raised, hung or crashed."""


class Trials(Protocol):
    """Each method may raise `Rejected`."""

    def verify(self, tuning: Tuning) -> str:
        """Check the results. Returns a description of the launches, equal for tunings that plan alike."""

    def time(self, first: Tuning, second: Tuning) -> tuple[list[float], list[float]]:
        """Time the two in turns, round after round."""


class Choice(NamedTuple):
    tuning: Tuning
    speed_up: float  # over the default
    rejected: dict[str, str]  # the reason for each change
    complete: bool


def choose(trials: Trials, has_time: Callable[[], bool] = lambda: True) -> Choice:
    """Change one field at a time, and keep each change that wins. Raises if the default is rejected."""
    best, rejected, complete = Tuning(), {}, True
    tried = {trials.verify(best)}
    for name, value in ((name, value) for name, values in ALTERNATIVES.items() for value in values):
        if not (complete := has_time()):
            break
        candidate = best._replace(**{name: value})
        try:
            launches = trials.verify(candidate)
            if launches not in tried and _speed_up(*trials.time(best, candidate)) > 1:
                best = candidate
            tried.add(launches)
        except Rejected as error:
            rejected[f"{name}={value}"] = str(error)
    # Among many candidates one can win by luck, so the winner has to win again.
    speed_up = 1.0 if best == Tuning() else _speed_up(*trials.time(Tuning(), best))
    return Choice(best if speed_up > 1 else Tuning(), speed_up, rejected, complete)


def _speed_up(before: list[float], after: list[float]) -> float:
    """Return the median over rounds, or 1 unless it exceeds both the spread of the rounds and `SMALLEST_GAIN`."""
    low, median, high = statistics.quantiles([b / a for b, a in zip(before, after)], n=4)
    return median if median - 1 > max(high - low, SMALLEST_GAIN) else 1.0
