"""The fused activations and their gradients, in place on fp32 pieces."""

from __future__ import annotations

import torch
from torch import Tensor

aten = torch.ops.aten


def activate_(z: Tensor, activation: str | None) -> Tensor:
    return z if activation is None else getattr(aten, f"{activation}_").default(z)


def through_activation_(dy: Tensor, z: Tensor, activation: str) -> None:
    """Turn `dy` into the gradient of the activation's input `z`."""
    if activation == "relu":
        aten.threshold_backward.grad_input(dy, z, 0, grad_input=dy)
    else:
        getattr(aten, f"{activation}_backward").grad_input(dy, z, grad_input=dy)
