"""GroupNorm on the Triton kernels: an implementation of `contract.GroupStages`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from normsurgery.backends import plans
from normsurgery.backends.contract import (
    Geometry,
    Gradients,
    Norm,
    Saved,
    Wanted,
    geometry,
    geometry_of,
    new_floats,
    new_gradient,
    new_saved,
)
from normsurgery.backends.on_triton import group_kernels as kernels
from normsurgery.backends.on_triton.launch import (
    Constants,
    Settings,
    chip_of,
    constants,
    kept_operands,
    launch,
    storage_fields,
)
from normsurgery.backends.on_triton.merges import merge_sums, split_moments


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    shape, plan, fixed = _plan(x, norm, raw=True)
    mean = new_floats(x, shape.samples * norm.size)
    source = Saved(x, None, mean, torch.empty_like(mean), True)
    if not plan.resident:
        split_moments(x, shape, norm.size, norm.itemsize, norm.eps, mean=source.mean, rstd=source.rstd)
        return _apply(source, weight, bias, norm, shape, plan, fixed)
    y, saved = torch.empty_like(x, dtype=norm.out_dtype), new_saved(source, norm)
    tensors = (x, weight, bias, y, *kept_operands(saved, source), source.mean, source.rstd)
    launch(kernels.group_forward, plan.programs, tensors, (shape.length, norm.eps), fixed)
    return y, saved


def backward(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> Gradients:
    shape, plan, fixed = _plan(dy, norm, saved.raw, False, wanted[1:])
    inputs = (dy, *saved[:4], weight, bias)
    dw, db = new_gradient(weight, wanted.weight), new_gradient(bias, wanted.bias)
    if not plan.resident:
        totals = _sums(inputs, dw, db, norm, shape, plan, fixed)
        count = shape.lines // norm.size * shape.length
        dx = _input_gradient((*inputs, totals), norm, count, shape, plan, fixed) if wanted.input else None
        return Gradients(dx, dw, db)
    dx = torch.empty_like(saved.values, dtype=norm.in_dtype) if wanted.input else None
    terms = wanted.weight + wanted.bias
    parts = new_floats(dy, shape.samples * plan.sum_rows, terms, shape.lines) if terms else None
    launch(kernels.group_backward, plan.programs, (*inputs, dx, parts), (shape.length,), fixed)
    if parts is not None:
        merge_sums(parts, dw, db)
    return Gradients(dx, dw, db)


def rebuild(saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    # Only the same kernel is sure to round the same way, and it moves no more bytes.
    if saved.raw and _plan(saved.values, norm, raw=True)[1].resident:
        return forward(saved.values, weight, bias, norm)[0]
    return apply(saved, weight, bias, norm)[0]


def moments(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    mean, m2 = new_floats(x, x.shape[0] * norm.size), new_floats(x, x.shape[0] * norm.size)
    split_moments(x, geometry(x, norm), norm.size, norm.itemsize, norm.eps, mean=mean, m2=m2)
    return mean, m2


def apply(source: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    return _apply(source, weight, bias, norm, *_plan(source.values, norm, source.raw, split=True))


def sums(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dw, db = new_gradient(weight, wanted.weight), new_gradient(bias, wanted.bias)
    return (
        _sums((dy, *saved[:4], weight, bias), dw, db, norm, *_plan(dy, norm, saved.raw, split=True)),
        dw,
        db,
    )


def input_gradient(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, sums: Tensor, count: int
) -> Tensor:
    inputs = (dy, *saved[:4], weight, bias, sums)
    return _input_gradient(inputs, norm, count, *_plan(dy, norm, saved.raw, split=True))


def _input_gradient(
    inputs: tuple, norm: Norm, count: int, shape: Geometry, plan: plans.GroupPlan, fixed: Constants
) -> Tensor:
    dx = torch.empty_like(inputs[1], dtype=norm.in_dtype)
    scalars = (shape.length, plan.span, shape.samples * norm.size, 1 / count)
    launch(kernels.group_input_gradient, plan.programs, (*inputs, dx), scalars, fixed)
    return dx


def _apply(
    source: Saved,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    shape: Geometry,
    plan: plans.GroupPlan,
    fixed: Constants,
) -> tuple[Tensor, Saved]:
    y, saved = torch.empty_like(source.values, dtype=norm.out_dtype), new_saved(source, norm)
    tensors = (*source[:4], weight, bias, y, *kept_operands(saved, source))
    launch(kernels.group_apply, plan.programs, tensors, (shape.length, plan.span), fixed)
    return y, saved


def _sums(
    inputs: tuple,
    dw: Tensor | None,
    db: Tensor | None,
    norm: Norm,
    shape: Geometry,
    plan: plans.GroupPlan,
    fixed: Constants,
) -> Tensor:
    """Fills in `dw` and `db`, and returns each group's sums."""
    dy, _, _, _, _, weight, _ = inputs
    rows, groups = plan.sum_rows, shape.samples * norm.size
    parts, totals = new_floats(dy, shape.samples * rows, 2, shape.lines), new_floats(dy, 2, groups)
    launch(kernels.group_partial_sums, plan.programs, (*inputs, parts), (shape.length, plan.span), fixed)
    merge_sums(parts, dw, db, weight, totals, rows, groups)
    return totals


def _plan(
    x: Tensor, norm: Norm, raw: bool, split: bool = False, summed: tuple[bool, ...] = (True, True)
) -> tuple[Geometry, plans.GroupPlan, Constants]:
    """`summed` is whether dW and dB are wanted. Split groups need both anyway, for dx."""
    return _cached_plan(x.shape, x.is_contiguous(), norm, raw, split, summed, chip_of(x), Settings.tuning)


@functools.lru_cache(maxsize=1024)
def _cached_plan(
    size: torch.Size,
    contiguous: bool,
    norm: Norm,
    raw: bool,
    split: bool,
    summed: tuple[bool, ...],
    chip: plans.Chip,
    tuning: plans.Tuning,
) -> tuple[Geometry, plans.GroupPlan, Constants]:
    shape = geometry_of(size, contiguous, norm)
    if split:
        plan = plans.plan_split(shape, norm.size, norm.itemsize, chip, tuning)
    else:
        plan = plans.plan_groups(shape, norm.size, norm.itemsize, chip, tuning)
    fixed = constants(
        plan.tile,
        interleaved=shape.interleaved,
        channels=shape.lines,
        group=shape.lines // norm.size,
        tile_groups=plan.groups_per_tile,
        activation=norm.activation or "none",
        raw=raw,
        sums_dw=int(summed[0] or not plan.resident),
        sums_db=int(summed[1] or not plan.resident),
        **storage_fields(plan.tile, shape.length, norm),
    )
    return shape, plan, fixed
