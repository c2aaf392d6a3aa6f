"""Launches of the stages that GroupNorm and the row norms share."""

from __future__ import annotations

import functools

from torch import Tensor

from normsurgery.backends import plans
from normsurgery.backends.contract import Geometry, new_floats
from normsurgery.backends.on_triton import group_kernels, merge_kernels
from normsurgery.backends.on_triton.launch import Constants, Settings, chip_of, constants, launch


def split_moments(
    x: Tensor,
    shape: Geometry,
    groups: int,
    itemsize: int,
    eps: float,
    *,
    mean: Tensor | None,
    m2: Tensor | None = None,
    rstd: Tensor | None = None,
) -> None:
    """Fill in the statistics that are given. Without `mean`, `rstd` is that of an RMSNorm."""
    plan, partial, merge = _plan_moments(shape, groups, itemsize, chip_of(x), Settings.tuning)
    parts = new_floats(x, shape.samples * plan.splits * 2 * shape.lines)
    extent = (shape.length, plan.span)
    launch(group_kernels.group_partial_moments, plan.programs, (x, parts), extent, partial)
    launch(
        merge_kernels.merge_moments, shape.samples * groups, (parts, mean, m2, rstd), (*extent, eps), merge
    )


@functools.lru_cache(maxsize=1024)
def _plan_moments(
    shape: Geometry, groups: int, itemsize: int, chip: plans.Chip, tuning: plans.Tuning
) -> tuple[plans.GroupPlan, Constants, Constants]:
    plan = plans.plan_split(shape, groups, itemsize, chip, tuning)
    partial = constants(plan.tile, interleaved=shape.interleaved, channels=shape.lines)
    snap = plan.tile.vector if plan.tile.snapped else 1
    tile = plans.plan_column_sums(shape.lines, chip)
    return plan, partial, constants(tile, channels=shape.lines, group=shape.lines // groups, snap=snap)


def merge_sums(
    parts: Tensor,
    dw: Tensor | None,
    db: Tensor | None,
    weight: Tensor | None = None,
    sums: Tensor | None = None,
    splits: int = 1,
    groups: int = 0,
) -> None:
    """Add `parts` up into `dw` and `db`, and into `sums` for each of `groups` groups of `splits` rows."""
    rows, terms, columns = parts.shape
    group = columns * rows // (splits * groups) if groups else 1
    fixed, tiles = _plan_merge(columns, terms, group, chip_of(parts))
    programs = groups if dw is None and db is None else groups + tiles
    launch(merge_kernels.merge_sums, programs, (parts, weight, sums, dw, db), (rows, splits, groups), fixed)


@functools.cache
def _plan_merge(columns: int, terms: int, group: int, chip: plans.Chip) -> tuple[Constants, int]:
    tile = plans.plan_column_sums(columns, chip)
    return constants(tile, channels=columns, terms=terms, group=group), plans.ceil_div(columns, tile.steps)
