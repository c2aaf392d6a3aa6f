"""What the backends are asked for, and the tensors that they return."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from normsurgery.spec import Operands, Saved, Spec
from normsurgery.spec.formats import FORMATS, scale_block

PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # any other subclass has to see each operator


class KernelBuildError(RuntimeError):
    """A kernel could not be built or loaded."""


class Backend(Protocol):
    """Activations are not empty and have the spec's layout. All other tensors are contiguous."""

    def supports(self, spec: Spec) -> bool: ...

    def forward(self, spec: Spec, operands: Operands) -> tuple[Tensor, Saved]: ...

    def backward(
        self, spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands
    ) -> Operands: ...

    def rebuild(self, spec: Spec, operands: Operands, saved: Saved) -> Tensor:
        """The output of `forward` again: bit for bit when `saved` is raw."""


class RowSums(Backend, Protocol):
    """The norm of a sum, for Triton's rows and for what they fall back on. `backward` also takes `onto`."""

    def forward_of_sum(
        self, spec: Spec, operands: Operands, residual: Tensor
    ) -> tuple[Tensor, Tensor, Saved]:
        """The output, and the sum. That has the dtype of `operands.x`, and is rounded before it is normalised."""


class GroupStages(Backend, Protocol):
    """GroupNorm in stages, so that a caller can merge across devices in between."""

    def moments(self, spec: Spec, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's mean and sum of squared deviations (M2)."""

    def apply(self, spec: Spec, operands: Operands, source: Saved) -> tuple[Tensor, Saved]:
        """The output, from known statistics."""

    def sums(
        self, spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands
    ) -> tuple[Tensor, Operands]:
        """A row (Σg, Σg·x̂) for each group, where g is the gradient of x̂; and every gradient but dx."""

    def input_gradient(
        self, spec: Spec, operands: Operands, saved: Saved, dy: Tensor, sums: Tensor, count: int
    ) -> Tensor:
        """dx, from `sums` over whole groups of `count` elements."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "normsurgery")


def has_memory(tensor: Tensor) -> bool:
    try:
        # Freed storage leaves the offset as the address.
        return tensor.data_ptr() > tensor.element_size() * tensor.storage_offset()
    except RuntimeError:  # it has no storage, as what escapes from torch.func
        return False


def new_floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(*shape, dtype=torch.float32)


def new_source(spec: Spec, x: Tensor) -> Saved:
    """The input, with room for its statistics."""
    rstd = new_floats(x, spec.statistics)
    return Saved(x, None, None if spec.kind == "rmsnorm" else torch.empty_like(rstd), rstd, True)


def new_saved(spec: Spec, source: Saved) -> Saved:
    """Room for what backward keeps of `source`; `source` itself if it is kept as it is."""
    if spec.keep == "input" or not source.raw:
        return source
    x, scales, kept = source.values, None, FORMATS[spec.keep]
    if kept.codes is not None:
        samples, lines, length, interleaved = spec.geometry
        blocks = (length + scale_block(length) - 1) // scale_block(length)
        scales = x.new_empty(
            samples, *((blocks, lines) if interleaved else (lines, blocks)), dtype=spec.scale_dtype
        )
    return Saved(torch.empty_like(x, dtype=kept.stored_as), scales, None, source.rstd, False, source.mean)


def new_gradients(spec: Spec, operands: Operands, saved: Saved, wanted: Operands) -> Operands:
    return Operands(
        torch.empty_like(saved.values, dtype=spec.in_dtype) if wanted.x else None,
        torch.empty_like(operands.weight) if wanted.weight else None,
        torch.empty_like(operands.bias) if wanted.bias else None,
    )
