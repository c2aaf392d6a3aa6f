"""The launches of LayerNorm and RMSNorm."""

from __future__ import annotations

import functools
import math

import torch
from triton.runtime import JITFunction

from normsurgery.backends.on_triton import row_kernels as kernels
from normsurgery.backends.on_triton.constants import constants, epilogue_fields, storage_fields
from normsurgery.backends.on_triton.launch import Blank, Pointers
from normsurgery.backends.on_triton.stages import Planner, Spans, merge_sums, plan_columns, reading, writing
from normsurgery.backends.plans.groups import plan_split
from normsurgery.backends.plans.rows import RowPlan, plan_backward, plan_forward
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved
from normsurgery.spec.activations import gated
from normsurgery.spec.geometry import Geometry
from normsurgery.spec.layouts import LONGEST_VECTOR


class Rows(Planner):
    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        spec, total = self.spec, None
        plan = plan_forward(self._shape, spec.itemsize, self.chip, self.tuning)
        if spec.has_residual:
            terms = inputs.x, inputs.residual
            total = (
                self.new.like_input() if plan.resident else self.on_operators(torch.add, terms, spec.in_dtype)
            )
        source = self.new.source(total or inputs.x, inputs, parameters)
        y, saved = self.new.y(), self.new.saved(source)
        pointers = writing(y, saved, source) | {
            "x_ptr": inputs.x,
            "residual_ptr": inputs.residual,
            "sum_ptr": total,
        }
        if not plan.resident:
            self._fill_statistics(source)
        self._launch(kernels.row_forward if plan.resident else kernels.row_apply, plan, pointers, True)
        return Outputs(y, total), saved

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        spec, new = self.spec, self.new.gradients()
        is_gated_after = saved.gate is not None and not (spec.gate_first or spec.modulates)
        bias = saved.bias if spec.activation is not None or is_gated_after else None
        beside = [bias, saved.gate if spec.modulates and bias else None, saved.shift]
        bias_bytes = sum(each.dtype.itemsize for each in beside if each is not None)
        plan = plan_backward(
            self._shape,
            spec.itemsize,
            spec.backward_reads,
            self.chip,
            self.tuning,
            bias_bytes,
            spec.gate_first,
        )
        columns = plan_columns(self, plan.samples * plan.stripes, saved, new)
        fields = columns.fields | {"summed_columns": 0}
        pointers = reading(saved) | {"bias_ptr": bias, "dy_ptr": arriving.y, "onto_ptr": arriving.total}
        pointers |= {
            "dx_ptr": new.x,
            "dgate_ptr": None if spec.modulates else new.gate,
            "parts_ptr": columns.parts,
        }
        if not plan.resident and ("x" in spec.wanted or (spec.gate_first and "gate" in spec.wanted)):
            pointers["sums_ptr"] = self.scratch(1 + (spec.kind == "layernorm"), spec.statistics, plan.splits)
            summers = plan.samples * plan.row_tiles * plan.splits
            self._launch(kernels.row_partial_sums, plan, pointers, spec.keeps_input, summers)
        self._launch(kernels.row_backward, plan, pointers, spec.keeps_input, **fields)
        merge_sums(self, columns)
        return new

    def rebuild(self, saved: Saved) -> Blank:
        """Rebuild it from the saved statistics, so that it does not depend on how forward was planned."""
        y, plan = self.new.y(), plan_forward(self._shape, self.spec.itemsize, self.chip, self.tuning)
        self._launch(kernels.row_apply, plan, writing(y, saved, saved), self.spec.keeps_input)
        return y

    @property
    def _shape(self) -> Geometry:
        """To the kernels, each group of a row is a sample, with parameters of its own."""
        shape = self.spec.geometry
        return shape._replace(samples=shape.lines, lines=shape.samples) if self.spec.row_groups > 1 else shape

    def _fill_statistics(self, source: Saved) -> None:
        """A row that does not fit on chip gets its moments as a group of one channel, which takes no gate."""
        spec = self.spec
        if spec.gate_first:
            product = functools.partial(gated, gate_activation=spec.gate_activation)
            source = source._replace(
                values=self.on_operators(product, (source.values, source.gate), torch.float32)
            )
        shape = Geometry(spec.statistics, 1, spec.geometry.length, False)
        Spans(self, shape, 1, plan_split(shape, 1, spec.itemsize, self.chip, self.tuning)).fill_statistics(
            source
        )

    def _launch(
        self,
        kernel: JITFunction,
        plan: RowPlan,
        pointers: Pointers,
        raw: bool,
        programs: int = 0,
        **fields: object,
    ) -> None:
        spec = self.spec
        fields |= storage_fields(spec, plan.tile) | epilogue_fields(spec) | {"unit_offset": spec.unit_offset}
        fixed = constants(
            plan.tile,
            width=spec.geometry.length,
            column_tiles=plan.column_tiles,
            splits=plan.splits,
            centred=spec.kind == "layernorm",
            row_groups=spec.row_groups,
            gate_activation="none" if spec.modulates else spec.gate_activation or "none",
            gate_first=spec.gate_first,
            shifts=spec.shift_dtype is not None and not spec.modulates,
            stride_multiple=math.gcd(spec.geometry.length, LONGEST_VECTOR),
            raw=raw,
            interleaved=spec.channels_first,
            **fields,
        )
        self.launch(kernel, programs or plan.programs, fixed, pointers, rows=plan.rows, samples=plan.samples)
