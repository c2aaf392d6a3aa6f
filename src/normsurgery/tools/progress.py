"""Progress on standard error: one line in a terminal, and a line per step in a log."""

from __future__ import annotations

import sys
import time


class Progress:
    def __init__(self, total: int | None = None, enabled: bool = True) -> None:
        self.total, self.enabled, self.done, self.started = total, enabled, 0, time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def step(self, label: object) -> None:
        self.done += 1
        if self.enabled:
            line = f"[{self.done}{f'/{self.total}' if self.total else ''}, {self.seconds:.0f} s] {label}"
            # In a terminal, the cursor returns to the start, so that whatever is printed next replaces it.
            print(
                *(("\x1b[K", line[:78], "\r") if sys.stderr.isatty() else (line, "\n")),
                sep="",
                end="",
                file=sys.stderr,
                flush=True,
            )

    def close(self) -> None:
        if self.enabled and sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr, flush=True)
