"""LayerNorm and RMSNorm on the Triton kernels: an implementation of `contract.RowSums`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from normsurgery.backends import plans
from normsurgery.backends.contract import new_floats, new_gradients, new_saved, new_source
from normsurgery.backends.on_triton import merges
from normsurgery.backends.on_triton import row_kernels as kernels
from normsurgery.backends.on_triton.constants import (
    Constants,
    constants,
    epilogue_fields,
    storage_fields,
    supports,
)
from normsurgery.backends.on_triton.launch import Settings, chip_of, kept_operands, launch
from normsurgery.backends.on_triton.tuned import tuning_for
from normsurgery.backends.plans.groups import plan_split
from normsurgery.backends.plans.rows import RowPlan, plan_backward, plan_forward
from normsurgery.spec import Operands, Saved, Spec
from normsurgery.spec.geometry import Geometry

__all__ = ["backward", "forward", "forward_of_sum", "rebuild", "supports"]


def forward(
    spec: Spec, operands: Operands, residual: Tensor | None = None, total: Tensor | None = None
) -> tuple[Tensor, Saved]:
    x = operands.x
    plan, fixed, spans = _plan_forward(spec, True, chip_of(x), Settings.tuning)
    source = new_source(spec, x if total is None else total)
    if spans is not None:
        if residual is not None:
            torch.add(x, residual, out=total)
        merges.merged_moments(source.values, spans, spec.eps, source.mean, None, source.rstd)
        return _apply(spec, operands, source)
    y, saved = torch.empty_like(x, dtype=spec.out_dtype), new_saved(spec, source)
    tensors = (*operands, y, *kept_operands(saved, source), source.mean, source.rstd, residual, total)
    launch(kernels.row_forward, plan.programs, tensors, (plan.rows, plan.samples, spec.eps), fixed)
    return y, saved


def forward_of_sum(spec: Spec, operands: Operands, residual: Tensor) -> tuple[Tensor, Tensor, Saved]:
    total = torch.empty_like(operands.x)
    y, saved = forward(spec, operands, residual, total)
    return y, total, saved


def backward(
    spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands, onto: Tensor | None = None
) -> Operands:
    read_bytes = dy.itemsize + saved.values.itemsize + (0 if onto is None else onto.itemsize)
    plan, fixed, columns = _plan_backward(spec, read_bytes, wanted, chip_of(dy), Settings.tuning)
    inputs, sums = (dy, *saved[:4], operands.weight, operands.bias if spec.activation else None), None
    extent, part_rows = (plan.rows, plan.samples), plan.samples * plan.stripes
    if wanted.x and not plan.resident:
        sums = new_floats(dy, 1 + (spec.kind == "layernorm"), spec.statistics, plan.splits)
        launch(
            kernels.row_partial_sums,
            plan.samples * plan.row_tiles * plan.splits,
            (*inputs, sums),
            extent,
            fixed,
        )
    found, parts = new_gradients(spec, operands, saved, wanted), merges.new_parts(dy, part_rows, columns)
    launch(kernels.row_backward, plan.programs, (*inputs, onto, sums, found.x, parts), extent, fixed)
    merges.sum_columns(parts, part_rows, found, columns)
    return found


def rebuild(spec: Spec, operands: Operands, saved: Saved) -> Tensor:
    """From the saved statistics, so that it does not depend on how forward was planned."""
    return _apply(spec, operands, saved)[0]


def _apply(spec: Spec, operands: Operands, source: Saved) -> tuple[Tensor, Saved]:
    plan, fixed, _ = _plan_forward(spec, source.raw, chip_of(source.values), Settings.tuning)
    y, saved = torch.empty_like(source.values, dtype=spec.out_dtype), new_saved(spec, source)
    tensors = (*source[:4], *operands[1:], y, *kept_operands(saved, source))
    launch(kernels.row_apply, plan.programs, tensors, (plan.rows, plan.samples), fixed)
    return y, saved


@functools.lru_cache(maxsize=1024)
def _plan_forward(
    spec: Spec, raw: bool, chip: plans.Chip, tuning: plans.Tuning | None
) -> tuple[RowPlan, Constants, merges.Spans | None]:
    """Rows that do not fit on chip get their moments as groups of one channel, in spans."""
    shape, tuning = spec.geometry, tuning or tuning_for(spec, chip)
    plan, spans = plan_forward(shape, spec.itemsize, chip, tuning), None
    if not plan.resident:
        as_groups = Geometry(spec.statistics, 1, shape.length, False)
        spans = merges.spans_of(as_groups, 1, plan_split(as_groups, 1, spec.itemsize, chip, tuning))
    return plan, _constants(spec, plan, raw), spans


@functools.lru_cache(maxsize=1024)
def _plan_backward(
    spec: Spec, read_bytes: int, wanted: Operands, chip: plans.Chip, tuning: plans.Tuning | None
) -> tuple[RowPlan, Constants, merges.Columns]:
    plan = plan_backward(spec.geometry, spec.itemsize, read_bytes, chip, tuning or tuning_for(spec, chip))
    columns = merges.columns_of(spec, spec.geometry.length, wanted, chip)
    return plan, _constants(spec, plan, spec.keep == "input", **columns.fields), columns


def _constants(spec: Spec, plan: RowPlan, raw: bool, **more: Any) -> Constants:
    return constants(
        plan.tile,
        width=spec.geometry.length,
        column_tiles=plan.column_tiles,
        splits=plan.splits,
        centred=spec.kind == "layernorm",
        unit_offset=spec.unit_offset,
        raw=raw,
        interleaved=spec.channels_first,
        **storage_fields(spec, plan.tile),
        **epilogue_fields(spec) | more,
    )
