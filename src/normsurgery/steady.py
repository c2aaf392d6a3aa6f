"""What a swapped norm keeps for each kind of call, so that a later one only looks its plan up and runs it.

The general code makes every plan. Whatever that code has read is part of a key.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from normsurgery import _compat
from normsurgery.core import kept
from normsurgery.core.arguments import autocast_dtype
from normsurgery.core.changed_inputs import look_for_changes
from normsurgery.core.rearranging import Plan
from normsurgery.dispatch import plan_of
from normsurgery.options import ComputeOptions
from normsurgery.outputs import plan_like_stock
from normsurgery.outputs.readers import OutputForm
from normsurgery.outputs.stock import Stock
from normsurgery.spec import Call, Inputs, Outputs, Parameters, replace_fields

Steps = tuple[
    str | None, float, bool, torch.dtype | None
]  # activation, negative slope, `scale_offset` and dtype


class KnownCall:
    """One norm on one kind of input. Without `stock`, its output has the autocast dtype."""

    call: Any = None
    plans: dict[tuple, Any] | None = None  # None unless the call is kept
    # The fusing pass fills these in when the norm first waits.
    channels: tuple[int, ...] | None = None
    has_kernels = False

    def __init__(self, stock: Stock | None, x: object) -> None:
        self.stock, self.narrow = stock, autocast_dtype(x) if isinstance(x, Tensor) else None
        self.has_choice = stock is not None and (self.narrow is not None or stock.drops_layout)

    def be_kept(self, keep: kept.Keep) -> None:
        self.plans = {}
        keep(self)

    @_compat.eager_unless_inlined
    def run(
        self,
        steps: Steps | None,
        form: OutputForm,
        call: Call,
        inputs: Inputs,
        parameters: Parameters,
        options: ComputeOptions,
        has_other_inputs: bool = False,
    ) -> Outputs:
        """With `has_other_inputs`, they are not just the tensors that this call was found by."""
        plan = keep = None
        if self.plans is not None and not torch.compiler.is_dynamo_compiling():
            is_changed = options.record.input_is_changed
            if is_changed is None and options.record.watched_inputs:
                is_changed = look_for_changes(options.record)
            key = steps, form, call, is_changed
            if has_other_inputs:
                plan, keep = kept.find(self.plans, key, *inputs)
            elif (plan := self.plans.get(key)) is None:
                keep = functools.partial(self.plans.__setitem__, key)
        if plan is None:
            plan = self._plan(steps, form, call, inputs, parameters, options)
            if keep is not None:
                keep(plan)
        return plan(inputs, parameters, options)

    def _plan(
        self,
        steps: Steps | None,
        form: OutputForm,
        call: Call,
        inputs: Inputs,
        parameters: Parameters,
        options: ComputeOptions,
    ) -> Plan:
        stock = self.stock
        if steps is not None:
            activation, slope, scale_offset, dtype = steps
            call = replace_fields(
                call, activation=activation, negative_slope=slope, scale_offset=scale_offset
            )
            if stock is None:
                call = replace_fields(call, out_dtype=dtype)
            else:
                stock = Stock(dtype or stock.dtype, stock.drops_layout, stock.keeps_input)
        # Stock keeps what it makes of a scale or of a sum's terms, so the model is free to change those afterwards.
        keeps_more = (
            inputs.add is not None or inputs.scale is not None or not (stock is None or stock.keeps_input)
        )
        if keeps_more and not torch.compiler.is_compiling():
            call = call._replace(copies_input=look_for_changes(options.record) is not False)
            options.record.has_added |= inputs.add is not None
        if stock is None:
            return plan_of(call, inputs, parameters, options)
        return plan_like_stock(stock, form, call, inputs, parameters, options)
