"""LayerNorm and RMSNorm on the Triton kernels."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import JITFunction

from normsurgery.backends.allocation import Maker, nothing
from normsurgery.backends.on_triton import row_kernels as kernels
from normsurgery.backends.on_triton.constants import constants, epilogue_fields, storage_fields
from normsurgery.backends.on_triton.launch import Launcher
from normsurgery.backends.on_triton.stages import (
    OnTriton,
    Spans,
    merging_sums,
    plan_columns,
    reading,
    writing,
)
from normsurgery.backends.plans.groups import plan_split
from normsurgery.backends.plans.rows import RowPlan, plan_backward, plan_forward
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved
from normsurgery.spec.activations import gated
from normsurgery.spec.geometry import Geometry


class _Forward(NamedTuple):
    kernel: Launcher
    spans: Spans | None  # for rows that do not fit on chip, whose statistics come first


class _Backward(NamedTuple):
    new_sums: Maker
    partial_sums: Launcher  # runs only for rows that do not fit on chip
    new_parts: Maker
    kernel: Launcher
    merge: Launcher


class Rows(OnTriton):
    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        kernel, spans = self._forward
        total = None if inputs.residual is None else self.new.like_input()
        source = self.new.source(inputs.x if total is None else total, inputs, parameters)
        y, saved = self.new.y(), self.new.saved(source)
        pointers = writing(y, saved, source)
        if spans is None:
            pointers["x_ptr"] = inputs.x
            pointers["residual_ptr"], pointers["sum_ptr"] = inputs.residual, total
        else:
            if total is not None:
                torch.add(inputs.x, inputs.residual, out=total)
            # The first pass is GroupNorm's, which takes no gate.
            product = (
                gated(inputs.x, inputs.gate, self.spec.gate_activation) if self.spec.gate_first else None
            )
            spans.fill_statistics(source if product is None else source._replace(values=product))
        kernel.start(pointers)
        return Outputs(y, total), saved

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        planned, pointers = self._backward, reading(saved)
        if not self._backward_reads_bias:
            del pointers["bias_ptr"]
        sums, parts, new = planned.new_sums(), planned.new_parts(), self.new.gradients()
        pointers["dy_ptr"], pointers["onto_ptr"], pointers["sums_ptr"] = arriving.y, arriving.total, sums
        pointers["dx_ptr"], pointers["dgate_ptr"], pointers["parts_ptr"] = new.x, new.gate, parts
        if sums is not None:
            planned.partial_sums.start(pointers)
        planned.kernel.start(pointers)
        if parts is not None:
            planned.merge.start({"parts_ptr": parts, "dw_ptr": new.weight, "db_ptr": new.bias})
        return new

    def rebuild(self, saved: Saved) -> Tensor:
        """Rebuild it from the saved statistics, so that it does not depend on how forward was planned."""
        y = self.new.y()
        self._rebuild.start(writing(y, saved, saved))
        return y

    @cached_property
    def _shape(self) -> Geometry:
        """To the kernels, each group of a row is a sample, with parameters of its own."""
        shape = self.spec.geometry
        return shape._replace(samples=shape.lines, lines=shape.samples) if self.spec.row_groups > 1 else shape

    @cached_property
    def _backward_reads_bias(self) -> bool:
        spec = self.spec
        return spec.activation is not None or (spec.gate_activation is not None and not spec.gate_first)

    @cached_property
    def _forward(self) -> _Forward:
        spec = self.spec
        plan = plan_forward(self._shape, spec.itemsize, self.chip, self.tuning)
        if plan.resident:
            return _Forward(
                self._launcher(kernels.row_forward, plan, plan.programs, True, eps=spec.eps), None
            )
        # Each row gets its moments as a group of one channel.
        as_groups = Geometry(spec.statistics, 1, spec.geometry.length, False)
        spans = Spans(self, as_groups, 1, plan_split(as_groups, 1, spec.itemsize, self.chip, self.tuning))
        return _Forward(self._launcher(kernels.row_apply, plan, plan.programs, True), spans)

    @cached_property
    def _rebuild(self) -> Launcher:
        plan = plan_forward(self._shape, self.spec.itemsize, self.chip, self.tuning)
        return self._launcher(kernels.row_apply, plan, plan.programs, self.spec.keeps_input)

    @cached_property
    def _backward(self) -> _Backward:
        spec = self.spec
        bias_bytes = spec.bias_dtype.itemsize if spec.bias_dtype and self._backward_reads_bias else 0
        plan = plan_backward(
            self._shape,
            spec.itemsize,
            spec.backward_reads,
            self.chip,
            self.tuning,
            bias_bytes,
            spec.gate_first,
        )
        columns = plan_columns(self, plan.samples * plan.stripes)
        sums_shape = [1 + (spec.kind == "layernorm"), spec.statistics, plan.splits]
        summers = plan.samples * plan.row_tiles * plan.splits
        needs_sums = "x" in spec.wanted or (spec.gate_first and "gate" in spec.wanted)
        return _Backward(
            self.new.maker(sums_shape) if needs_sums and not plan.resident else nothing,
            self._launcher(kernels.row_partial_sums, plan, summers, spec.keeps_input, columns.fields),
            columns.new_parts,
            self._launcher(kernels.row_backward, plan, plan.programs, spec.keeps_input, columns.fields),
            merging_sums(self, columns),
        )

    def _launcher(
        self,
        kernel: JITFunction,
        plan: RowPlan,
        programs: int,
        raw: bool,
        fields: Any = None,
        **scalars: object,
    ) -> Launcher:
        spec = self.spec
        fixed = constants(
            plan.tile,
            width=spec.geometry.length,
            column_tiles=plan.column_tiles,
            splits=plan.splits,
            centred=spec.kind == "layernorm",
            unit_offset=spec.unit_offset,
            row_groups=spec.row_groups,
            gate_activation=spec.gate_activation or "none",
            gate_first=spec.gate_first,
            gate_stride=spec.gate_stride,
            shift_stride=spec.shift_stride,
            raw=raw,
            interleaved=spec.channels_first,
            **storage_fields(spec, plan.tile),
            **epilogue_fields(spec) | (fields or {}),
        )
        return self.launcher(kernel, programs, fixed, rows=plan.rows, samples=plan.samples, **scalars)
