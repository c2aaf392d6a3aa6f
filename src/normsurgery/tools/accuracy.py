"""The accuracy that results are held to, against float64."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.core import operators
from normsurgery.core.arguments import checked
from normsurgery.core.modulation import folded
from normsurgery.options import ComputeOptions
from normsurgery.spec.formats import EIGHT_BIT, FORMATS
from normsurgery.tools.workloads import Tensors, Workload, with_gradients

TORCH_ERRORS = 3  # times the error of torch computing in fp32 and rounding once
FLOOR = 2.0**-19  # of the largest term, for the cases where torch happens to be exact
ROUNDED_MEAN = 2.0**-24  # of the largest term, times |mean| / std: the mean is kept in fp32
HALF_COPY = 2.0**-10  # of the largest term, where backward reads an fp16 copy of x̂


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
    names = ["y", *tensors.named_leaves()]
    found = []
    terms, mean_over_std = _terms(workload, tensors)
    for name, result, right, rough in zip(names, results, exact, by_torch, strict=True):
        if name != "y" and save_format in EIGHT_BIT:
            found.append(Error(name, relative_error(result, right), FORMATS[save_format].gradient_error))
            continue
        term = max(1.0, _largest(right), terms.get(name, 0))
        floor = HALF_COPY if name != "y" and workload.dtype == torch.float32 and workload.autocast else FLOOR
        bound = (
            TORCH_ERRORS * _largest(rough.to(result.dtype) - right)
            + (floor + ROUNDED_MEAN * mean_over_std) * term
        )
        found.append(Error(name, _largest(result - right), bound))
    return found


def reference(workload: Workload, tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
    wide = tensors.to(dtype)
    # torch's channels-last CPU kernel loses the variance under a large mean.
    x = wide.x.contiguous()
    if workload.residual:
        # The norm sees the sum as it is returned: rounded.
        x = x + ((tensors.x + tensors.residual).to(dtype) - (x + wide.residual)).detach()  # type: ignore[operator]
    if workload.kind == "groupnorm" and x[0, 0].numel() == 1:
        x = torch.stack([x.flatten(1)] * 2, -1)  # so does a shape that fits both layouts
        return with_gradients(workload.stock(wide._replace(x=x))[..., 0].reshape(wide.x.shape), wide)
    return with_gradients(workload.stock(wide._replace(x=x)), wide._replace(dy=wide.dy.contiguous()))


def relative_error(result: Tensor, right: Tensor) -> float:
    wide = torch.promote_types(right.dtype, torch.float32)
    return float((result.detach().to(wide) - right.detach()).norm() / right.detach().to(wide).norm())


def _largest(tensor: Tensor | None) -> float:
    return 1.0 if tensor is None else float(tensor.detach().abs().max())


def _terms(workload: Workload, tensors: Tensors) -> tuple[dict[str, float], float]:
    """How large the parts of each gradient are, however much of them cancels; and the largest |mean| / std."""
    wide = tensors.map(lambda t: t.detach().double())
    call, operands = workload.call(), wide.operands
    if workload.modulated:
        call, operands = folded(call, operands, wide.around)
    spec = checked(call, operands, ComputeOptions())
    normalised, mean, rstd = operators.normalise(
        spec, wide.x if wide.residual is None else wide.x + wide.residual
    )
    weighted = operators.by_statistic(spec, operators.weighted(spec, operands.weight, wide.dy))[0]

    def typical_sum(parts: Tensor) -> float:
        """The size of a parameter's sum if its parts had random signs."""
        squares = parts.square()
        if workload.by_channel:
            return _largest(squares.transpose(0, 1).flatten(1).sum(1)) ** 0.5
        return _largest(squares.sum_to_size(workload.parameter_shape)) ** 0.5

    # An error in x̂ also moves the activation's slope, in proportion to the weight.
    gain = max(1.0, _largest(operands.weight)) if workload.activation else 1.0
    of_weight, of_bias = (gain * typical_sum(p) for p in (wide.dy * normalised.abs().clamp(min=1), wide.dy))
    scaled = 1.0 if wide.scale is None else _largest(1 + wide.scale)
    terms = {
        **dict.fromkeys(("dx", "dresidual"), _largest(weighted * rstd)),
        "dW": of_weight * scaled,
        "dB": of_bias * scaled,
        "dscale": of_weight * _largest(wide.weight) + of_bias * _largest(wide.bias),
        "dshift": of_bias,
    }
    return terms, 0.0 if mean is None else _largest(mean * rstd)
