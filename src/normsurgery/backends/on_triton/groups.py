"""The launches of GroupNorm, whole and in the stages of `contract.GroupStages`."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from normsurgery.backends.on_triton import group_kernels, split_kernels
from normsurgery.backends.on_triton.constants import Constants, constants, epilogue_fields, storage_fields
from normsurgery.backends.on_triton.launch import Blank, Pointers
from normsurgery.backends.on_triton.stages import (
    Columns,
    Planner,
    Spans,
    merge_added,
    merge_sums,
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


class Groups(Planner):
    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        source = self.new.source(inputs.x, inputs, parameters)
        if (plan := self._on_chip) is not None:
            y, saved = self.new.y(), self.new.saved(source)
            fixed, pointers = (
                self._on_chip_constants(plan, True),
                writing(y, saved, source) | {"x_ptr": inputs.x},
            )
            self.launch(group_kernels.group_forward, plan.programs, fixed, pointers, length=plan.span)
        elif self._split.merges_itself:
            y, saved = self.apply(source, self._spans.partial_moments(inputs.x, inputs.add))
        else:
            self._spans.fill_statistics(source)
            y, saved = self.apply(source)
        return Outputs(y), saved

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        spec, plan, new = self.spec, self._on_chip or self._split, self.new.gradients()
        columns = plan_columns(self, spec.shape[0] * plan.sum_rows, saved, new)
        adds_in_parts = new.add is not None and (plan.sum_rows > 1 or not plan.resident)
        add_parts = self.scratch(spec.shape[0] * plan.sum_rows * spec.shape[1]) if adds_in_parts else new.add
        pointers = reading(saved) | {"dy_ptr": arriving.y, "dx_ptr": new.x, "add_parts_ptr": add_parts}
        if plan.resident:
            fixed = self._on_chip_constants(plan, spec.keeps_input, **columns.fields | {"summed_columns": 0})
            self.launch(
                group_kernels.group_backward,
                plan.programs,
                fixed,
                pointers | columns.pointers,
                length=plan.span,
            )
            merge_sums(self, columns)
        elif not spec.needs_sums:
            self._first_pass(pointers, columns, None)
            merge_sums(self, columns)
        elif plan.merges_itself:
            group_parts = self._first_pass(pointers, columns, self.scratch(2 * self._spans.partials))
            self._second_pass(pointers | columns.pointers | {"group_parts_ptr": group_parts}, columns)
        else:
            self._second_pass(pointers | {"sums_ptr": self._merged_sums(pointers, columns)})
        if adds_in_parts:
            merge_added(self, add_parts, plan.sum_rows, new.add)
        return new

    def rebuild(self, saved: Saved) -> Blank:
        """Rebuild it from the saved statistics, so that it does not depend on how forward was planned."""
        y = self.new.y()
        self._apply(writing(y, saved, saved), self.spec.keeps_input)
        return y

    def moments(self, x: Blank) -> tuple[Blank, Blank]:
        mean, m2 = self.new.mean(), self.new.mean()
        self._spans.merge(self._spans.partial_moments(x), mean_ptr=mean, m2_ptr=m2)
        return mean, m2

    def apply(self, source: Saved, moments: Blank | None = None) -> tuple[Blank, Saved]:
        """With partial `moments`, it fills in the statistics of `source`."""
        y, saved = self.new.y(), self.new.saved(source)
        self._apply(writing(y, saved, source) | {"moments_ptr": moments}, True)
        return y, saved

    def sums(self, saved: Saved, dy: Blank) -> tuple[Blank, Gradients]:
        new = Gradients(None, self.new.dw(), self.new.db())
        columns = plan_columns(self, self.spec.shape[0] * self._split.sum_rows, saved, new)
        return self._merged_sums(reading(saved) | {"dy_ptr": dy}, columns), new

    def input_gradient(self, saved: Saved, dy: Blank, means: Blank) -> Blank:
        dx = self.new.like_input()
        self._second_pass(reading(saved) | {"dy_ptr": dy, "sums_ptr": means, "dx_ptr": dx}, has_means=True)
        return dx

    def _apply(self, pointers: Pointers, raw: bool) -> None:
        fixed = self._split_constants(self._split_tile, raw, evicts=self.tuning.evicts)
        self.launch(split_kernels.group_apply, self._split.programs, fixed, pointers, **self._spans.scalars)

    def _first_pass(self, pointers: Pointers, columns: Columns, group_parts: Any) -> Blank:
        fixed = self._backward_constants(**columns.fields | {"summed_columns": 0})
        pointers = pointers | {"parts_ptr": columns.parts, "group_parts_ptr": group_parts}
        self.launch(
            split_kernels.group_partial_sums, self._split.programs, fixed, pointers, **self._spans.scalars
        )
        return group_parts

    def _merged_sums(self, pointers: Pointers, columns: Columns) -> Blank:
        """Fill in dW and dB, and return each group's sums."""
        group_parts = self._first_pass(pointers, columns, self.scratch(2 * self._spans.partials))
        sums = self.scratch(self._spans.groups, 2)
        merge_sums(self, columns, self._spans, group_parts_ptr=group_parts, sums_ptr=sums)
        return sums

    def _second_pass(
        self, pointers: Pointers, columns: Columns | None = None, has_means: bool = False
    ) -> None:
        """With `columns`, it also adds up dW and dB."""
        spec, scalars, fields = self.spec, {"summers": 0, "part_rows": 0, "part_samples": 0}, {}
        if columns is not None:
            summed = FUSED_COLUMNS_PER_SAMPLE if spec.per_sample else FUSED_COLUMNS
            scalars = columns.scalars | {"summers": columns.programs(summed)}
            fields = columns.fields | {"summed_columns": summed}
        self.launch(
            split_kernels.group_input_gradient,
            scalars["summers"] + self._split.programs,
            self._backward_constants(evicts=self.tuning.evicts, **fields),
            pointers,
            share=1.0 if has_means else spec.size / spec.geometry.lines / spec.geometry.length,
            **scalars,
            **self._spans.scalars,
        )

    @cached_property
    def _on_chip(self) -> GroupPlan | None:
        return plan_on_chip(self.spec.geometry, self.spec.size, self.spec.itemsize, self.chip, self.tuning)

    @cached_property
    def _split(self) -> GroupPlan:
        """Groups that fit on chip take this plan too, for a rebuild and for the stages."""
        return plan_split(self.spec.geometry, self.spec.size, self.spec.itemsize, self.chip, self.tuning)

    @cached_property
    def _spans(self) -> Spans:
        return Spans(self, self.spec.geometry, self.spec.size, self._split)

    @property
    def _split_tile(self) -> Tile:
        tile, block = self._split.tile, scale_block(self.spec.geometry.length)
        return holding_blocks(tile, block) if self.spec.keep in EIGHT_BIT else tile

    def _on_chip_constants(self, plan: GroupPlan, raw: bool, **fields: object) -> Constants:
        channels, slots = self.spec.shape[1], plan.slots
        group = channels // self.spec.size
        fields |= {"channels": channels, "group": group, "tile_channels": slots * group, "slots": slots}
        return self._constants(plan.tile, raw, **fields)

    def _backward_constants(self, **fields: object) -> Constants:
        return self._split_constants(
            reading_two(self._split_tile, self.tuning), self.spec.keeps_input, **fields
        )

    def _split_constants(self, tile: Tile, raw: bool, **fields: object) -> Constants:
        return self._constants(tile, raw, merged=self._split.merged, **self._spans.fields, **fields)

    def _constants(self, tile: Tile, raw: bool, **fields: object) -> Constants:
        spec = self.spec
        fields |= epilogue_fields(spec) | storage_fields(spec, tile)
        adds = raw and spec.add_dtype is not None
        return constants(tile, interleaved=spec.geometry.interleaved, raw=raw, adds=adds, **fields)
