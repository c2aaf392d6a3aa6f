"""The package's warning category, and warnings that are given only once."""

from __future__ import annotations

import warnings

from normsurgery._compat import constant_while_compiling

_given: set[str] = set()


class NormSurgeryWarning(UserWarning):
    """The result is right, but something that was asked for did not happen."""


@constant_while_compiling
def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warnings.warn(message, NormSurgeryWarning, stacklevel=2)
