"""LayerNorm and RMSNorm on the Triton kernels: an implementation of `contract.Backend`."""

from __future__ import annotations

import functools
from typing import Any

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
from normsurgery.backends.on_triton import merges
from normsurgery.backends.on_triton import row_kernels as kernels
from normsurgery.backends.on_triton.constants import Constants, constants, storage_fields
from normsurgery.backends.on_triton.launch import Settings, chip_of, kept_operands, launch
from normsurgery.backends.on_triton.tuned import tuning_for
from normsurgery.backends.plans.groups import plan_split
from normsurgery.backends.plans.rows import RowPlan, plan_backward, plan_forward


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    shape = geometry(x, norm)
    plan, fixed, spans = _plan_forward(shape, norm, True, chip_of(x), Settings.tuning)
    source = Saved(x, None, *new_statistics(x, norm), True)
    if spans is not None:
        merges.merged_moments(x, spans, norm.eps, source.mean, None, source.rstd)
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
    plan, fixed, columns = _plan_backward(
        shape, norm, saved.raw, read_bytes, wanted, chip_of(dy), Settings.tuning
    )
    inputs, sums = (dy, *saved[:4], weight), None
    if wanted.input and not plan.resident:
        sums = new_floats(dy, 1 + (norm.kind == "layernorm"), shape.lines, plan.splits)
        launch(kernels.row_partial_sums, plan.row_tiles * plan.splits, (*inputs, sums), (shape.lines,), fixed)
    dx = torch.empty_like(saved.values, dtype=norm.in_dtype) if wanted.input else None
    dw, db = new_gradient(weight, wanted.weight), new_gradient(bias, wanted.bias)
    parts = new_floats(dy, plan.stripes * columns.terms * shape.length) if columns.terms else None
    launch(kernels.row_backward, plan.programs, (*inputs, sums, dx, parts), (shape.lines,), fixed)
    if parts is not None:
        merges.sum_columns(parts, plan.stripes, dw, db, columns)
    return Gradients(dx, dw, db)


def rebuild(saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    """From the saved statistics, so that it does not depend on how forward was planned."""
    return _apply(saved, weight, bias, norm)[0]


def _apply(source: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    shape = geometry(source.values, norm)
    plan, fixed, _ = _plan_forward(shape, norm, source.raw, chip_of(source.values), Settings.tuning)
    y, saved = torch.empty_like(source.values, dtype=norm.out_dtype), new_saved(source, norm)
    tensors = (*source[:4], weight, bias, y, *kept_operands(saved, source))
    launch(kernels.row_apply, plan.programs, tensors, (shape.lines,), fixed)
    return y, saved


@functools.lru_cache(maxsize=1024)
def _plan_forward(
    shape: Geometry, norm: Norm, raw: bool, chip: plans.Chip, tuning: plans.Tuning | None
) -> tuple[RowPlan, Constants, merges.Spans | None]:
    """Rows that do not fit on chip get their moments as groups of one channel, in spans."""
    tuning = tuning or tuning_for(shape, norm, chip)
    plan, spans = plan_forward(shape.lines, shape.length, norm.itemsize, chip, tuning), None
    if not plan.resident:
        as_groups = Geometry(shape.lines, 1, shape.length, False)
        spans = merges.spans_of(as_groups, 1, plan_split(as_groups, 1, norm.itemsize, chip, tuning))
    return plan, _constants(plan, shape.length, norm, raw), spans


@functools.lru_cache(maxsize=1024)
def _plan_backward(
    shape: Geometry,
    norm: Norm,
    raw: bool,
    read_bytes: int,
    wanted: Wanted,
    chip: plans.Chip,
    tuning: plans.Tuning | None,
) -> tuple[RowPlan, Constants, merges.Columns]:
    tuning = tuning or tuning_for(shape, norm, chip)
    plan = plan_backward(shape.lines, shape.length, norm.itemsize, read_bytes, chip, tuning)
    columns = merges.columns_of(shape.length, wanted.weight, wanted.bias, chip)
    return plan, _constants(plan, shape.length, norm, raw, **columns.fields), columns


def _constants(plan: RowPlan, width: int, norm: Norm, raw: bool, **more: Any) -> Constants:
    return constants(
        plan.tile,
        width=width,
        column_tiles=plan.column_tiles,
        splits=plan.splits,
        centred=norm.kind == "layernorm",
        unit_offset=norm.unit_offset,
        raw=raw,
        **storage_fields(plan.tile, width, norm),
        **more,
    )
