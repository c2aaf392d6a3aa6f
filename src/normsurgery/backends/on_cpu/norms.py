"""The torch backend for CPU tensors: an implementation of `contract.GroupStages`.

torch's operators need fp32 copies to keep the precision contract, which the C++ kernels do without. The
operators still serve 8-bit codes, the stages of a sharded norm, and tensors that the kernels cannot read.
"""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.contract import (
    Backend,
    Gradients,
    Norm,
    Saved,
    Wanted,
    new_gradient,
    new_saved,
    new_statistics,
)
from normsurgery.backends.on_cpu import calls
from normsurgery.backends.on_torch import groups, rows
from normsurgery.backends.on_torch.groups import apply, input_gradient, moments, sums
from normsurgery.backends.on_torch.storage import keep

__all__ = ["apply", "backward", "forward", "input_gradient", "moments", "rebuild", "sums"]


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    kernel = calls.find(x, norm)
    if kernel is not None:
        y = torch.empty_like(x, dtype=norm.out_dtype)
        source = Saved(x, None, *new_statistics(x, norm), True)
        half = new_saved(source, norm) if norm.keep == "half" else None  # the kernels write no 8-bit codes
        kept = None if half is None else half.values
        tensors = (weight, bias, None, None, x, y, kept, None, None, source.mean, source.rstd)
        if calls.try_to_run(kernel, tensors):
            return y, half or keep(source, norm)
    return _operators(norm).forward(x, weight, bias, norm)


def backward(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> Gradients:
    values, scales, mean, rstd, _ = saved
    kernel = calls.find(dy, norm) if scales is None else None
    if kernel is not None:
        dx = torch.empty_like(values, dtype=norm.in_dtype) if wanted.input else None
        dw, db = new_gradient(weight, wanted.weight), new_gradient(bias, wanted.bias)
        tensors = (weight, bias, dw, db, None, None, values, dy, dx, mean, rstd)
        if calls.try_to_run(kernel, tensors):
            return Gradients(dx, dw, db)
    return _operators(norm).backward(dy, saved, weight, bias, norm, wanted)


def rebuild(saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    if saved.raw:
        return forward(saved.values, weight, bias, norm)[0]
    return _operators(norm).rebuild(saved, weight, bias, norm)


def _operators(norm: Norm) -> Backend:
    return groups if norm.kind == "groupnorm" else rows
