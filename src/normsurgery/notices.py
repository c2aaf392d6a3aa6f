"""The package's warning category, and warnings that are given only once."""

from __future__ import annotations

import warnings

_given: set[str] = set()


class NormSurgeryWarning(UserWarning):
    """The result is right, but something that was asked for did not happen."""


def warn_once(message: str) -> bool:
    if message not in _given:
        _given.add(message)
        warnings.warn(message, NormSurgeryWarning, stacklevel=2)
    return True


# What torch.compiler.assume_constant_result does, without its import of Dynamo: the function runs
# while tracing, so the warning is not a graph break.
warn_once._dynamo_marked_constant = True  # type: ignore[attr-defined]
