"""LayerNorm and RMSNorm on the Triton kernels: an implementation of `contract.Backend`."""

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
    new_floats,
    new_gradient,
    new_saved,
    new_statistics,
)
from normsurgery.backends.on_triton import row_kernels as kernels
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
    shape = geometry(x, norm)
    plan, fixed = _plan_forward(shape, norm, True, Settings.tuning)
    source = Saved(x, None, *new_statistics(x, norm), True)
    if not plan.resident:
        as_groups = Geometry(shape.lines, 1, shape.length, False)
        split_moments(x, as_groups, 1, norm.itemsize, norm.eps, mean=source.mean, rstd=source.rstd)
        return _apply(source, weight, bias, norm)
    y, saved = torch.empty_like(x, dtype=norm.out_dtype), new_saved(source, norm)
    tensors = (x, weight, bias, y, *kept_operands(saved, source), source.mean, source.rstd)
    launch(kernels.row_forward, plan.programs, tensors, (shape.lines, norm.eps), fixed)
    return y, saved


def backward(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> Gradients:
    shape = geometry(dy, norm)
    read_bytes = dy.element_size() + saved.values.element_size()
    plan, fixed = _plan_backward(shape, norm, saved.raw, read_bytes, wanted, chip_of(dy), Settings.tuning)
    inputs, sums = (dy, *saved[:4], weight), None
    if wanted.input and not plan.resident:
        sums = new_floats(dy, 2, shape.lines, plan.splits)
        launch(kernels.row_partial_sums, shape.lines * plan.splits, (*inputs, sums), (shape.lines,), fixed)
    dx = torch.empty_like(saved.values, dtype=norm.in_dtype) if wanted.input else None
    dw, db = new_gradient(weight, wanted.weight), new_gradient(bias, wanted.bias)
    terms = wanted.weight + wanted.bias
    parts = new_floats(dy, plan.stripes, terms, shape.length) if terms else None
    launch(kernels.row_backward, plan.programs, (*inputs, sums, dx, parts), (shape.lines,), fixed)
    if parts is not None:
        merge_sums(parts, dw, db)
    return Gradients(dx, dw, db)


def rebuild(saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    # Only the same kernel is sure to round the same way, and it moves no more bytes.
    if saved.raw and _plan_forward(geometry(saved.values, norm), norm, True, Settings.tuning)[0].resident:
        return forward(saved.values, weight, bias, norm)[0]
    return _apply(saved, weight, bias, norm)[0]


def _apply(source: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    shape = geometry(source.values, norm)
    plan, fixed = _plan_forward(shape, norm, source.raw, Settings.tuning)
    y, saved = torch.empty_like(source.values, dtype=norm.out_dtype), new_saved(source, norm)
    tensors = (*source[:4], weight, bias, y, *kept_operands(saved, source))
    launch(kernels.row_apply, plan.programs, tensors, (shape.lines,), fixed)
    return y, saved


@functools.lru_cache(maxsize=1024)
def _plan_forward(
    shape: Geometry, norm: Norm, raw: bool, tuning: plans.Tuning
) -> tuple[plans.RowPlan, Constants]:
    plan = plans.plan_row_forward(shape.lines, shape.length, norm.itemsize, tuning)
    return plan, _constants(plan, shape.length, norm, raw)


@functools.lru_cache(maxsize=1024)
def _plan_backward(
    shape: Geometry,
    norm: Norm,
    raw: bool,
    read_bytes: int,
    wanted: Wanted,
    chip: plans.Chip,
    tuning: plans.Tuning,
) -> tuple[plans.RowPlan, Constants]:
    plan = plans.plan_row_backward(shape.lines, shape.length, norm.itemsize, read_bytes, chip, tuning)
    return plan, _constants(
        plan, shape.length, norm, raw, sums_dw=int(wanted.weight), sums_db=int(wanted.bias)
    )


def _constants(plan: plans.RowPlan, width: int, norm: Norm, raw: bool, **more: int) -> Constants:
    return constants(
        plan.tile,
        interleaved=False,
        channels=0,  # all rows belong to one sample
        width=width,
        column_tiles=plan.column_tiles,
        splits=plan.splits,
        stages=plan.stages,
        centred=norm.kind == "layernorm",
        unit_offset=norm.unit_offset,
        raw=raw,
        **storage_fields(plan.tile, width, norm),
        **more,
    )
