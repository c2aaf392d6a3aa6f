"""GroupNorm on the Triton kernels: an implementation of `contract.GroupStages`."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.backends import plans
from normsurgery.backends.contract import new_floats, new_gradients, new_saved, new_source
from normsurgery.backends.on_triton import group_kernels, merge_kernels, merges, split_kernels
from normsurgery.backends.on_triton.constants import (
    Constants,
    constants,
    epilogue_fields,
    storage_fields,
    supports,
)
from normsurgery.backends.on_triton.launch import Settings, chip_of, kept_operands, launch
from normsurgery.backends.on_triton.tuned import tuning_for
from normsurgery.backends.plans.groups import GroupPlan, holding_blocks, plan_groups, plan_split, reading_two
from normsurgery.spec import Operands, Saved, Spec
from normsurgery.spec.formats import EIGHT_BIT, scale_block

__all__ = ["apply", "backward", "forward", "input_gradient", "moments", "rebuild", "sums", "supports"]

# Columns for each program that adds up dW and dB beside the second pass, which keeps the SMs busy anyway.
FUSED_COLUMNS, FUSED_COLUMNS_PER_SAMPLE = 32, 256
_DX_ALONE = Operands(True)


class _Planned(NamedTuple):
    plan: GroupPlan
    fixed: Constants
    spans: merges.Spans
    columns: merges.Columns
    part_rows: int  # of partial dW and dB
    group_size: int  # in elements
    merge: Constants  # of the launch that adds up both columns and groups


def forward(spec: Spec, operands: Operands) -> tuple[Tensor, Saved]:
    x = operands.x
    planned, source = _plan(spec, True, False, None, chip_of(x), Settings.tuning), new_source(spec, x)
    plan, fixed, spans = planned[:3]
    if plan.merges_itself:
        return _apply(spec, operands, source, planned, merges.partial_moments(x, spans))
    if not plan.resident:
        merges.merged_moments(x, spans, spec.eps, source.mean, None, source.rstd)
        return _apply(spec, operands, source, planned)
    y, saved = torch.empty_like(x, dtype=spec.out_dtype), new_saved(spec, source)
    tensors = (*operands, y, *kept_operands(saved, source), source.mean, source.rstd)
    launch(group_kernels.group_forward, plan.programs, tensors, (plan.span, spec.eps), fixed)
    return y, saved


def backward(spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands) -> Operands:
    planned = _plan(spec, saved.raw, False, wanted, chip_of(dy), Settings.tuning)
    plan, fixed, _, columns, part_rows, count, _ = planned
    inputs, found = (dy, *saved[:4], *operands[1:]), new_gradients(spec, operands, saved, wanted)
    if plan.resident:
        parts = merges.new_parts(dy, part_rows, columns)
        launch(group_kernels.group_backward, plan.programs, (*inputs, found.x, parts), (plan.span,), fixed)
        merges.sum_columns(parts, part_rows, found, columns)
    elif not wanted.x:
        merges.sum_columns(_partial_sums(inputs, planned, False)[0], part_rows, found, columns)
    elif plan.merges_itself:
        parts, group_parts = _partial_sums(inputs, planned, True)
        summers = columns.programs_of(fixed.fields.summed_columns)
        _input_gradient(
            (*inputs, found.x, None, group_parts, parts, found.weight, found.bias), planned, count, summers
        )
    else:
        _input_gradient((*inputs, found.x, _sums(inputs, found, planned), *[None] * 4), planned, count)
    return found


def rebuild(spec: Spec, operands: Operands, saved: Saved) -> Tensor:
    """From the saved statistics, so that it does not depend on how forward was planned."""
    return apply(spec, operands, saved)[0]


def moments(spec: Spec, x: Tensor) -> tuple[Tensor, Tensor]:
    mean, m2 = new_floats(x, spec.statistics), new_floats(x, spec.statistics)
    merges.merged_moments(
        x, _plan(spec, True, True, None, chip_of(x), Settings.tuning).spans, spec.eps, mean, m2, None
    )
    return mean, m2


def apply(spec: Spec, operands: Operands, source: Saved) -> tuple[Tensor, Saved]:
    return _apply(
        spec, operands, source, _plan(spec, source.raw, True, None, chip_of(source.values), Settings.tuning)
    )


def sums(
    spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands
) -> tuple[Tensor, Operands]:
    found = new_gradients(spec, operands, saved, wanted._replace(x=False))
    planned = _plan(spec, saved.raw, True, wanted, chip_of(dy), Settings.tuning)
    return _sums((dy, *saved[:4], *operands[1:]), found, planned), found


def input_gradient(
    spec: Spec, operands: Operands, saved: Saved, dy: Tensor, sums: Tensor, count: int
) -> Tensor:
    dx = new_gradients(spec, operands, saved, _DX_ALONE).x
    planned = _plan(spec, saved.raw, True, _DX_ALONE, chip_of(dy), Settings.tuning)
    _input_gradient((dy, *saved[:4], *operands[1:], dx, sums, *[None] * 4), planned, count)
    return dx


def _apply(
    spec: Spec, operands: Operands, source: Saved, planned: _Planned, partials: Tensor | None = None
) -> tuple[Tensor, Saved]:
    """With `partials`, it fills in the statistics of `source`."""
    y, saved = torch.empty_like(source.values, dtype=spec.out_dtype), new_saved(spec, source)
    tensors = (*source[:4], *operands[1:], y, *kept_operands(saved, source), partials)
    launch(
        split_kernels.group_apply,
        planned.plan.programs,
        tensors,
        (*planned.spans.extent, spec.eps),
        planned.fixed,
    )
    return y, saved


def _partial_sums(inputs: tuple, planned: _Planned, for_dx: bool) -> tuple[Tensor | None, Tensor | None]:
    """The partial dW and dB, and the group partials."""
    plan, fixed, spans, columns, part_rows, _, _ = planned
    found = (
        merges.new_parts(inputs[0], part_rows, columns),
        new_floats(inputs[0], 2 * spans.partials) if for_dx else None,
    )
    launch(split_kernels.group_partial_sums, plan.programs, (*inputs, *found), spans.extent, fixed)
    return found


def _sums(inputs: tuple, found: Operands, planned: _Planned) -> Tensor:
    """Fills in dW and dB, and returns each group's sums."""
    plan, _, spans, columns, part_rows, _, merge = planned
    (parts, group_parts), totals = (
        _partial_sums(inputs, planned, True),
        new_floats(inputs[0], spans.groups, 2),
    )
    tensors, scalars = (
        (parts, found.weight, found.bias, group_parts, totals),
        (part_rows // columns.samples, plan.splits, spans.groups),
    )
    launch(merge_kernels.merge_sums, spans.groups + columns.programs, tensors, scalars, merge)
    return totals


def _input_gradient(tensors: tuple, planned: _Planned, count: int, summers: int = 0) -> None:
    scalars = (*planned.spans.extent, summers, planned.part_rows // planned.columns.samples, 1 / count)
    launch(
        split_kernels.group_input_gradient, summers + planned.plan.programs, tensors, scalars, planned.fixed
    )


@functools.lru_cache(maxsize=1024)
def _plan(
    spec: Spec, raw: bool, split: bool, wanted: Operands | None, chip: plans.Chip, tuning: plans.Tuning | None
) -> _Planned:
    """`wanted` is None in forward."""
    shape, tuning = spec.geometry, tuning or tuning_for(spec, chip)
    plan = (plan_split if split else plan_groups)(shape, spec.size, spec.itemsize, chip, tuning)
    spans, columns = (
        merges.spans_of(shape, spec.size, plan),
        merges.columns_of(spec, shape.lines, wanted or _DX_ALONE, chip),
    )
    group, tile = shape.lines // spec.size, plan.tile
    if plan.resident:
        fields = {"tile_channels": plan.groups_per_tile * group, "slots": plan.groups_per_tile, "reach": 1}
    else:
        fields = {"slots": spans.first_pass.fields.slots, "merged": plan.merged}
        if spec.keep in EIGHT_BIT:
            tile = holding_blocks(tile, scale_block(shape.length))
        if wanted is not None:
            tile = reading_two(tile, tuning)
    fixed = constants(
        tile,
        interleaved=shape.interleaved,
        raw=raw,
        **spans.fields | fields,
        **columns.fields
        | epilogue_fields(spec)
        | {"summed_columns": FUSED_COLUMNS_PER_SAMPLE if spec.per_sample else FUSED_COLUMNS},
        **storage_fields(spec, tile),
    )
    merge = constants(merges.MERGE_TILE, **spans.fields, **columns.fields)
    return _Planned(plan, fixed, spans, columns, shape.samples * plan.sum_rows, group * shape.length, merge)
