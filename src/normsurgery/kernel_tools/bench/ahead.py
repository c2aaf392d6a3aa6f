"""Compiling the kernels of a whole step beforehand, on all cores."""

from __future__ import annotations

from collections.abc import Callable

import torch

from normsurgery.backends.on_triton import building, group_kernels, merge_kernels, row_kernels, split_kernels
from normsurgery.backends.on_triton.launch import Launch, Launcher, recording
from normsurgery.backends.settings import override

_KERNELS = vars(group_kernels) | vars(merge_kernels) | vars(row_kernels) | vars(split_kernels)


class _Orders(list):
    """It stands in for the list of a recording, which would keep every tensor of the step alive."""

    def __init__(self) -> None:
        self.by_variant: dict[tuple, building.Order] = {}

    def append(self, launch: Launch) -> None:
        dtypes = {name: tensor.dtype for name, tensor in launch.operands.items()}
        launcher = Launcher(
            _KERNELS[launch.name], torch.device("meta"), 1, launch.constants, **launch.scalars
        )
        blanks = {name: torch.empty(16, dtype=dtype, device="meta") for name, dtype in dtypes.items()}
        self.by_variant[(launch.name, launch.constants, *dtypes.items())] = launcher.order({**blanks})


def compile_ahead(work: Callable[[], object]) -> None:
    """`work` runs once without our kernels, so their outputs are unset."""
    orders = _Orders()
    with override(builds=False, compiles_only=True), recording(orders):
        work()
    building.compile_together([*orders.by_variant.values()], None)
