"""How `estimate` learns what each norm does. It cannot use module hooks, because a hook turns fusion off.

A norm is known by its options, of which surgery gives each its own copy.
"""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from normsurgery.options import ComputeOptions


class Listener(Protocol):
    def fusing(self, options: ComputeOptions) -> None:
        """The norm's next call takes over a step that is not its own."""

    def called(self, options: ComputeOptions, obstacle: str) -> None:
        """`obstacle` is why the call does not run on our kernels, or nothing."""

    def moved(self, *tensors: Tensor | None, by_norm: bool = True) -> None:
        """On a GPU, a kernel that is none of torch's operators here would now read or write each of these."""


LISTENERS: list[Listener] = []
