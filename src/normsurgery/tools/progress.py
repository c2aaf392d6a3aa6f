"""A progress bar on standard error, whose steps have labels."""

from __future__ import annotations

import sys
import time

from tqdm import tqdm

SECONDS_BETWEEN_LOGS = 30


class _Bar(tqdm):
    monitor_interval = 0  # or tqdm would leave a thread behind


class Progress:
    def __init__(self, total: int | None = None, enabled: bool = True) -> None:
        self.done, self.started = 0, time.monotonic()
        interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else SECONDS_BETWEEN_LOGS
        self._bar = _Bar(total=total, disable=not enabled, mininterval=interval, miniters=0, unit="step")

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def step(self, label: object) -> None:
        """Begin the next step."""
        self.done += 1
        self.show(label)

    def show(self, label: object) -> None:
        """Say what the present step is doing."""
        self._bar.set_description_str(str(label), refresh=False)
        self._bar.update(max(self.done - 1, 0) - self._bar.n)

    def close(self) -> None:
        self._bar.update(self.done - self._bar.n)
        self._bar.close()
