"""The one entry that functions and modules share."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from normsurgery import backends
from normsurgery._compat import eager_unless_inlined
from normsurgery.core import operators, repeats, routes
from normsurgery.core.arguments import describe
from normsurgery.core.layouts import dense
from normsurgery.core.modulation import folded
from normsurgery.listeners import LISTENERS
from normsurgery.options import ComputeOptions
from normsurgery.spec import Around, Call, Operands, changed
from normsurgery.spec.geometry import WIDEST_PLANAR_ROW


@eager_unless_inlined
def dispatch(call: Call, operands: Operands, options: ComputeOptions) -> Tensor:
    key = None if torch.compiler.is_dynamo_compiling() else repeats.signature(call, operands, options)
    if key is not None and (seen := repeats.known.get(key)) is not None:
        return routes.on_backend(
            backends.choose(options.backend, seen[0], operands.x), seen[0], operands, options, key[-1]
        )
    route, spec = routes.choose(call, operands, options)
    if key is not None and route == "backend" and all(map(operator.is_, dense(spec, operands), operands)):
        repeats.remember(key, spec, options)
    if route == "dtensor":
        from normsurgery.distributed.dtensor import run_on_dtensor

        return run_on_dtensor(call, operands, options)
    return routes.run(route, spec, call, operands, options)


@eager_unless_inlined
def dispatch_around(call: Call, operands: Operands, around: Around, options: ComputeOptions) -> Any:
    """For a call with `channels_first` or anything around it. With a residual, the sum follows the output."""
    if routes.needs_plain_norm(call, operands, around):
        return operators.unfused(call, operands, around, lambda *plain: dispatch(*plain, options))  # type: ignore[call-arg]
    x, residual = operands.x, around.residual
    if call.channels_first and not _is_planar(x):
        around = changed(around, residual=None if residual is None else residual.movedim(1, -1))
        rows = changed(operands, x=x.movedim(1, -1))
        found = dispatch_around(changed(call, channels_first=False), rows, around, options)
        return (
            _moved_back(found, x) if residual is None else (_moved_back(found[0], x), found[1].movedim(-1, 1))
        )
    if around.gain is not None or around.shift is not None:
        describe(call, operands, options)  # folding would broadcast a weight of the wrong shape
        call, operands = folded(call, operands, around)
        for listener in LISTENERS:
            listener.fusing(options)
    if residual is None:
        return dispatch(call, operands, options)
    fused = routes.run_on_sum(call, operands, residual, options)
    if fused is not None:
        return fused
    total = x + residual
    return dispatch(call, changed(operands, x=total), options), total


def _is_planar(x: Tensor) -> bool:
    """Whether the kernels should walk it as it lies, with a row's elements far apart."""
    return x.dim() > 2 and x.stride(1) != 1 and 1 < x.shape[1] <= WIDEST_PLANAR_ROW


def _moved_back(y: Tensor, x: Tensor) -> Tensor:
    y = y.movedim(-1, 1)
    return y.contiguous() if x.is_contiguous() else y
