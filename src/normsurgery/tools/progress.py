"""Progress on standard error: one line in a terminal, and a line per step in a log."""

from __future__ import annotations

import sys
import time

_BAR_WIDTH = 12


class Progress:
    def __init__(self, total: int | None = None, enabled: bool = True) -> None:
        self.total, self.enabled, self.done, self.started = total, enabled, 0, time.monotonic()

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
        if not self.enabled:
            return
        line = f"[{self.done}{f'/{self.total}' if self.total else ''}, {self.seconds:.0f} s] {label}"
        if self.total:
            line = ("#" * (_BAR_WIDTH * (self.done - 1) // self.total)).ljust(_BAR_WIDTH, ".") + " " + line
        # In a terminal, the cursor returns to the start, so that whatever is printed next replaces it.
        text = f"\x1b[K{line[:78]}\r" if sys.stderr.isatty() else f"{line}\n"
        print(text, end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self.enabled and sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr, flush=True)
