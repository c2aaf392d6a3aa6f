"""What the Triton backends for GroupNorm and for the row norms share."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import JITFunction

from normsurgery.backends import plans
from normsurgery.backends.allocation import Allocator, Maker, nothing
from normsurgery.backends.on_triton import merge_kernels, split_kernels
from normsurgery.backends.on_triton.constants import Constants, constants
from normsurgery.backends.on_triton.launch import Launcher, Pointers
from normsurgery.backends.on_triton.rehearsal import launches_of_call
from normsurgery.backends.plans.groups import GroupPlan, overlap
from normsurgery.spec import Saved, Spec
from normsurgery.spec.geometry import Geometry

MERGE_TILE = plans.Tile(1, 1, 1, 4)  # the merge kernels read only its warps
PER_SAMPLE_COLUMNS = 64
NO_SPANS = {"splits": 0, "channels": 0, "group": 0, "reach": 0}  # the scalars of a merge that has no groups


class OnTriton:
    """Subclasses plan each stage when it is first used, and keep it."""

    takes_any_backward = False

    def __init__(self, spec: Spec, device: torch.device, chip: plans.Chip, tuning: plans.Tuning) -> None:
        self.spec, self.device, self.chip, self.tuning = spec, device, chip, tuning
        self.new = Allocator.on(spec, device)

    def launcher(self, kernel: JITFunction, programs: int, fixed: Constants, **scalars: object) -> Launcher:
        launcher = Launcher(kernel, self.device, programs, fixed, **scalars)
        launcher.foresee = functools.partial(launches_of_call, self)
        return launcher


def reading(saved: Saved) -> Pointers:
    """Return the pointers of a kernel that reads what was saved."""
    return {
        "values_ptr": saved.values,
        "values_scale_ptr": saved.scales,
        "mean_ptr": saved.mean,
        "rstd_ptr": saved.rstd,
        "weight_ptr": saved.weight,
        "bias_ptr": saved.bias,
        "gate_ptr": saved.gate,
        "shift_ptr": saved.shift,
        "add_ptr": saved.add,
    }


def writing(y: Tensor, saved: Saved, source: Saved) -> Pointers:
    """Return the pointers of a kernel that makes the output from `source`, and writes what backward keeps of it."""
    pointers = reading(source)
    pointers["y_ptr"] = y
    if saved is not source:
        pointers["kept_ptr"], pointers["scale_ptr"] = saved.values, saved.scales
    return pointers


class Spans:
    """The first pass over groups that are split over programs, and the launch that merges their moments."""

    def __init__(self, backend: OnTriton, shape: Geometry, groups: int, plan: GroupPlan) -> None:
        group, lines = shape.lines // groups, plan.tile.lines
        met = overlap(shape.lines, group, lines)
        self.groups = shape.samples * groups
        self.partials = self.groups * met.reach * plan.splits  # for each term
        grouping = {"channels": shape.lines, "group": group}
        self.fields = {"tile_channels": lines, "slots": met.slots} | (grouping if shape.interleaved else {})
        self.scalars = {"length": shape.length, "span_length": plan.span, "splits": plan.splits}
        self.scalars |= grouping | {"reach": met.reach}
        self.merge_scalars = {name: self.scalars[name] for name in NO_SPANS}
        fixed = constants(plan.tile, interleaved=shape.interleaved, **self.fields)
        self._new_moments = backend.new.maker([3 * self.partials])
        self._first_pass = backend.launcher(
            split_kernels.group_partial_moments, plan.programs, fixed, **self.scalars
        )
        self.merge = backend.launcher(
            merge_kernels.merge_moments,
            self.groups,
            constants(MERGE_TILE, tile_channels=lines),
            **self.merge_scalars,
            eps=backend.spec.eps,
        )

    def partial_moments(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        moments = self._new_moments()
        self._first_pass.start({"x_ptr": x, "add_ptr": add, "moments_ptr": moments})
        return moments

    def fill_statistics(self, source: Saved) -> None:
        moments = self.partial_moments(source.values, source.add)
        self.merge.start({"moments_ptr": moments, "mean_ptr": source.mean, "rstd_ptr": source.rstd})


class Columns(NamedTuple):
    """Partial dW and dB, and how they are added up."""

    new_parts: Maker
    width: int  # of a row of partials, which holds those of the two that are wanted
    samples: int  # that have sums of their own
    rows: int  # for each of those samples
    fields: dict[str, Any]  # the constants that `parameter_sums` reads

    def programs(self, columns_each: int) -> int:
        return self.samples * plans.ceil_div(self.width, columns_each)


def plan_columns(backend: OnTriton, rows: int) -> Columns:
    """Plan the partial dW and dB, with that many rows in the whole batch."""
    spec = backend.spec
    samples, has_sets = spec.parameter_sets, spec.has_parameter_sets
    parameters = math.prod(spec.parameter_shape) // samples
    dw, db = int("weight" in spec.wanted), int("bias" in spec.wanted)
    width = (dw + db) * parameters
    # A sample has few partial rows, so a program takes many columns, whatever the batch.
    summed = PER_SAMPLE_COLUMNS if has_sets else plans.summed_columns(width, backend.chip)
    fields = {"parameters": parameters, "sums_dw": dw, "sums_db": db, "summed_columns": summed}
    new_parts = backend.new.maker([rows * width]) if width else nothing
    return Columns(new_parts, width, samples, rows // samples, fields | {"per_sample": has_sets})


def merging_sums(backend: OnTriton, columns: Columns, spans: Spans | None = None) -> Launcher:
    """Return the launch that adds up dW and dB; with `spans`, also the sums of each group."""
    groups, scalars = (spans.groups, spans.merge_scalars) if spans else (0, NO_SPANS)
    fields = {"tile_channels": spans.fields["tile_channels"]} if spans else {}
    return backend.launcher(
        merge_kernels.merge_sums,
        groups + columns.programs(columns.fields["summed_columns"]),
        constants(MERGE_TILE, **fields, **columns.fields | {"parameters": 0}),
        part_rows=columns.rows,
        parameters=columns.fields["parameters"],
        groups=groups,
        **scalars,
    )


class AddedGradient:
    """The gradient of a GroupNorm's `add`, of which the kernels write that many rows for each sample."""

    def __init__(self, backend: OnTriton, rows: int) -> None:
        samples, channels = backend.spec.shape[:2]
        self._is_in_parts = rows > 1 and "add" in backend.spec.wanted
        fields = {
            "parameters": channels,
            "sums_dw": 1,
            "summed_columns": PER_SAMPLE_COLUMNS,
            "per_sample": True,
        }
        self._new_parts = backend.new.maker([samples * rows * channels])
        self._merge = merging_sums(backend, Columns(self._new_parts, channels, samples, rows, fields))

    def fill(self, gradient: Tensor | None, kernel: Launcher, pointers: Pointers) -> None:
        """Start the kernel that makes dx, and add up its rows if there are several."""
        pointers["add_parts_ptr"] = parts = self._new_parts() if self._is_in_parts else gradient
        kernel.start(pointers)
        if self._is_in_parts:
            self._merge.start({"parts_ptr": parts, "dw_ptr": gradient})
