"""The dtype and layout of a swapped norm's output: stock's, unless every reader would round it to 16 bits anyway."""

from __future__ import annotations

import functools

import torch

from normsurgery import _compat
from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.core import routes
from normsurgery.core.arguments import autocast_dtype
from normsurgery.core.rearranging import Plan
from normsurgery.core.subclasses import may_carry_metadata
from normsurgery.dispatch import dispatch, plan_of
from normsurgery.options import ComputeOptions
from normsurgery.outputs import graph
from normsurgery.outputs.readers import AS_STOCK, OutputForm
from normsurgery.outputs.stock import Stock
from normsurgery.spec import Call, Inputs, Outputs, Parameters, replace_fields


def plan_like_stock(
    stock: Stock,
    form: OutputForm,
    call: Call,
    inputs: Inputs,
    parameters: Parameters,
    options: ComputeOptions,
) -> Plan:
    """Act as `plan_of`, for the output that `stock` describes, but for the differences that `form` allows."""
    x, narrow = inputs.x, autocast_dtype(inputs.x)
    may_narrow = narrow is not None and stock.dtype is torch.float32 and options.output_dtype == "auto"
    if torch.compiler.is_compiling():
        return functools.partial(_compiled, stock, may_narrow, call)
    if not (type(x) in (*PLAIN_TYPES, _compat.FakeTensor) or may_carry_metadata(x)):
        form = AS_STOCK
    if not (form.is_narrow and may_narrow):
        call = call._replace(out_dtype=stock.dtype)
    plan = plan_of(call, inputs, parameters, options)
    return functools.partial(_contiguous, plan) if stock.drops_layout and not form.keeps_layout else plan


def _contiguous(plan: Plan, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    return Outputs(plan(inputs, parameters, options).y.contiguous())


def _compiled(
    stock: Stock,
    may_narrow: bool,
    call: Call,
    inputs: Inputs,
    parameters: Parameters,
    options: ComputeOptions,
) -> Outputs:
    wide, total = dispatch(replace_fields(call, out_dtype=stock.dtype), inputs, parameters, options)
    is_plain = type(wide) in (*PLAIN_TYPES, _compat.FakeTensor) and not routes.is_exporting(inputs.x)
    if not (is_plain and (may_narrow or stock.drops_layout)):
        return Outputs(wide.contiguous() if stock.drops_layout else wide, total)
    if total is not None:
        inputs = replace_fields(inputs, x=total, residual=None)
    narrow = dispatch(call, inputs, parameters, options).y if may_narrow else wide
    return Outputs(graph.either(wide, narrow, stock.drops_layout), total)
