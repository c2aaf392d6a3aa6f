"""What benchmarks, `inspect` and tests put in place of the real device and its tuning, for a while."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from normsurgery.backends.plans import Chip, Tuning


class Settings(NamedTuple):
    """Plans and compiled kernels depend on these, so whatever keeps a plan has them in its key."""

    tuning: Tuning | None = None  # in place of the tuning file's, or the default
    chip: Chip | None = None  # in place of the device's own
    driver: str | None = None  # names a Triton driver that stands in for a GPU
    on_amd: bool = torch.version.hip is not None
    compiles_only: bool = False  # that driver runs nothing, so tensors need no memory
    builds: bool = True  # otherwise launches are only planned and recorded


current = Settings()


def checks_results() -> bool:
    """Return whether a result is compared with another the first time that it is made."""
    return not current.compiles_only and os.environ.get("NORMSURGERY_SELF_CHECK") != "0"


def is_capturing(device: torch.device) -> bool:
    """Return whether a CUDA graph is being captured, which reading a result would end."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def override(**values: Any) -> Iterator[None]:
    global current
    before, current = current, current._replace(**values)
    try:
        yield
    finally:
        current = before
