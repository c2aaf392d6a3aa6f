"""The backend for fake tensors: it allocates what the kernels return, and computes nothing."""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.contract import new_gradients, new_saved, new_source
from normsurgery.listeners import LISTENERS
from normsurgery.spec import Operands, Saved, Spec


def supports(spec: Spec) -> bool:
    return True


def forward(spec: Spec, operands: Operands) -> tuple[Tensor, Saved]:
    saved = new_saved(spec, new_source(spec, operands.x))
    if not saved.raw:
        _move(operands.x)
    return rebuild(spec, operands, saved), saved


def forward_of_sum(spec: Spec, operands: Operands, residual: Tensor) -> tuple[Tensor, Tensor, Saved]:
    _move(operands.x, residual)
    total = torch.empty_like(operands.x)
    y, saved = forward(spec, operands._replace(x=total))
    return y, total, saved


def backward(
    spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands, onto: Tensor | None = None
) -> Operands:
    gradients = new_gradients(spec, operands, saved, wanted)
    _move(*operands, *saved[:4], dy, onto, *gradients)
    return gradients


def rebuild(spec: Spec, operands: Operands, saved: Saved) -> Tensor:
    y = torch.empty_like(saved.values, dtype=spec.out_dtype)
    _move(*operands[1:], *saved[:4], y)
    return y


def _move(*tensors: Tensor | None) -> None:
    for listener in LISTENERS:
        listener.moved(*tensors)
