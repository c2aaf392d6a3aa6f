"""Compiling the kernels of a whole step beforehand, on all cores. Triton's cache on disk then has them.

It takes processes, because much of a compilation is Python.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from normsurgery.backends.contract import KernelError
from normsurgery.backends.on_triton import building, group_kernels, merge_kernels, row_kernels, split_kernels
from normsurgery.backends.on_triton.constants import Fields, constants
from normsurgery.backends.on_triton.launch import Launch, Launcher, recording
from normsurgery.backends.plans import Tile
from normsurgery.backends.settings import override
from normsurgery.tools.inspection.driver import compile_only

MOST_PROCESSES = 16  # each takes about half a GiB of the GPU for its context
_KERNELS = vars(group_kernels) | vars(merge_kernels) | vars(row_kernels) | vars(split_kernels)


class _Order(NamedTuple):
    """One variant of a kernel, in a form that another process can be sent."""

    name: str
    tile: Tile
    fields: Fields
    dtypes: tuple[tuple[str, torch.dtype], ...]  # of the pointers that are given


class _Orders(list):
    """It stands in for the list of a recording, which would keep every tensor of the step alive."""

    def __init__(self) -> None:
        self.scalars: dict[_Order, dict[str, Any]] = {}

    def append(self, launch: Launch) -> None:
        dtypes = tuple((name, tensor.dtype) for name, tensor in launch.operands.items())
        self.scalars[_Order(launch.name, launch.constants.tile, launch.constants.fields, dtypes)] = (
            launch.scalars
        )


def compile_ahead(work: Callable[[], object], target: str | None = None) -> None:
    """Compile for this GPU, or for `target`. `work` runs once without our kernels, so their outputs are unset."""
    orders = _Orders()
    with override(builds=False, compiles_only=True), recording(orders):
        work()
    processes = min(os.cpu_count() or 1, MOST_PROCESSES)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, orders.scalars, orders.scalars.values(), [target] * len(orders.scalars)))


def _compile(order: _Order, scalars: dict[str, Any], target: str | None) -> None:
    device = torch.device("cpu" if target else "cuda:0")
    given = {name: torch.empty(16, dtype=dtype, device=device) for name, dtype in order.dtypes}
    # The step itself reports a kernel that cannot be built.
    with compile_only(target) if target else contextlib.nullcontext(), contextlib.suppress(KernelError):
        fixed = constants(order.tile, **order.fields._asdict())
        launcher = Launcher(_KERNELS[order.name], device, 1, fixed, **scalars)
        building.build(launcher.kernel, (*map(given.get, launcher.names), *launcher.trailing), order.tile)
