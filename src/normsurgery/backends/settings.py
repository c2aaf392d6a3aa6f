"""What benchmarks, `inspect` and tests put in place of the real device and its tuning, for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from normsurgery.backends.plans import Chip, Tuning


class Settings(NamedTuple):
    """Plans and compiled kernels depend on these, so whatever keeps a plan has them in its key."""

    tuning: Tuning | None = None  # in place of the tuning file's, or the default
    chip: Chip | None = None  # in place of the device's own
    driver: Any = None  # names a Triton driver that stands in for a GPU
    on_amd: bool = torch.version.hip is not None
    compiles_only: bool = False  # that driver runs nothing, so tensors need no memory


current = Settings()


@contextlib.contextmanager
def override(**values: Any) -> Iterator[None]:
    global current
    before, current = current, current._replace(**values)
    try:
        yield
    finally:
        current = before
