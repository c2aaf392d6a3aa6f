"""What this process knows about each compiled kernel: whether it could be built, and whether it has proved itself."""

from __future__ import annotations

import threading
from collections.abc import Callable

from normsurgery.backends.contract import KernelError


class Variant:
    """One kernel, compiled for one device, one set of constants and one dtype of each operand."""

    is_proven = False

    def __init__(self, description: str, error: KernelError | None = None) -> None:
        self.description = description
        self.compiled: object = None
        self.error = error  # why it cannot be used
        self._builds, self._checks = _Attempts(), _Attempts()

    def require(self, build: Callable[[], object]) -> None:
        """Build the kernel if there is none yet, or raise the reason why it cannot be used."""
        may_build = self.error is None or not self.error.is_final
        if self.compiled is None and may_build and self._builds.is_due():
            try:
                self.compiled, self.error = build(), None
            except KernelError as error:
                self.error = error.without_traceback()
                raise
        if self.error is not None:
            raise self.error.without_traceback()

    def hasten(self) -> None:
        """Let the next call try to build it again, however often that has failed."""
        self._builds = _Attempts()

    def is_due_for_check(self) -> bool:
        return self._checks.is_due()


class _Attempts:
    """Spaces out the attempts at something costly that may never succeed: on calls 1, 2, 4, 8 and so on."""

    calls = 0

    def is_due(self) -> bool:
        self.calls += 1
        return self.calls.bit_count() == 1


class _Launched(threading.local):
    def __init__(self) -> None:
        self.unproven: list[Variant] = []


# A launcher notes here each variant that has yet to prove itself. The guard around the stage takes them out.
launched = _Launched()
