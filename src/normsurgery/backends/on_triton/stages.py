"""What the planners for GroupNorm and for the row norms share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton import JITFunction

from normsurgery.backends import plans
from normsurgery.backends.allocation import Allocator
from normsurgery.backends.on_triton import merge_kernels, split_kernels
from normsurgery.backends.on_triton.constants import Constants, constants, epilogue_fields
from normsurgery.backends.on_triton.launch import Blank, Launcher, Pointers
from normsurgery.backends.on_triton.program import Program, returning
from normsurgery.backends.plans.groups import GroupPlan, overlap
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec
from normsurgery.spec.formats import EIGHT_BIT, FORMATS
from normsurgery.spec.geometry import Geometry

MERGE_TILE = plans.Tile(1, 1, 1, 4)  # the merge kernels read only its warps
PER_SAMPLE_COLUMNS, MODULATED_COLUMNS = 64, 32
NO_SPANS = {"splits": 0, "channels": 0, "group": 0, "reach": 0}  # the scalars of a merge that has no groups


class Planner:
    """Subclasses have the stages of a backend. One of them runs once, on blanks, and what it does is the program."""

    def __init__(self, spec: Spec, device: torch.device, chip: plans.Chip, tuning: plans.Tuning) -> None:
        self.spec, self.device, self.chip, self.tuning = spec, device, chip, tuning
        self.new, self._gpu = Allocator(spec, self._allocate), device.index if device.type == "cuda" else None
        self._made: dict[Blank, tuple] = {}
        self._steps: list[tuple] = []
        rows = math.prod(spec.gate_shape[: -spec.row_dims])
        self._most_bytes = 4 * max(math.prod(spec.shape), rows * spec.gate_stride, rows * spec.shift_stride)

    def program(self, stage: str) -> Program:
        given = self._arguments(stage)
        returning(getattr(self, stage.partition("_of_")[0])(*given), self._steps)
        return Program(given, self._made, self._steps, self.device)

    def launch(
        self, kernel: JITFunction, programs: int, fixed: Constants, pointers: Pointers, **scalars: object
    ) -> None:
        scalars |= {
            "eps": self.spec.eps,
            "gate_stride": self.spec.gate_stride,
            "shift_stride": self.spec.shift_stride,
        }
        launcher = Launcher(kernel, self._gpu, programs, fixed, pointers, scalars)
        self._steps.append((launcher, launcher.operands, object()))

    def on_operators(self, function: Callable, operands: tuple, dtype: torch.dtype) -> Any:
        """Add a step of torch's, which returns a tensor of that dtype."""
        self._steps.append((lambda tensors: function(*tensors), operands, self._blank(dtype)))
        return self._steps[-1][-1]

    def scratch(self, *shape: int) -> Any:
        return self.new.maker(shape)()

    def _blank(self, dtype: torch.dtype | None) -> Any:
        return None if dtype is None else Blank(dtype, self._most_bytes)

    def _allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Blank:
        blank = self._blank(dtype)
        self._made[blank] = shape, strides, dtype
        return blank

    def _arguments(self, stage: str) -> tuple:
        spec, blank = self.spec, self._blank
        dtypes = spec.in_dtype, spec.residual_dtype, None, spec.shift_dtype, spec.gate_dtype, spec.add_dtype
        inputs = Inputs(*map(blank, dtypes))
        parameters = Parameters(blank(spec.weight_dtype), blank(spec.bias_dtype))
        if stage in ("forward", "moments"):
            return (inputs, parameters) if stage == "forward" else (inputs.x,)
        mean, rstd = None if spec.kind == "rmsnorm" else blank(torch.float32), blank(torch.float32)
        saved = Saved(inputs.x, None, mean, rstd, *parameters, inputs.gate, inputs.shift, inputs.add)
        if not (spec.keeps_input or stage == "apply"):
            scales = blank(spec.scale_dtype if spec.keep in EIGHT_BIT else None)
            saved = saved._replace(
                values=blank(FORMATS[spec.keep].stored_as), scales=scales, mean=None, add=None
            )
        if stage in ("apply", "rebuild"):
            return (saved,)
        saved, dy = saved if spec.backward_reads_shift else saved._replace(shift=None), blank(spec.out_dtype)
        if stage in ("sums", "input_gradient"):
            return (saved, dy) if stage == "sums" else (saved, dy, blank(torch.float32))
        return saved, Outputs(dy, blank(spec.in_dtype) if stage == "backward_of_both" else None)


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


def writing(y: Blank, saved: Saved, source: Saved) -> Pointers:
    """Return the pointers of a kernel that makes the output from `source`, and writes what backward keeps of it."""
    kept = {} if saved is source else {"kept_ptr": saved.values, "scale_ptr": saved.scales}
    return reading(source) | {"y_ptr": y} | kept


class Spans:
    """The first pass over groups that are split over programs, and the launch that merges their moments."""

    def __init__(self, planner: Planner, shape: Geometry, groups: int, plan: GroupPlan) -> None:
        self.planner, self.plan, self.interleaved = planner, plan, shape.interleaved
        group, lines = shape.lines // groups, plan.tile.lines
        met = overlap(shape.lines, group, lines)
        self.groups = shape.samples * groups
        self.partials = self.groups * met.reach * plan.splits  # for each term
        grouping = {"channels": shape.lines, "group": group}
        self.fields = {"tile_channels": lines, "slots": plan.slots} | (grouping if shape.interleaved else {})
        self.merge_scalars = grouping | {"splits": plan.splits, "reach": met.reach}
        self.scalars = self.merge_scalars | {"length": shape.length, "span_length": plan.span}

    def partial_moments(self, x: object, add: object = None) -> Blank:
        moments = self.planner.scratch(3 * self.partials)
        fixed = constants(self.plan.tile, interleaved=self.interleaved, **self.fields)
        pointers = {"x_ptr": x, "add_ptr": add, "moments_ptr": moments}
        self.planner.launch(
            split_kernels.group_partial_moments, self.plan.programs, fixed, pointers, **self.scalars
        )
        return moments

    def merge(self, moments: Blank, **results: object) -> None:
        fixed, pointers = constants(MERGE_TILE, tile_channels=self.plan.tile.lines), {"moments_ptr": moments}
        self.planner.launch(
            merge_kernels.merge_moments, self.groups, fixed, pointers | results, **self.merge_scalars
        )

    def fill_statistics(self, source: Saved) -> None:
        self.merge(
            self.partial_moments(source.values, source.add), mean_ptr=source.mean, rstd_ptr=source.rstd
        )


class Columns(NamedTuple):
    """Partial dW and dB, and how they are added up."""

    pointers: Pointers  # of `parameter_sums.sum_columns`
    width: int  # of the columns, of which each program takes a few
    sets: int  # of sums
    scalars: dict[str, int]
    fields: dict[str, Any]  # the constants that `parameter_sums` reads

    @property
    def parts(self) -> Blank | None:
        return self.pointers["parts_ptr"]

    def programs(self, columns_each: int) -> int:
        return 0 if self.parts is None else self.sets * plans.ceil_div(self.width, columns_each)


def plan_columns(planner: Planner, rows: int, saved: Saved, new: Gradients) -> Columns:
    """Plan the partial dW and dB, with that many rows in the whole batch."""
    spec = planner.spec
    samples, parameters = spec.parameter_sets, math.prod(spec.parameter_shape) // spec.parameter_sets
    pointers = {"dw_ptr": new.weight, "db_ptr": new.bias}
    dw, db = int(new.weight is not None), int(new.bias is not None)
    sets, width = samples, (dw + db) * parameters
    # A sample has few partial rows, so a program takes many columns, whatever the batch.
    summed = PER_SAMPLE_COLUMNS if spec.has_parameter_sets else plans.SUMMED_COLUMNS
    fields: dict[str, Any] = {"per_sample": spec.has_parameter_sets}
    if spec.modulates:
        samples, width, summed = spec.shape[0], parameters, MODULATED_COLUMNS
        sets = samples + (dw or db)
        dw = db = int(any(each is not None for each in (new.weight, new.bias, new.gate, new.shift)))
        pointers |= {"dgate_ptr": new.gate, "dshift_ptr": new.shift}
        pointers |= {"weight_ptr": saved.weight, "bias_ptr": saved.bias, "gate_ptr": saved.gate}
        fields = {name: epilogue_fields(spec)[name] for name in ("modulates", "scale_offset")}
        fields["unit_offset"] = spec.unit_offset
    pointers["parts_ptr"] = planner.scratch(rows * (dw + db) * parameters) if dw or db else None
    scalars = {"part_rows": rows // samples, "part_samples": samples, "parameters": parameters}
    return Columns(
        pointers, width, sets, scalars, fields | {"sums_dw": dw, "sums_db": db, "summed_columns": summed}
    )


def merge_sums(planner: Planner, columns: Columns, spans: Spans | None = None, **of_groups: object) -> None:
    """Add up dW and dB; with `spans` and their pointers, also the sums of each group."""
    groups, scalars = (spans.groups, spans.merge_scalars) if spans else (0, NO_SPANS)
    fixed = constants(MERGE_TILE, tile_channels=spans.plan.tile.lines if spans else 0, **columns.fields)
    if programs := groups + columns.programs(columns.fields["summed_columns"]):
        pointers = columns.pointers | of_groups
        planner.launch(
            merge_kernels.merge_sums, programs, fixed, pointers, groups=groups, **columns.scalars, **scalars
        )


def merge_added(planner: Planner, parts: Blank, rows: int, gradient: Blank) -> None:
    """Add up the gradient of a GroupNorm's `add`, of which a kernel has written that many rows for each sample."""
    samples, channels = planner.spec.shape[:2]
    scalars = {"part_rows": rows, "part_samples": samples, "parameters": channels}
    fields = {"sums_dw": 1, "summed_columns": PER_SAMPLE_COLUMNS, "per_sample": True}
    merge_sums(planner, Columns({"parts_ptr": parts, "dw_ptr": gradient}, channels, samples, scalars, fields))
