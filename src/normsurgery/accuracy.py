"""The accuracy that results are held to, against float64."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.core import operators
from normsurgery.core.arguments import describe
from normsurgery.options import ComputeOptions
from normsurgery.workloads import Tensors, Workload, with_gradients

TORCH_ERRORS = 3  # times the error of torch computing in fp32 and rounding once
FLOOR = 2.0**-19  # of the largest term, for the cases where torch happens to be exact
HALF_COPY = 2.0**-10  # of the largest term, where backward reads an fp16 copy of x̂
# Relative L2 error of gradients from 8-bit storage, a fused SiLU or GELU included.
EIGHT_BIT = {"int8": 0.025, "fp8": 0.08}


class Error(NamedTuple):
    name: str
    error: float
    bound: float

    @property
    def ok(self) -> bool:
        return self.error <= self.bound  # and so not NaN


def errors(
    workload: Workload, tensors: Tensors, results: list[Tensor], save_format: str = "half"
) -> list[Error]:
    """Of `results`: y, then the gradient of each leaf of `tensors`."""
    exact, by_torch = (reference(workload, tensors, dtype) for dtype in (torch.float64, torch.float32))
    names = [
        "y",
        *(name for name, t in zip(("dx", "dW", "dB"), tensors) if t is not None and t.requires_grad),
    ]
    found = []
    for name, result, right, rough in zip(names, results, exact, by_torch, strict=True):
        if name != "y" and save_format in EIGHT_BIT:
            found.append(Error(name, relative_error(result, right), EIGHT_BIT[save_format]))
            continue
        term = max(1.0, _largest(right), _largest_dx_term(workload, tensors) if name == "dx" else 0)
        floor = HALF_COPY if name != "y" and workload.dtype == torch.float32 and workload.autocast else FLOOR
        bound = TORCH_ERRORS * _largest(rough.to(result.dtype) - right) + floor * term
        found.append(Error(name, _largest(result - right), bound))
    return found


def reference(workload: Workload, tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
    wide = tensors.to(dtype)
    # torch's channels-last CPU kernel loses the variance under a large mean.
    x = wide.x.contiguous()
    if workload.kind == "groupnorm" and x[0, 0].numel() == 1:
        x = torch.stack([x.flatten(1)] * 2, -1)  # so does a shape that fits both layouts
        return with_gradients(workload.stock(wide._replace(x=x))[..., 0].reshape(wide.x.shape), wide)
    return with_gradients(workload.stock(wide._replace(x=x)), wide._replace(dy=wide.dy.contiguous()))


def relative_error(result: Tensor, right: Tensor) -> float:
    wide = torch.promote_types(right.dtype, torch.float32)
    return float((result.detach().to(wide) - right.detach()).norm() / right.detach().to(wide).norm())


def _largest(tensor: Tensor | None) -> float:
    return 1.0 if tensor is None else float(tensor.detach().abs().max())


def _largest_dx_term(workload: Workload, tensors: Tensors) -> float:
    """dx is a difference of terms this large, however small it is itself."""
    norm = describe(tensors.x, workload.call(tensors), ComputeOptions())
    rstd = operators.normalise(tensors.x.detach(), norm)[2]
    return _largest(rstd) * _largest(tensors.weight) * _largest(tensors.dy) / 4
