"""What this process knows about each compiled kernel: whether it could be built, and whether it has proved itself."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

from normsurgery.backends.contract import KernelError


class Variant:
    """One kernel, compiled for one device, one set of constants and one dtype of each operand."""

    is_proven = False
    compiling: Future | None = None  # in the background

    def __init__(self, description: str, error: KernelError | None = None) -> None:
        self.description = description
        self.compiled: object = None
        self.error = error  # why it cannot be used
        self._requests, self._lock = 0, threading.Lock()

    def require(self, build: Callable[[], object]) -> None:
        """Build the kernel if there is none yet, or raise the reason why it cannot be used. Other threads wait."""
        with self._lock:
            self._requests += 1
            # A build is costly and may never succeed, so it is tried on requests 1, 2, 4, 8 and so on.
            may_build = self._requests.bit_count() == 1 and not (self.error and self.error.is_final)
            if self.compiled is None and may_build:
                try:
                    self.compiled, self.error = build(), None
                except KernelError as error:
                    self.error = error.without_traceback()
                    raise
                except BaseException:
                    self.hasten()
                    raise
            if self.error is not None:
                raise self.error.without_traceback()

    def hasten(self) -> None:
        """Let the next call try to build it again, however often that has failed."""
        self._requests = 0
