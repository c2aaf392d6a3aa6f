"""The route that a call takes on one device. docs/architecture.md draws `choose`."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery import _compat, backends
from normsurgery.backends.contract import PLAIN_TYPES, Backend
from normsurgery.backends.on_fake import OnFake
from normsurgery.core import changed_inputs, compiled, rearranging, rebuilding
from normsurgery.core.arguments import describe, refusal
from normsurgery.core.function import differentiable
from normsurgery.core.rearranging import Plan, Route
from normsurgery.core.subclasses import may_carry_metadata
from normsurgery.listeners import LISTENERS
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.spec import (
    Call,
    Inputs,
    Outputs,
    Parameters,
    Spec,
    layouts,
    operators,
)

_REAL = (*PLAIN_TYPES, type(None))
_NOT_PLAIN = (
    "it gets a tensor that is sparse, nested or of a subclass that computes in its own way; pass a plain one"
)
# Nothing is lost by these, so they give no warning.
_TRACED, _EMPTY = "make_fx is at work", "its input is empty"


def choose(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions, again: Route) -> Plan:
    """It depends on no tensor's values. An ordinary call passes every test here, and ends in `on_backend`."""
    route = _for_unusual_arguments(call, inputs, parameters, again)
    if route is not None:
        return functools.partial(route, call)
    obstacle, is_compiling = _why_operators([*inputs, *parameters]), torch.compiler.is_compiling()
    # A compiler fuses the steps around a norm with their neighbours, which a custom operator would prevent.
    has_kernels = not (obstacle or is_compiling)
    is_fake = has_kernels and _is_fake([*inputs, *parameters])
    rearrange = rearranging.for_shape(call, inputs, has_kernels)
    if rearrange is None:
        spec = describe(call, inputs, parameters, options)
        may_add = (has_kernels and spec.has_residual) or (inputs.add is not None and not obstacle)
        kernel_adds = may_add and _is_on_triton(options, inputs.x, is_fake)
        rearrange = rearranging.for_steps(call, inputs, has_kernels, kernel_adds)
    if isinstance(rearrange, rearranging.Relabelling):
        plan = choose(rearrange.call, rearrange.inputs(inputs), parameters, options, again)
        return functools.partial(rearrange.run, plan)
    if rearrange is not None:
        return functools.partial(rearrange, again, call)
    if obstacle:
        return functools.partial(_off_kernels(functools.partial(_on_operators, spec), obstacle), call)
    if is_compiling:
        return functools.partial(compiled.run, spec)
    if not layouts.are_dense(spec, inputs, parameters):
        return functools.partial(rearranging.with_dense_copies, spec, again, call)
    if call.copies_input and changed_inputs.keeps_any(spec):
        return functools.partial(changed_inputs.with_copies, spec, again, call)
    for listener in LISTENERS:
        if call.activation is not None or spec.has_residual or inputs.gate is not None or spec.add_dtype:
            listener.fusing(options)
        listener.called(options, "")
    backend = OnFake(spec, inputs.x) if is_fake else backends.choose(options.backend, spec, inputs.x.device)
    return on_backend(backend, options)


def on_backend(backend: Backend, options: ComputeOptions) -> Plan:
    run = rebuilding.rebuildable if options.recompute_output else differentiable
    plan = functools.partial(run if backend.spec.wanted else _without_gradients, backend)
    is_selective = _compat.is_checkpointing_selectively() and not _compat.is_faking()
    return functools.partial(_outside_any_mode, plan) if is_selective else plan


def _without_gradients(
    backend: Backend, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    return backend.forward(inputs, parameters)[0]


def _outside_any_mode(plan: Plan, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    """A selective checkpoint refuses a tensor that it keeps if that is then filled in, as a backend's are."""
    with _compat.outside_any_mode():
        return plan(inputs, parameters, options)


def is_exporting(x: object) -> bool:
    """Return whether a graph is being recorded for use elsewhere, and so may hold stock operators only."""
    may_be_strict = torch.compiler.is_dynamo_compiling() or type(x) is _compat.FakeTensor
    return _compat.is_exporting(may_be_strict) or torch.jit.is_tracing() or isinstance(x, torch.fx.Proxy)


def is_dtensor(x: object) -> bool:
    """Return whether it is a DTensor, or a ShardTensor of PhysicsNeMo that can be treated as one."""
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and in use if `x` is one
    return module is not None and (isinstance(x, module.DTensor) or _is_shard_tensor(x))


def _is_shard_tensor(x: Any) -> bool:
    """Its shards may have any sizes, so only its own code knows which channels a rank has."""
    module = sys.modules.get("physicsnemo.domain_parallel.shard_tensor")
    return (
        module is not None and type(x) is module.ShardTensor and not any(p.is_shard(1) for p in x.placements)
    )


def _for_unusual_arguments(call: Call, inputs: Inputs, parameters: Parameters, again: Route) -> Route | None:
    """Return the route for an export, a tensor subclass, or an argument that no backend takes."""
    x = inputs.x
    if is_exporting(x):
        return _stock
    subclasses = [type(tensor) for tensor in [*inputs, *parameters] if type(tensor) not in _REAL]
    is_plain = operators.is_plain(call, inputs)
    if subclasses and may_carry_metadata(x) and refusal(call, x, parameters) is None and not x.is_nested:
        if not is_plain or len(subclasses) == 1:
            return functools.partial(rearranging.with_metadata if is_plain else rearranging.unfused, again)
    if any(map(_intercepts, subclasses)):
        return _off_kernels(_stock, _NOT_PLAIN)
    if refused := refusal(call, x, parameters):
        return _off_kernels(_stock, refused[1].rstrip("."))
    if x.is_nested or x.layout != torch.strided:
        return _off_kernels(_stock, _NOT_PLAIN)
    if not is_plain and _has_opaque([*inputs, *parameters]):
        return functools.partial(rearranging.unfused, again)
    return None


def _has_opaque(tensors: list[Tensor | None]) -> bool:
    return any([type(tensor) not in (*_REAL, _compat.FakeTensor) for tensor in tensors])


def _is_fake(tensors: list[Tensor | None]) -> bool:
    return _compat.is_faking() or any(type(tensor) is _compat.FakeTensor for tensor in tensors)


def _is_on_triton(options: ComputeOptions, x: Tensor, is_fake: bool) -> bool:
    """Fake tensors are counted as on a GPU."""
    return options.backend != "torch" if is_fake else backends.is_triton(options.backend, x.device)


def _why_operators(tensors: list[Any]) -> str:
    """Return why this call has to run on torch's operators, or nothing."""
    is_opaque = _has_opaque(tensors)
    if tensors[0].dtype is torch.float64:
        return "its input is float64; use bfloat16, float16 or float32"
    if is_opaque or tensors[0].numel() == 0:
        return _NOT_PLAIN if is_opaque else _EMPTY
    is_eager = not torch.compiler.is_compiling()
    if is_eager and _compat.is_under_make_fx():
        return _TRACED
    # A tensor without storage has escaped from torch.func.
    has_escaped = is_eager and not all(tensor is None or _compat.has_storage(tensor) for tensor in tensors)
    if has_escaped or _compat.is_transforming():
        return "torch.func or forward-mode derivatives have to see each operator; use torch.autograd"
    return ""


def _off_kernels(route: Route, obstacle: str) -> Route:
    def noting(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
        outputs = route(call, inputs, parameters, options)
        note_fallback(options, obstacle, [outputs.y, *[p for p in parameters if type(p) in _REAL]])
        return outputs

    return noting


def note_fallback(options: ComputeOptions, obstacle: str, tensors: list[Any]) -> None:
    """A norm runs on torch's operators. That earns a warning if one of the tensors is being trained."""
    for listener in LISTENERS:
        listener.called(options, obstacle.partition(";")[0])
    is_training = torch.is_grad_enabled() and any(
        [getattr(t, "requires_grad", False) is True for t in tensors]
    )
    if is_training and obstacle not in (_TRACED, _EMPTY):
        warn_once("A norm trains on torch's operators, which save no memory or time: " + obstacle + ".")


@_compat.constant_while_compiling
def _intercepts(cls: type) -> bool:
    """Return whether it has a `__torch_function__` of its own, which may be waiting for torch's norm itself."""
    owner = next((base for base in cls.__mro__ if "__torch_function__" in vars(base)), Tensor)
    return owner is not Tensor and owner.__torch_function__ is not nn.Parameter.__torch_function__  # type: ignore[attr-defined]


def _stock(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    try:
        return operators.unfused(call, inputs, parameters, operators.stock)
    except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError, RuntimeError) as error:
        refused = refusal(call, inputs.x, parameters)
        is_traced = any(_intercepts(type(tensor)) for tensor in [*inputs, *parameters])
        if refused is None or is_traced or isinstance(error, torch.OutOfMemoryError):
            raise
        raise refused[0](refused[1]) from error


def _on_operators(
    spec: Spec, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    return Outputs(operators.composite(spec, inputs, parameters))
