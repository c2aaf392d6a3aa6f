"""GroupNorm on the Triton kernels, whole and in the stages of `contract.GroupStages`."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from normsurgery.backends.allocation import Maker
from normsurgery.backends.on_triton import group_kernels, split_kernels
from normsurgery.backends.on_triton.constants import Constants, constants, epilogue_fields, storage_fields
from normsurgery.backends.on_triton.launch import Launcher, Pointers
from normsurgery.backends.on_triton.stages import (
    AddedGradient,
    OnTriton,
    Spans,
    merging_sums,
    plan_columns,
    reading,
    writing,
)
from normsurgery.backends.plans import Tile
from normsurgery.backends.plans.groups import GroupPlan, holding_blocks, plan_on_chip, plan_split, reading_two
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved
from normsurgery.spec.formats import EIGHT_BIT, scale_block

# Columns for each program that adds up dW and dB beside the second pass, which keeps the SMs busy anyway.
FUSED_COLUMNS, FUSED_COLUMNS_PER_SAMPLE = 32, 256


class _BackwardOnChip(NamedTuple):
    new_parts: Maker
    kernel: Launcher
    merge: Launcher
    added: AddedGradient


class _SplitBackward(NamedTuple):
    new_parts: Maker
    new_group_parts: Maker
    new_sums: Maker
    first_pass: Launcher
    merge_columns: Launcher
    merge_all: Launcher
    merging_second_pass: Launcher  # from the partials; it also adds up dW and dB
    second_pass: Launcher  # from merged sums
    second_pass_of_means: Launcher
    added: AddedGradient


class Groups(OnTriton):
    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        source = self.new.source(inputs.x, inputs, parameters)
        if self._forward_on_chip is not None:
            y, saved = self.new.y(), self.new.saved(source)
            self._forward_on_chip.start(writing(y, saved, source) | {"x_ptr": inputs.x})
        elif self._split.merges_itself:
            y, saved = self.apply(source, self._spans.partial_moments(inputs.x, inputs.add))
        else:
            self._spans.fill_statistics(source)
            y, saved = self.apply(source)
        return Outputs(y), saved

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        pointers, new = reading(saved), self.new.gradients()
        pointers["dy_ptr"], pointers["dx_ptr"] = arriving.y, new.x
        pointers["dw_ptr"], pointers["db_ptr"] = new.weight, new.bias
        if (on_chip := self._backward_on_chip) is not None:
            pointers["parts_ptr"] = parts = on_chip.new_parts()
            on_chip.added.fill(new.add, on_chip.kernel, pointers)
            if parts is not None:
                on_chip.merge.start(pointers)
            return new
        planned = self._split_backward
        if not new.needs_sums:
            pointers["parts_ptr"] = planned.new_parts()
            planned.first_pass.start(pointers)
            planned.merge_columns.start(pointers)
        elif self._split.merges_itself:
            planned.added.fill(new.add, planned.merging_second_pass, self._with_partial_sums(pointers))
        else:
            sums = self._merged_sums(pointers)
            planned.added.fill(
                new.add, planned.second_pass, _for_input_gradient(saved, arriving.y, sums, new.x)
            )
        return new

    def rebuild(self, saved: Saved) -> Tensor:
        """Rebuild it from the saved statistics, so that it does not depend on how forward was planned."""
        y = self.new.y()
        self._rebuild.start(writing(y, saved, saved))
        return y

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, m2 = self.new.mean(), self.new.mean()
        moments = self._spans.partial_moments(x)
        self._spans.merge.start({"moments_ptr": moments, "mean_ptr": mean, "m2_ptr": m2})
        return mean, m2

    def apply(self, source: Saved, moments: Tensor | None = None) -> tuple[Tensor, Saved]:
        """With partial `moments`, it fills in the statistics of `source`."""
        y, saved = self.new.y(), self.new.saved(source)
        self._apply.start(writing(y, saved, source) | {"moments_ptr": moments})
        return y, saved

    def sums(self, saved: Saved, dy: Tensor) -> tuple[Tensor, Gradients]:
        new = Gradients(None, self.new.dw(), self.new.db())
        pointers = reading(saved) | {"dy_ptr": dy, "dw_ptr": new.weight, "db_ptr": new.bias}
        return self._merged_sums(pointers), new

    def input_gradient(self, saved: Saved, dy: Tensor, means: Tensor) -> Tensor:
        dx = self.new.like_input()
        self._split_backward.second_pass_of_means.start(_for_input_gradient(saved, dy, means, dx))
        return dx

    def _with_partial_sums(self, pointers: Pointers) -> Pointers:
        planned = self._split_backward
        pointers = pointers | {"parts_ptr": planned.new_parts(), "group_parts_ptr": planned.new_group_parts()}
        planned.first_pass.start(pointers)
        return pointers

    def _merged_sums(self, pointers: Pointers) -> Tensor:
        """Fills in dW and dB, and returns each group's sums."""
        sums = self._split_backward.new_sums()
        self._split_backward.merge_all.start(self._with_partial_sums(pointers) | {"sums_ptr": sums})
        return sums

    @cached_property
    def _forward_on_chip(self) -> Launcher | None:
        if (plan := self._plan_on_chip(self.spec.in_dtype.itemsize)) is None:
            return None
        fixed = self._on_chip_constants(plan, True)
        return self.launcher(
            group_kernels.group_forward, plan.programs, fixed, length=plan.span, eps=self.spec.eps
        )

    @cached_property
    def _backward_on_chip(self) -> _BackwardOnChip | None:
        if (plan := self._plan_on_chip(self.spec.backward_reads)) is None:
            return None
        columns = plan_columns(self, self.spec.shape[0] * plan.sum_rows)
        fixed = self._on_chip_constants(plan, self.spec.keeps_input, **columns.fields | {"summed_columns": 0})
        kernel = self.launcher(group_kernels.group_backward, plan.programs, fixed, length=plan.span)
        return _BackwardOnChip(
            columns.new_parts, kernel, merging_sums(self, columns), AddedGradient(self, plan.sum_rows)
        )

    def _plan_on_chip(self, read_bytes: int) -> GroupPlan | None:
        spec = self.spec
        return plan_on_chip(spec.geometry, spec.size, spec.itemsize, read_bytes, self.chip, self.tuning)

    def _on_chip_constants(self, plan: GroupPlan, raw: bool, **fields: object) -> Constants:
        channels, slots = self.spec.shape[1], plan.groups_per_tile
        group = channels // self.spec.size
        fields |= {"channels": channels, "group": group, "tile_channels": slots * group, "slots": slots}
        return self._constants(plan.tile, raw, **fields)

    @cached_property
    def _split(self) -> GroupPlan:
        """Groups that fit on chip take this plan too, for a rebuild and for the stages."""
        return plan_split(self.spec.geometry, self.spec.size, self.spec.itemsize, self.chip, self.tuning)

    @cached_property
    def _spans(self) -> Spans:
        return Spans(self, self.spec.geometry, self.spec.size, self._split)

    @cached_property
    def _apply(self) -> Launcher:
        return self._applying(True)

    @cached_property
    def _rebuild(self) -> Launcher:
        return self._applying(self.spec.keeps_input)

    def _applying(self, raw: bool) -> Launcher:
        fixed, scalars = (
            self._split_constants(self._split_tile(), raw, evicts=self.tuning.evicts),
            self._spans.scalars,
        )
        return self.launcher(
            split_kernels.group_apply, self._split.programs, fixed, **scalars, eps=self.spec.eps
        )

    @cached_property
    def _split_backward(self) -> _SplitBackward:
        spec, shape, plan, spans = self.spec, self.spec.geometry, self._split, self._spans
        columns = plan_columns(self, shape.samples * plan.sum_rows)
        fused_columns = FUSED_COLUMNS_PER_SAMPLE if spec.per_sample else FUSED_COLUMNS
        tile, fields = (
            reading_two(self._split_tile(), self.tuning),
            columns.fields | {"summed_columns": fused_columns, "parameters": 0},
        )
        fixed = self._split_constants(tile, spec.keeps_input, **fields)
        last_read = self._split_constants(tile, spec.keeps_input, evicts=self.tuning.evicts, **fields)
        share = spec.size / shape.lines / shape.length

        def second_pass(summers: int, share: float) -> Launcher:
            scalars = {"summers": summers, "part_rows": columns.rows, "share": share, **spans.scalars}
            return self.launcher(
                split_kernels.group_input_gradient, summers + plan.programs, last_read, **scalars
            )

        return _SplitBackward(
            new_parts=columns.new_parts,
            new_group_parts=self.new.maker([2 * spans.partials]),
            new_sums=self.new.maker([spans.groups, 2]),
            first_pass=self.launcher(split_kernels.group_partial_sums, plan.programs, fixed, **spans.scalars),
            merge_columns=merging_sums(self, columns),
            merge_all=merging_sums(self, columns, spans),
            merging_second_pass=second_pass(columns.programs(fused_columns), share),
            second_pass=second_pass(0, share),
            second_pass_of_means=second_pass(0, 1.0),
            added=AddedGradient(self, plan.sum_rows),
        )

    def _split_tile(self) -> Tile:
        tile = self._split.tile
        return (
            holding_blocks(tile, scale_block(self.spec.geometry.length))
            if self.spec.keep in EIGHT_BIT
            else tile
        )

    def _split_constants(self, tile: Tile, raw: bool, **fields: object) -> Constants:
        return self._constants(tile, raw, merged=self._split.merged, **self._spans.fields, **fields)

    def _constants(self, tile: Tile, raw: bool, **fields: object) -> Constants:
        spec = self.spec
        fields |= epilogue_fields(spec) | storage_fields(spec, tile)
        adds = raw and spec.add_dtype is not None
        return constants(tile, interleaved=spec.geometry.interleaved, raw=raw, adds=adds, **fields)


def _for_input_gradient(saved: Saved, dy: Tensor, sums: Tensor, dx: Tensor | None) -> Pointers:
    """Return the pointers of a second pass that has nothing left to merge."""
    return reading(saved) | {"dy_ptr": dy, "sums_ptr": sums, "dx_ptr": dx}
