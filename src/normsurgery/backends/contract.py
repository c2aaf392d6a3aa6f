"""What the backends are asked for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec

PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # any other subclass has to see each operator


class KernelBuildError(RuntimeError):
    """A kernel could not be built or loaded."""


class Backend(Protocol):
    """Computes one `Spec` on one device. What follows from those two is worked out once, and kept.

    Activations are not empty and have the spec's layout. All other tensors are contiguous. See `spec.layouts`.
    """

    spec: Spec
    # Otherwise a backward pass that is itself differentiated, batched or traced runs on torch's operators.
    takes_any_backward: bool = False

    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]: ...

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients: ...

    def rebuild(self, saved: Saved) -> Tensor:
        """The output of `forward` again: bit for bit where the input itself is kept."""


class GroupStages(Backend, Protocol):
    """GroupNorm in stages, so that a caller can merge across devices in between."""

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's mean and sum of squared deviations (M2)."""

    def apply(self, source: Saved) -> tuple[Tensor, Saved]:
        """The output and what backward keeps, from the input and its known statistics."""

    def sums(self, saved: Saved, dy: Tensor) -> tuple[Tensor, Gradients]:
        """A row (Σg, Σg·x̂) for each group, where g is the gradient of x̂; and every gradient but dx."""

    def input_gradient(self, saved: Saved, dy: Tensor, means: Tensor) -> Tensor:
        """dx, from those sums over whole groups, divided by the size of a group."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "normsurgery")
