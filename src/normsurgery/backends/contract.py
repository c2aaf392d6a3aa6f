"""What the backends are asked for."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec

PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # any other subclass has to see each operator


class KernelError(RuntimeError):
    """A kernel could not be built or loaded, or gave a wrong result. Errors with one `cause` share a warning."""

    def __init__(self, cause: str, details: str = "", is_final: bool = True) -> None:
        super().__init__(cause, details, is_final)
        self.cause, self.details, self.is_final = cause, details, is_final

    def __str__(self) -> str:
        return f"{self.cause}. {self.details}".rstrip()

    def without_traceback(self) -> KernelError:
        """Return a copy to keep or to raise again. A traceback would hold on to the tensors of its call."""
        return KernelError(*self.args)


class Backend(Protocol):
    """Computes one `Spec` on one device. What follows from those two is worked out once, and kept.

    Activations are not empty and have the spec's layout. All other tensors are contiguous. See `spec.layouts`.
    """

    spec: Spec
    # Otherwise a backward pass that is itself differentiated, batched or traced runs on torch's operators.
    takes_any_backward: bool = False

    @functools.cached_property
    def ready_operands(self) -> dict:
        """For `core.kept`: whether backward or a rebuild reads "all" its tensors as they are, or the "saved" ones."""
        return {}

    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]: ...

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients: ...

    def rebuild(self, saved: Saved) -> Tensor:
        """Return the output of `forward` again: bit for bit where the input itself is kept."""


class GroupStages(Backend, Protocol):
    """GroupNorm in stages, so that a caller can merge across devices in between."""

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's mean and sum of squared deviations (M2)."""

    def apply(self, source: Saved) -> tuple[Tensor, Saved]:
        """Return the output and what backward keeps, from the input and its known statistics."""

    def sums(self, saved: Saved, dy: Tensor) -> tuple[Tensor, Gradients]:
        """Return a row (Σg, Σg·x̂) for each group, where g is the gradient of x̂; and every gradient but dx."""

    def input_gradient(self, saved: Saved, dy: Tensor, means: Tensor) -> Tensor:
        """Return dx, from those sums over whole groups, divided by the size of a group."""


def home_folder() -> Path | None:
    home = Path(os.path.expanduser("~"))
    return home if home.is_absolute() else None


def cache_folder() -> Path | None:
    """Return None for a user without a home. As the XDG specification asks, a relative setting is ignored."""
    choices = (os.environ.get("XDG_CACHE_HOME", ""), "~/.cache")
    folders = [Path(os.path.expanduser(choice), "normsurgery") for choice in choices]
    return next((folder for folder in folders if folder.is_absolute()), None)
