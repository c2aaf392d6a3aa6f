"""The dtype and layout of a swapped norm's output: stock's, unless every reader would round it to 16 bits anyway."""

from __future__ import annotations

from typing import Any

import torch

from normsurgery import _compat
from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.core import routes, sites
from normsurgery.core.arguments import autocast_dtype
from normsurgery.core.changed_inputs import may_be_changed
from normsurgery.core.sites import AS_STOCK, OutputForm, Steps
from normsurgery.core.subclasses import may_carry_metadata
from normsurgery.dispatch import dispatch
from normsurgery.options import ComputeOptions
from normsurgery.outputs import graph
from normsurgery.outputs.stock import Stock
from normsurgery.outputs.trial import Trials
from normsurgery.spec import Call, Inputs, Outputs, Parameters, replace_fields

_UNSEEN = OutputForm(reader="code outside the model")


@_compat.eager_unless_inlined
def dispatch_like_stock(
    norm: Any, stock: Stock, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    """Act as `dispatch`, where `stock` describes what the stock code returns for this call with its fused steps."""
    narrow = autocast_dtype(inputs.x)
    may_narrow = narrow is not None and stock.dtype is torch.float32 and options.output_dtype == "auto"
    if torch.compiler.is_compiling():
        return _compiled(stock, may_narrow, call, inputs, parameters, options)
    record, running = sites.record_of(options), sites.running_pass()
    if not stock.keeps_input and may_be_changed(record):
        call = call._replace(copies_input=True)
    form: OutputForm | None = AS_STOCK
    if may_narrow or stock.drops_layout:
        has_modulation = inputs.scale is not None, inputs.shift is not None
        steps = Steps(call.activation, *has_modulation, *stock[:2], _compat.has_forward_hooks(norm))
        form = _known_form(record, steps, inputs.x)
    if running is None or (form is not None and running.observer is None):
        return _in_form(form or AS_STOCK, stock, may_narrow, call, inputs, parameters, options)

    if running.observer is None:
        running.observer = Trials()
        running.observer.start(running)
    trials: Trials = running.observer  # type: ignore[assignment]
    with trials.paused():
        trials.note_norm(inputs)
        if form is not None:
            return _in_form(form, stock, may_narrow, call, inputs, parameters, options)
        y, total = dispatch(replace_fields(call, out_dtype=stock.dtype), inputs, parameters, options)
        y = y.contiguous() if stock.drops_layout else y
        trials.add(y, record.site(inputs.x), steps, narrow if may_narrow else stock.dtype)  # type: ignore[arg-type]
    return Outputs(y, total)


def _known_form(record: sites.Record, steps: Steps, x: torch.Tensor) -> OutputForm | None:
    """Return the output's form, or None if this call is to be a trial."""
    if _compat.is_in_backward():
        return record.form_in_backward()
    outputs = record.site(x).outputs
    is_followable = type(x) in (*PLAIN_TYPES, _compat.FakeTensor) or may_carry_metadata(x)
    if not (is_followable and _compat.SEES_READERS) or (_compat.is_watched() and _is_traced(x)):
        form: OutputForm | None = AS_STOCK
    elif sites.running_pass() is None:
        form = outputs[steps] = _UNSEEN
    else:
        form = outputs.get(steps) or record.restored.get(sites.output_name(sites.site_key(x), steps))
    record.note_form(form or AS_STOCK)
    return form


def _is_traced(x: torch.Tensor) -> bool:
    return routes.is_exporting(x) or _compat.is_under_make_fx() or _compat.is_transforming()


def _in_form(
    form: OutputForm,
    stock: Stock,
    may_narrow: bool,
    call: Call,
    inputs: Inputs,
    parameters: Parameters,
    options: ComputeOptions,
) -> Outputs:
    if not (form.is_narrow and may_narrow) and stock.dtype is not (
        autocast_dtype(inputs.x) or inputs.x.dtype
    ):
        call = call._replace(out_dtype=stock.dtype)
    outputs = dispatch(call, inputs, parameters, options)
    # The norm itself works in its input's layout in every form, because a checkpoint may repeat it in another form.
    return Outputs(outputs.y.contiguous()) if stock.drops_layout and not form.keeps_layout else outputs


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
