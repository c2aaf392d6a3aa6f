"""The route that a call takes. docs/architecture.md draws `choose`."""

from __future__ import annotations

import functools
import sys
from typing import Any, Literal

import torch
from torch import Tensor, nn

from normsurgery import _compat, backends
from normsurgery.backends import on_fake
from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.core import compiled, operators, recompute
from normsurgery.core.arguments import describe, needs_gradients, refusal
from normsurgery.core.function import differentiable, differentiable_sum
from normsurgery.core.layouts import dense
from normsurgery.listeners import LISTENERS
from normsurgery.options import ComputeOptions
from normsurgery.spec import Around, Call, Operands, Spec
from normsurgery.spec.formats import EIGHT_BIT

Route = Literal["stock", "dtensor", "operators", "compiled", "fake", "backend"]
_REAL = (*PLAIN_TYPES, type(None))


def choose(call: Call, operands: Operands, options: ComputeOptions) -> tuple[Route, Any]:
    """The route, and the call's `Spec` for those that have one."""
    x = operands.x
    subclasses = [type(operand) for operand in operands if type(operand) not in _REAL]
    if is_exporting(x) or any(map(_intercepts, subclasses)):
        return "stock", None
    if subclasses and is_dtensor(x):
        return "dtensor", None
    if refusal(call, operands) is not None or x.is_nested or x.layout != torch.strided:
        return "stock", None
    spec = describe(call, operands, options)
    # These have to see each operator, or have no kernel.
    is_opaque = subclasses and any(cls is not _compat.FakeTensor for cls in subclasses)
    if is_opaque or _compat.is_transforming() or spec.in_dtype is torch.float64 or x.numel() == 0:
        return "operators", spec
    if torch.compiler.is_compiling():
        return "compiled", spec
    if _compat.is_under_make_fx():
        return "operators", spec
    return "fake" if subclasses or _compat.is_faking() else "backend", spec


def run(route: Route, spec: Spec, call: Call, operands: Operands, options: ComputeOptions) -> Tensor:
    """Any route on one device."""
    for listener in LISTENERS:
        if call.activation is not None:
            listener.fusing(options)
        listener.called(options, _why_no_kernel(route, call, operands))
    if route == "stock":
        return _stock(call, operands)
    if route == "operators":
        return operators.composite(spec, operands)
    trains = needs_gradients(operands)
    if route == "compiled":
        if options.recompute_output and trains and torch.compiler.is_dynamo_compiling():
            return compiled.recomputed(spec, operands, options.backend)
        return compiled.run(spec, operands, options.backend)
    backend: Any = on_fake if route == "fake" else backends.choose(options.backend, spec, operands.x)
    return on_backend(backend, spec, dense(spec, operands), options, trains)


def on_backend(backend: Any, spec: Spec, operands: Operands, options: ComputeOptions, trains: bool) -> Tensor:
    if not trains:
        return backend.forward(spec, operands)[0]
    if options.recompute_output:
        return recompute.rebuildable(
            lambda: differentiable(spec, operands, backend, spec.keep in EIGHT_BIT),
            backend.rebuild,
            spec,
            operands.x,
        )
    return differentiable(spec, operands, backend)


def needs_plain_norm(call: Call, operands: Operands, around: Around) -> bool:
    """Whether the call goes where nothing can be fused: to torch's own norm, or to a tensor subclass."""
    for tensor in (*operands, around.gain, around.shift, around.residual):
        if type(tensor) not in _REAL and type(tensor) is not _compat.FakeTensor:
            return True
    x = operands.x
    return is_exporting(x) or refusal(call, operands) is not None or x.is_nested or x.layout != torch.strided


def run_on_sum(call: Call, operands: Operands, residual: Tensor, options: ComputeOptions) -> Any:
    """The norm of `x + residual`, and that sum, from one Triton kernel. None on any other route."""
    x = operands.x
    if x.dtype is not residual.dtype and residual.dtype is torch.float32:
        x, residual = residual, x  # the sum has the dtype of `x`
    if torch.compiler.is_compiling() or x.dtype not in (residual.dtype, torch.float32):
        return None
    operands = operands._replace(x=x)
    route, spec = choose(call, operands, options)
    is_fake = route == "fake" and options.backend != "torch"  # counted as on a GPU
    on_triton = route == "backend" and backends.is_triton(options.backend, x)
    if not (is_fake or on_triton) or residual.dtype is torch.float64:
        return None
    trains = needs_gradients(operands)
    if not (x.is_contiguous() and residual.is_contiguous()) or (
        not trains and needs_gradients(Operands(residual))
    ):
        return None
    for listener in LISTENERS:
        listener.fusing(options)
        listener.called(options, "")
    backend: Any = on_fake if is_fake else backends.choose(options.backend, spec, x)
    operands, residual = dense(spec, operands), residual.resolve_neg()
    if not trains:
        return backend.forward_of_sum(spec, operands, residual)[:2]
    if options.recompute_output:
        run = functools.partial(differentiable_sum, spec, operands, residual, backend)
        return recompute.rebuildable(run, backend.rebuild, spec, (x, residual))
    return differentiable_sum(spec, operands, residual, backend)


def is_exporting(x: object) -> bool:
    """Whether a graph is being recorded for use elsewhere, and so may hold stock operators only."""
    may_be_strict = torch.compiler.is_dynamo_compiling() or type(x) is _compat.FakeTensor
    return _compat.is_exporting(may_be_strict) or torch.jit.is_tracing() or isinstance(x, torch.fx.Proxy)


def _why_no_kernel(route: Route, call: Call, operands: Operands) -> str:
    if route not in ("stock", "operators"):
        return ""
    if refused := refusal(call, operands):
        return refused[1].rstrip(".")
    if operands.x.dtype is torch.float64:
        return "its input is float64"
    return "its input is empty or not a plain tensor, or a transform is active"


def _stock(call: Call, operands: Operands) -> Tensor:
    try:
        return operators.stock(call, operands)
    except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError, RuntimeError) as error:
        refused = refusal(call, operands)
        is_traced = any(_intercepts(type(operand)) for operand in operands)
        if refused is None or is_traced or isinstance(error, torch.OutOfMemoryError):
            raise
        raise refused[0](refused[1]) from error


@_compat.constant_while_compiling
def _intercepts(cls: type) -> bool:
    """Whether it has a `__torch_function__` of its own, which may be waiting for torch's norm itself."""
    owner = next((base for base in cls.__mro__ if "__torch_function__" in vars(base)), Tensor)
    return owner is not Tensor and owner.__torch_function__ is not nn.Parameter.__torch_function__  # type: ignore[attr-defined]


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and in use if `x` is one
    return module is not None and isinstance(x, module.DTensor)
