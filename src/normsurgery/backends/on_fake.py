"""The backend for fake tensors: it allocates what the kernels return, and computes nothing."""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.contract import new_gradients, new_saved, new_source
from normsurgery.spec import Operands, Saved, Spec


def supports(spec: Spec) -> bool:
    return True


def forward(spec: Spec, operands: Operands) -> tuple[Tensor, Saved]:
    saved = new_saved(spec, new_source(spec, operands.x))
    return rebuild(spec, operands, saved), saved


def backward(spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands) -> Operands:
    return new_gradients(spec, operands, saved, wanted)


def rebuild(spec: Spec, operands: Operands, saved: Saved) -> Tensor:
    return torch.empty_like(saved.values, dtype=spec.out_dtype)
