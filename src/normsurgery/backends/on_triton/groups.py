"""GroupNorm on the Triton kernels: an implementation of `contract.GroupStages`."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.backends import plans
from normsurgery.backends.contract import (
    LARGEST_CODE,
    Geometry,
    Gradients,
    Norm,
    Saved,
    Wanted,
    geometry_of,
    new_floats,
    new_gradient,
    new_saved,
    scale_block,
)
from normsurgery.backends.on_triton import group_kernels, merge_kernels, merges, split_kernels
from normsurgery.backends.on_triton.constants import Constants, constants, storage_fields
from normsurgery.backends.on_triton.launch import Settings, chip_of, kept_operands, launch
from normsurgery.backends.on_triton.tuned import tuning_for
from normsurgery.backends.plans.groups import (
    GroupPlan,
    holding_blocks,
    overlap,
    plan_groups,
    plan_split,
    reading_two,
)

# Columns for each program that adds up dW and dB beside the second pass, which keeps the SMs busy anyway.
FUSED_COLUMNS = 32


class _Planned(NamedTuple):
    shape: Geometry
    plan: GroupPlan
    fixed: Constants
    spans: merges.Spans
    columns: merges.Columns
    merge: Constants  # of the launch that adds up both columns and groups

    @property
    def part_rows(self) -> int:
        return self.shape.samples * self.plan.sum_rows


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    planned = shape, plan, fixed, spans, _, _ = _plan(x, norm, raw=True)
    mean = new_floats(x, spans.groups)
    source = Saved(x, None, mean, torch.empty_like(mean), True)
    if plan.merges_itself:
        return _apply(source, weight, bias, norm, planned, merges.partial_moments(x, spans))
    if not plan.resident:
        merges.merged_moments(x, spans, norm.eps, mean, None, source.rstd)
        return _apply(source, weight, bias, norm, planned)
    y, saved = torch.empty_like(x, dtype=norm.out_dtype), new_saved(source, norm)
    tensors = (x, weight, bias, y, *kept_operands(saved, source), mean, source.rstd)
    launch(group_kernels.group_forward, plan.programs, tensors, (shape.length, norm.eps), fixed)
    return y, saved


def backward(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> Gradients:
    planned = shape, plan, fixed, spans, columns, _ = _plan(dy, norm, saved.raw, False, wanted[1:])
    inputs = (dy, *saved[:4], weight, bias)
    dw, db = new_gradient(weight, wanted.weight), new_gradient(bias, wanted.bias)
    count = shape.lines // norm.size * shape.length
    if wanted.input and not (plan.resident or plan.merges_itself):
        return Gradients(
            _input_gradient(inputs, norm, count, planned, _sums(inputs, dw, db, planned)), dw, db
        )
    parts, dx = _new_parts(dy, planned), None
    if plan.resident:
        dx = torch.empty_like(saved.values, dtype=norm.in_dtype) if wanted.input else None
        launch(group_kernels.group_backward, plan.programs, (*inputs, dx, parts), (shape.length,), fixed)
    else:
        group_parts = new_floats(dy, 2 * spans.partials) if wanted.input else None
        launch(
            split_kernels.group_partial_sums,
            plan.programs,
            (*inputs, parts, group_parts),
            spans.extent,
            fixed,
        )
        if wanted.input:
            dx = _input_gradient(inputs, norm, count, planned, None, (group_parts, parts, dw, db))
            return Gradients(dx, dw, db)
    if parts is not None:
        merges.sum_columns(parts, planned.part_rows, dw, db, columns)
    return Gradients(dx, dw, db)


def rebuild(saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    """From the saved statistics, so that it does not depend on how forward was planned."""
    return apply(saved, weight, bias, norm)[0]


def moments(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    spans = _plan(x, norm, raw=True, split=True).spans
    mean, m2 = new_floats(x, spans.groups), new_floats(x, spans.groups)
    merges.merged_moments(x, spans, norm.eps, mean, m2, None)
    return mean, m2


def apply(source: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Saved]:
    return _apply(source, weight, bias, norm, _plan(source.values, norm, source.raw, split=True))


def sums(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dw, db = new_gradient(weight, wanted.weight), new_gradient(bias, wanted.bias)
    return _sums((dy, *saved[:4], weight, bias), dw, db, _plan(dy, norm, saved.raw, True, wanted[1:])), dw, db


def input_gradient(
    dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, sums: Tensor, count: int
) -> Tensor:
    return _input_gradient(
        (dy, *saved[:4], weight, bias), norm, count, _plan(dy, norm, saved.raw, True, (False, False)), sums
    )


def _apply(
    source: Saved,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    planned: _Planned,
    partials: Tensor | None = None,
) -> tuple[Tensor, Saved]:
    """With `partials`, it fills in the statistics of `source`."""
    y, saved = torch.empty_like(source.values, dtype=norm.out_dtype), new_saved(source, norm)
    tensors = (*source[:4], weight, bias, y, *kept_operands(saved, source), partials)
    scalars = (*planned.spans.extent, norm.eps)
    launch(split_kernels.group_apply, planned.plan.programs, tensors, scalars, planned.fixed)
    return y, saved


def _new_parts(dy: Tensor, planned: _Planned) -> Tensor | None:
    terms = planned.columns.terms
    return new_floats(dy, planned.part_rows * terms * planned.shape.lines) if terms else None


def _sums(inputs: tuple, dw: Tensor | None, db: Tensor | None, planned: _Planned) -> Tensor:
    """Fills in `dw` and `db`, and returns each group's sums."""
    dy, (_, plan, fixed, spans, columns, merge) = inputs[0], planned
    parts, group_parts = _new_parts(dy, planned), new_floats(dy, 2 * spans.partials)
    launch(
        split_kernels.group_partial_sums, plan.programs, (*inputs, parts, group_parts), spans.extent, fixed
    )
    totals, scalars = new_floats(dy, spans.groups, 2), (planned.part_rows, plan.splits, spans.groups)
    tensors = (parts, dw, db, group_parts, totals)
    launch(merge_kernels.merge_sums, spans.groups + columns.programs, tensors, scalars, merge)
    return totals


def _input_gradient(
    inputs: tuple,
    norm: Norm,
    count: int,
    planned: _Planned,
    totals: Tensor | None,
    unmerged: tuple = (None,) * 4,
) -> Tensor:
    """From `totals`, or from `unmerged`: the group partials, the partial dW and dB, and where those two go."""
    shape, plan, fixed, spans, columns, _ = planned
    dx = torch.empty_like(inputs[1], dtype=norm.in_dtype)
    summers = plans.ceil_div(columns.terms * shape.lines, FUSED_COLUMNS) if totals is None else 0
    scalars = (*spans.extent, summers, planned.part_rows, 1 / count)
    launch(
        split_kernels.group_input_gradient,
        summers + plan.programs,
        (*inputs, dx, totals, *unmerged),
        scalars,
        fixed,
    )
    return dx


def _plan(
    x: Tensor, norm: Norm, raw: bool, split: bool = False, summed: tuple[bool, ...] | None = None
) -> _Planned:
    """`summed` is whether dW and dB are wanted, and None in forward."""
    return _cached_plan(x.shape, x.is_contiguous(), norm, raw, split, summed, chip_of(x), Settings.tuning)


@functools.lru_cache(maxsize=1024)
def _cached_plan(
    size: torch.Size,
    contiguous: bool,
    norm: Norm,
    raw: bool,
    split: bool,
    summed: tuple[bool, bool] | None,
    chip: plans.Chip,
    tuning: plans.Tuning | None,
) -> _Planned:
    shape = geometry_of(size, contiguous, norm)
    tuning = tuning or tuning_for(shape, norm, chip)
    plan = (plan_split if split else plan_groups)(shape, norm.size, norm.itemsize, chip, tuning)
    spans, columns = (
        merges.spans_of(shape, norm.size, plan),
        merges.columns_of(shape.lines, *summed or (False, False), chip),
    )
    group, tile = shape.lines // norm.size, plan.tile
    if plan.resident:
        fields = {"tile_channels": plan.groups_per_tile * group, "slots": plan.groups_per_tile, "reach": 1}
    else:
        fields = {"slots": overlap(shape.lines, group, plan.tile.lines).slots, "merged": plan.merged}
        if norm.keep in LARGEST_CODE:
            tile = holding_blocks(tile, scale_block(shape.length))
        if summed is not None:
            tile = reading_two(tile, tuning)
    fixed = constants(
        tile,
        interleaved=shape.interleaved,
        activation=norm.activation or "none",
        raw=raw,
        **spans.fields | fields,
        **columns.fields | {"summed_columns": FUSED_COLUMNS},
        **storage_fields(tile, shape.length, norm),
    )
    return _Planned(
        shape, plan, fixed, spans, columns, constants(merges.MERGE_TILE, **spans.fields, **columns.fields)
    )
