"""Launches of the stages that GroupNorm and the row norms share."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from normsurgery.backends import plans
from normsurgery.backends.contract import new_floats
from normsurgery.backends.on_triton import merge_kernels, split_kernels
from normsurgery.backends.on_triton.constants import Constants, constants
from normsurgery.backends.on_triton.launch import launch
from normsurgery.backends.plans.groups import GroupPlan, overlap
from normsurgery.spec import Operands, Spec
from normsurgery.spec.geometry import Geometry

MERGE_TILE = plans.Tile(1, 1, 1, 4)  # the merge kernels read only its warps
PER_SAMPLE_COLUMNS = 64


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

    width: int  # in a row, which holds those of the two that are wanted
    programs: int
    fields: dict[str, Any]  # the constants that `parameter_sums` reads
    merge: Constants
    samples: int  # that have sums of their own

    def programs_of(self, columns: int) -> int:
        """With that many columns for each."""
        return self.samples * plans.ceil_div(self.width, columns)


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


def columns_of(spec: Spec, parameters: int, wanted: Operands, chip: plans.Chip) -> Columns:
    dw, db = bool(wanted.weight), bool(wanted.bias)
    width, samples = (dw + db) * parameters, spec.shape[0] if spec.per_sample else 1
    # A sample has few partial rows, so a program takes many columns, whatever the batch.
    summed = PER_SAMPLE_COLUMNS if spec.per_sample else plans.summed_columns(width, chip)
    fields = {"parameters": parameters, "sums_dw": int(dw), "sums_db": int(db), "summed_columns": summed}
    fields["per_sample"] = spec.per_sample
    return Columns(
        width, samples * plans.ceil_div(width, summed), fields, constants(MERGE_TILE, **fields), samples
    )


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


def new_parts(like: Tensor, rows: int, columns: Columns) -> Tensor | None:
    return new_floats(like, rows * columns.width) if columns.width else None


def sum_columns(parts: Tensor | None, rows: int, found: Operands, columns: Columns) -> None:
    """Fill in dW and dB."""
    if parts is not None:
        tensors = (parts, found.weight, found.bias, None, None)
        launch(
            merge_kernels.merge_sums,
            columns.programs,
            tensors,
            (rows // columns.samples, 0, 0),
            columns.merge,
        )
