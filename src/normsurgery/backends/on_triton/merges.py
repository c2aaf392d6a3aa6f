"""Launches of the stages that GroupNorm and the row norms share."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor

from normsurgery.backends import plans
from normsurgery.backends.contract import Geometry, new_floats
from normsurgery.backends.on_triton import merge_kernels, split_kernels
from normsurgery.backends.on_triton.constants import Constants, constants
from normsurgery.backends.on_triton.launch import launch
from normsurgery.backends.plans.groups import GroupPlan, overlap

MERGE_TILE = plans.Tile(1, 1, 1, 4)  # the merge kernels read only its warps


class Spans(NamedTuple):
    """What the launches of one split GroupNorm share."""

    programs: int
    extent: tuple[int, int, int]  # the kernels' `length`, `span_length` and `splits`
    groups: int  # in the whole batch
    partials: int  # for each term of the group partials
    fields: dict[str, Any]  # the constants that `slots` reads
    first_pass: Constants
    merge: Constants


class Columns(NamedTuple):
    """How partial dW and dB are added up."""

    terms: int  # how many of the two are wanted
    programs: int
    fields: dict[str, Any]  # the constants that `parameter_sums` reads
    merge: Constants


def spans_of(shape: Geometry, groups: int, plan: GroupPlan) -> Spans:
    group = shape.lines // groups
    met = overlap(shape.lines, group, plan.tile.lines)
    fields = {"channels": shape.lines, "group": group, "tile_channels": plan.tile.lines, "reach": met.reach}
    return Spans(
        plan.programs,
        (shape.length, plan.span, plan.splits),
        shape.samples * groups,
        shape.samples * groups * met.reach * plan.splits,
        fields,
        constants(plan.tile, interleaved=shape.interleaved, slots=met.slots, **fields),
        constants(MERGE_TILE, **fields),
    )


@functools.cache
def columns_of(parameters: int, dw: bool, db: bool, chip: plans.Chip) -> Columns:
    summed = plans.summed_columns((dw + db) * parameters, chip)
    fields = {"parameters": parameters, "sums_dw": int(dw), "sums_db": int(db), "summed_columns": summed}
    programs = plans.ceil_div((dw + db) * parameters, summed)
    return Columns(dw + db, programs, fields, constants(MERGE_TILE, **fields))


def partial_moments(x: Tensor, spans: Spans) -> Tensor:
    partials = new_floats(x, 3 * spans.partials)
    launch(split_kernels.group_partial_moments, spans.programs, (x, partials), spans.extent, spans.first_pass)
    return partials


def merged_moments(
    x: Tensor, spans: Spans, eps: float, mean: Tensor | None, m2: Tensor | None, rstd: Tensor | None
) -> None:
    """Fill in the statistics that are given. Without `mean`, `rstd` is that of an RMSNorm."""
    tensors = (partial_moments(x, spans), mean, m2, rstd)
    launch(merge_kernels.merge_moments, spans.groups, tensors, (spans.extent[2], eps), spans.merge)


def sum_columns(parts: Tensor, rows: int, dw: Tensor | None, db: Tensor | None, columns: Columns) -> None:
    launch(
        merge_kernels.merge_sums, columns.programs, (parts, dw, db, None, None), (rows, 0, 0), columns.merge
    )
