"""The route that a call on one device takes: a backend, a custom operator, or torch's own operators."""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from normsurgery import backends
from normsurgery.backends.contract import PLAIN_TYPES, Norm
from normsurgery.compiling import constant_while_compiling
from normsurgery.core import custom_ops, operators, recompute, repeats
from normsurgery.core.arguments import Call, describe, needs_gradients
from normsurgery.core.cpu_function import short_route
from normsurgery.core.function import differentiable
from normsurgery.core.fusible import FusibleNorm
from normsurgery.core.layouts import dense
from normsurgery.core.transforms import is_faking, is_transforming, is_under_make_fx
from normsurgery.options import ComputeOptions

_READABLE = (*PLAIN_TYPES, FakeTensor, type(None))


def is_exporting(x: object, weight: object = None) -> bool:
    """Whether a graph is being recorded for use elsewhere, and so may hold stock operators only."""
    # torch.compiler.is_exporting() is also true under plain torch.compile on torch 2.7 and 2.11.
    return (
        torch.compiler._is_exporting_flag
        or ((torch.compiler.is_dynamo_compiling() or type(x) is FakeTensor) and _dynamo_is_exporting())
        or torch.jit.is_tracing()
        or isinstance(x, torch.fx.Proxy)
        or isinstance(weight, torch.fx.Proxy)
    )


@constant_while_compiling
def _dynamo_is_exporting() -> bool:
    """A strict export on torch 2.7 sets no flag while Dynamo traces, or runs a module on fake tensors."""
    from torch._dynamo.symbolic_convert import tls

    return getattr(getattr(tls, "current_tx", None), "export", False)


def run(x: Tensor, call: Call, options: ComputeOptions, signature: tuple | None = None) -> Tensor:
    """An eager route that needs no copies is remembered under `signature`, if there is one."""
    if isinstance(x, Tensor) and (x.is_nested or x.layout != torch.strided):
        return operators.stock(x, call)
    norm = describe(x, call, options)
    weight, bias = call.weight, call.bias
    if x.numel() == 0 or x.dtype == torch.float64 or _needs_operators(x, weight, bias):
        return operators.composite(x, weight, bias, norm)
    trains = needs_gradients(x, weight, bias)
    if not trains and norm.keep != "input":
        norm = norm._replace(keep="input")
    tensors = dense(x, weight, bias, norm)
    if torch.compiler.is_compiling():
        return _compiled(*tensors, norm, options, trains)

    route: repeats.Route = functools.partial(_eager, norm, options, trains)
    if signature is not None and all(map(operator.is_, tensors, (x, weight, bias))):
        rebuilds = trains and options.recompute_output
        if not rebuilds and backends.choose(options.backend, x, norm.kind) is backends.cpu_norms:
            route = short_route(*tensors, norm, trains) or route
        repeats.remember(signature, route, options)
    return route(*tensors)


def _eager(
    norm: Norm, options: ComputeOptions, trains: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    is_fake = FakeTensor in (type(x), type(weight), type(bias)) or is_faking()
    backend = backends.choose("torch" if is_fake else options.backend, x, norm.kind)
    if not trains:
        return backend.forward(x, weight, bias, norm)[0]
    if options.recompute_output:
        return recompute.rebuildable(
            lambda: differentiable(x, weight, bias, norm, backend), backend.rebuild, norm
        )
    return differentiable(x, weight, bias, norm, backend)


def _needs_operators(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Transforms, tracers and tensor subclasses all have to see each operator."""
    if type(x) not in _READABLE or type(weight) not in _READABLE or type(bias) not in _READABLE:
        return True
    return is_transforming() or (not torch.compiler.is_compiling() and is_under_make_fx())


def _compiled(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, options: ComputeOptions, trains: bool
) -> Tensor:
    if options.recompute_output and trains:
        recompute.step_aside("under torch.compile, which makes its own choice of what to keep")
    # Fused with the residual sum beside it, a row norm moves fewer bytes than any opaque kernel can.
    if norm.kind != "groupnorm" and options.backend == "auto" and norm.keep in ("input", "half"):
        return FusibleNorm.apply(x, weight, bias, *norm)
    return custom_ops.run(x, weight, bias, norm, options.backend)
