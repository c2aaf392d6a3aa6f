"""The accuracy that results are held to, against float64.

The largest error in a result must stay under `3 × torch's error + (FLOOR + ROUNDED_MEAN × |mean| / std) × size`.
The size is the result's largest value, and at least 1. A gradient can be small because its parts cancel, while their
rounding errors do not, so parts that are larger count instead. Those of dx are dy × weight / std. For dW and dB the
size is the root of the sum of the squares of the terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.core.arguments import checked
from normsurgery.core.modulation import folded
from normsurgery.kernel_tools.workloads import Tensors, Workload, with_gradients
from normsurgery.options import ComputeOptions
from normsurgery.spec import Inputs, operators
from normsurgery.spec.activations import gated
from normsurgery.spec.formats import EIGHT_BIT, FORMATS

TORCH_ERRORS = 3  # times the error of torch computing in fp32 and rounding once
FLOOR = 2.0**-19  # of the largest term, for the cases where torch happens to be exact
ROUNDED_MEAN = 2.0**-24  # of the largest term, times |mean| / std: the mean is kept in fp32
HALF_COPY = 2.0**-10  # of the largest term, where backward reads an fp16 copy of x̂
PIECE = 1 << 23  # elements that are checked at once, for about 80 bytes each


class Error(NamedTuple):
    name: str
    error: float
    bound: float

    @property
    def ok(self) -> bool:
        return self.error <= self.bound  # and so not NaN


class _Comparison:
    """Of one result with float64, gathered a piece at a time."""

    def __init__(self) -> None:
        self.error = self.torchs_error = self.term = self.squared_error = self.squared_size = 0.0

    def add(self, result: Tensor, right: Tensor, rough: Tensor) -> None:
        error = _largest(result - right)
        self.error = error if math.isnan(error) else max(self.error, error)
        self.torchs_error = max(self.torchs_error, _largest(rough.to(result.dtype) - right))
        self.term = max(self.term, _largest(right))
        self.squared_error += float((result.detach() - right).square().sum())
        self.squared_size += float(right.square().sum())


def errors(
    workload: Workload, tensors: Tensors, results: list[Tensor], save_format: str = "half"
) -> list[Error]:
    """Return the errors of `results`, which are y and then the gradient of each leaf of `tensors`."""
    named = dict(zip(["y", *tensors.named_leaves()], results, strict=True))
    comparisons = {name: _Comparison() for name in named}
    # The pieces add up to a parameter's gradient, in float64 and as torch has it in fp32.
    sums = {
        n: r.new_zeros(2, *r.shape, dtype=torch.float64)
        for n, r in named.items()
        if r.shape != workload.shape
    }
    mean_over_std = 0.0
    for part, cut in _pieces(workload):
        piece = tensors.map(lambda t, cut=cut: cut(t.detach()).requires_grad_(t.requires_grad))  # type: ignore[misc]
        exact, by_torch = (reference(part, piece, dtype) for dtype in (torch.float64, torch.float32))
        terms, ratio = _terms(part, piece)
        mean_over_std = max(mean_over_std, ratio)
        for name, right, rough in zip(named, exact, by_torch, strict=True):
            comparisons[name].term = max(comparisons[name].term, terms.get(name, 0))
            if name in sums:
                cut(sums[name][0]).add_(right)
                cut(sums[name][1]).add_(rough)
            else:
                comparisons[name].add(cut(named[name]), right, rough)
    for name, (right, rough) in sums.items():
        comparisons[name].add(named[name], right, rough)
    return [_judged(name, each, workload, save_format, mean_over_std) for name, each in comparisons.items()]


def _judged(
    name: str, compared: _Comparison, workload: Workload, save_format: str, mean_over_std: float
) -> Error:
    if name != "y" and save_format in EIGHT_BIT:
        error = (
            math.sqrt(compared.squared_error / compared.squared_size) if compared.squared_size else math.nan
        )
        return Error(name, error, FORMATS[save_format].gradient_error)
    floor = HALF_COPY if name != "y" and workload.dtype == torch.float32 and workload.autocast else FLOOR
    bound = TORCH_ERRORS * compared.torchs_error + (floor + ROUNDED_MEAN * mean_over_std) * max(
        1.0, compared.term
    )
    return Error(name, compared.error, bound)


def _pieces(workload: Workload) -> Iterator[tuple[Workload, Callable[[Tensor], Tensor]]]:
    """Runs of whole groups or rows, each with a function that takes its part of any tensor of the workload."""
    shape, is_grouped = workload.shape, workload.kind == "groupnorm"
    free = (
        range(2, len(shape))
        if workload.channels_first
        else range(workload.modulated, len(shape) - len(workload.parameter_shape))
    )
    if math.prod(shape) <= PIECE or not (is_grouped or free):
        yield workload, lambda tensor: tensor
        return
    dim = 1 if is_grouped else max(free, key=shape.__getitem__)
    unit = shape[1] // workload.groups if is_grouped else 1
    step = unit * max(1, PIECE * shape[dim] // (unit * math.prod(shape)))
    for start in range(0, shape[dim], step):
        length = min(step, shape[dim] - start)

        def cut(tensor: Tensor, start: int = start, length: int = length) -> Tensor:
            if tensor.shape == shape:
                return tensor.narrow(dim, start, length)
            # What has a GroupNorm's channels has them last, or after the samples.
            return tensor.narrow(min(tensor.dim() - 1, 1), start, length) if is_grouped else tensor

        yield workload.but(shape=(*shape[:dim], length, *shape[dim + 1 :]), groups=length // unit), cut


def reference(workload: Workload, tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
    wide = tensors.to(dtype)
    # torch's channels-last CPU kernel loses the variance under a large mean.
    x = wide.x.contiguous()
    if workload.residual:
        # The norm sees the sum as it is returned: rounded.
        x = x + ((tensors.x + tensors.residual).to(dtype) - (x + wide.residual)).detach()  # type: ignore[operator]
    if workload.kind == "groupnorm" and x[0, 0].numel() == 1 and not workload.added:
        x = torch.stack([x.flatten(1)] * 2, -1)  # so does a shape that fits both layouts
        return with_gradients(workload.stock(wide._replace(x=x))[..., 0].reshape(wide.x.shape), wide)
    return with_gradients(workload.stock(wide._replace(x=x)), wide._replace(dy=wide.dy.contiguous()))


def relative_error(result: Tensor, right: Tensor) -> float:
    wide = torch.promote_types(right.dtype, torch.float32)
    return float((result.detach().to(wide) - right.detach()).norm() / right.detach().to(wide).norm())


def _largest(tensor: Tensor | None) -> float:
    return 1.0 if tensor is None else float(tensor.detach().abs().max())


def _terms(workload: Workload, tensors: Tensors) -> tuple[dict[str, float], float]:
    """Return how large the parts of each gradient are, however much of them cancels; and the largest |mean| / std."""
    wide = tensors.map(lambda t: t.detach().double())
    call, inputs, parameters, one = workload.call(), wide.inputs, wide.parameters, wide.dy.new_ones(())
    if workload.modulated and not workload.per_token:
        call, inputs, parameters = folded(call, inputs, parameters)
    spec = checked(call, Inputs(wide.x), parameters, ComputeOptions())
    # The factors that a gate, or a scale for every token, puts before the norm and after it.
    factor = one if wide.gate is None else gated(one, wide.gate, workload.gate)
    before, after = (factor, one) if workload.gate_first else (one, factor)
    arriving, x = wide.dy, wide.x if wide.residual is None else wide.x + wide.residual
    wide = wide._replace(
        dy=arriving * after * (1 if wide.scale is None or not workload.per_token else 1 + wide.scale)
    )
    x = x if wide.add is None else x + wide.add
    normalised, mean, rstd = operators.normalise(spec, x * before)
    weighted = operators.by_statistic(spec, operators.weighted(spec, parameters.weight, wide.dy))[0]

    def typical_sum(parts: Tensor) -> float:
        """Return the size of a parameter's sum if its parts had random signs."""
        squares = parts.square()
        if workload.by_channel:
            return _largest(squares.transpose(0, 1).flatten(1).sum(1)) ** 0.5
        return _largest(squares.sum_to_size(workload.parameter_shape)) ** 0.5

    # An error in x̂ also moves the activation's slope, in proportion to the weight.
    gain = max(1.0, _largest(parameters.weight)) if workload.activation else 1.0
    of_weight, of_bias = (gain * typical_sum(p) for p in (wide.dy * normalised.abs().clamp(min=1), wide.dy))
    scaled = 1.0 if wide.scale is None or workload.per_token else _largest(1 + wide.scale)
    of_factor = _largest(arriving * normalised.abs().clamp(min=1)) * _largest(wide.weight)
    of_scale = of_weight * _largest(wide.weight) + of_bias * _largest(wide.bias)
    terms = {
        **dict.fromkeys(("dx", "dresidual"), _largest(weighted * rstd) * _largest(before)),
        "dgate": _largest(weighted * rstd) * _largest(x) if workload.gate_first else of_factor,
        "dadd": typical_sum((weighted * rstd).view_as(x)) if workload.added else 0.0,
        "dW": of_weight * scaled,
        "dB": of_bias * scaled,
        "dscale": of_factor if workload.per_token else of_scale,
        "dshift": of_bias,
    }
    return terms, 0.0 if mean is None else _largest(mean * rstd)
