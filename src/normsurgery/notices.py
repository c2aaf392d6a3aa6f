"""The package's warning category, and warnings that are given only once."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

from normsurgery._compat import constant_while_compiling

_given: set[str] = set()
_filters_lock = threading.RLock()


class NormSurgeryWarning(UserWarning):
    """The result is right, but something that was asked for did not happen."""


@constant_while_compiling
def warn_once(message: str, cause: str = "") -> None:
    """Of messages that have the same `cause`, only the first is given."""
    if (cause or message) not in _given:
        _given.add(cause or message)
        warnings.warn(message, NormSurgeryWarning, stacklevel=2)


def warn_of_a_costly_hook() -> None:
    warn_once(
        "A hook on a norm, or on a module after one, or a wrapper around its forward, keeps that norm from being "
        "fused or its output from being recomputed. Results are unaffected, but it costs time and memory."
    )


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """The filters belong to the process, so two threads that took turns at restoring them would leave this one on."""
    with _filters_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Our warnings go into the list when the block ends. Those that are given once are not used up."""
    messages: list[str] = []
    before = set(_given)
    _given.clear()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", NormSurgeryWarning)
            yield messages
    finally:
        _given.clear()
        _given.update(before)
    messages += dict.fromkeys(str(w.message) for w in caught if w.category is NormSurgeryWarning)
