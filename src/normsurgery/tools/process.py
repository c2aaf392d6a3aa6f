"""An object that lives in a process of its own, so that nothing which it does can reach the caller's.

The process is started afresh. A forked one cannot run backward once its parent has trained on a GPU, and one from
`multiprocessing` would run the user's script again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import IO, Any

import cloudpickle

# It reads the caller's `sys.path` first, since this package itself may be found only there.
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as p; p.main()"


class RemoteTraceback(Exception):
    """Its text says where the error was raised in the other process."""


class Remote:
    """Its attributes call the methods of the object in the other process."""

    def __init__(self, requests: IO[bytes], answers: IO[bytes], patience: float | None) -> None:
        self._requests, self._answers, self._patience = requests, answers, patience

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self.ask((method, arguments))

    def ask(self, request: tuple) -> Any:
        try:
            _send(request, self._requests)
            if self._patience is not None and not select.select([self._answers], [], [], self._patience)[0]:
                raise RuntimeError(f"it took over {self._patience} s")
            answer, trace = pickle.load(self._answers)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(
                "the worker process has crashed. What it printed is on standard error."
            ) from None
        if trace:
            raise answer from RemoteTraceback(trace)
        return answer


@contextlib.contextmanager
def in_another_process(cls: type, *arguments: object, patience: float | None = None) -> Iterator[Any]:
    """Yield a stand-in for `cls(*arguments)`. The process ends with the block. `patience` is in seconds, for a call."""
    with started() as (requests, answers):
        remote = Remote(requests, answers, patience)
        remote.ask((cls, arguments))
        yield remote


@contextlib.contextmanager
def started() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    # In a session of its own, so that Ctrl-C reaches only the caller.
    process: Any = subprocess.Popen(
        [sys.executable, "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        _send(sys.path, process.stdin)
        yield process.stdin, process.stdout
    finally:
        process.kill()
        process.communicate()


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that what the model prints does not mix with them
    serve(sys.stdin.buffer, answers)


def serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    """The first request makes the object, and the others call its methods."""
    served = None
    while requests.peek(1):  # type: ignore[attr-defined]
        try:
            target, arguments = pickle.load(requests)
            if served is None:
                served, answer = target(*arguments), None
            else:
                answer = getattr(served, target)(*arguments)
            _send((answer, ""), answers)
        except Exception as error:
            # An exception of the model's own class need not survive pickling.
            is_builtin = type(error).__module__ == "builtins" and all(type(a) is str for a in error.args)
            plain = error if is_builtin else RuntimeError(f"{type(error).__name__}: {error}")
            _send((plain, traceback.format_exc()), answers)


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(cloudpickle.dumps(message))
    pipe.flush()
