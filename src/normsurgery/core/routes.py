"""The route that a call takes on one device. docs/architecture.md draws `choose`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery import _compat, backends
from normsurgery.backends.contract import PLAIN_TYPES, Backend
from normsurgery.backends.on_fake import OnFake
from normsurgery.core import changed_inputs, compiled, recompute
from normsurgery.core.arguments import describe, refusal
from normsurgery.core.function import differentiable
from normsurgery.core.modulation import folded
from normsurgery.core.subclasses import bare, labelled, may_carry_metadata
from normsurgery.listeners import LISTENERS
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.spec import (
    Call,
    Inputs,
    Outputs,
    Parameters,
    Spec,
    changed,
    is_per_element,
    layouts,
    operators,
)
from normsurgery.spec.geometry import WIDEST_PLANAR_ROW

Route = Callable[[Call, Inputs, Parameters, ComputeOptions], Outputs]
_REAL = (*PLAIN_TYPES, type(None))
_NOT_PLAIN = (
    "it gets a tensor that is sparse, nested or of a subclass that computes in its own way; pass a plain one"
)
# Nothing is lost by these, so they give no warning.
_TRACED, _EMPTY = "make_fx is at work", "its input is empty"


def choose(
    call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions, again: Route
) -> Route:
    """It depends on no tensor's values. A route that only rearranges the call hands it to `again`."""
    x = inputs.x
    subclasses = [type(tensor) for tensor in [*inputs, *parameters] if type(tensor) not in _REAL]
    is_opaque = any([cls is not _compat.FakeTensor for cls in subclasses])
    if is_exporting(x):
        return _stock
    if subclasses and may_carry_metadata(x) and refusal(call, x, parameters) is None and not x.is_nested:
        if not operators.is_plain(call, inputs):
            return functools.partial(unfused, again)
        if len(subclasses) == 1:
            return functools.partial(_with_metadata, again)
    if any(map(_intercepts, subclasses)):
        return _off_kernels(_stock, _NOT_PLAIN)
    if refused := refusal(call, x, parameters):
        return _off_kernels(_stock, refused[1].rstrip("."))
    if x.is_nested or x.layout != torch.strided:
        return _off_kernels(_stock, _NOT_PLAIN)
    if is_opaque and not operators.is_plain(call, inputs):
        return functools.partial(unfused, again)
    if _varies_along_rows(call, inputs) and (rearranged := _rearranged_for_gate(call, inputs, parameters)):
        return functools.partial(rearranged, again)
    if call.channels_first and not _is_planar(x):
        return functools.partial(_along_last_dimension, again)
    spec = describe(call, inputs, parameters, options)
    if inputs.gate is None and (inputs.scale is not None or inputs.shift is not None):
        return functools.partial(_with_modulation_folded, again)

    obstacle = _why_operators([*inputs, *parameters], is_opaque)
    is_fake = len(subclasses) > 0 or (not torch.compiler.is_compiling() and _compat.is_faking())
    if inputs.residual is not None:
        # Only Triton's row kernels add it themselves. Fake tensors are counted as on a GPU.
        on_triton = options.backend != "torch" if is_fake else backends.is_triton(options.backend, x.device)
        if obstacle or torch.compiler.is_compiling() or not on_triton or not _are_dense_terms(inputs):
            return functools.partial(_with_sum_first, again)
        if inputs.residual.dtype is torch.float32 and x.dtype is not torch.float32:
            return functools.partial(_with_terms_swapped, again)
    if obstacle:
        return _off_kernels(functools.partial(_on_operators, spec), obstacle)
    if torch.compiler.is_compiling():
        return functools.partial(_compiled, spec)
    if not layouts.are_dense(spec, inputs, parameters):
        return functools.partial(_with_dense_copies, spec, again)
    if call.copies_input and changed_inputs.keeps_any(spec):
        return functools.partial(changed_inputs.with_copies, spec, again)
    for listener in LISTENERS:
        if call.activation is not None or spec.has_residual or inputs.gate is not None:
            listener.fusing(options)
        listener.called(options, "")
    backend = OnFake(spec, x) if is_fake else backends.choose(options.backend, spec, x.device)
    return functools.partial(on_backend, backend)


def on_backend(
    backend: Backend, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    if _compat.is_checkpointing_selectively() and not _compat.is_faking():
        # It refuses a tensor that it keeps if that is then filled in or changed, as a backend's are.
        with _compat.outside_any_mode():
            return on_backend(backend, call, inputs, parameters, options)
    if not backend.spec.wanted:
        return backend.forward(inputs, parameters)[0]
    if options.recompute_output:
        return recompute.rebuildable(backend, inputs, parameters, options)
    return differentiable(backend, inputs, parameters, options)


def is_exporting(x: object) -> bool:
    """Whether a graph is being recorded for use elsewhere, and so may hold stock operators only."""
    may_be_strict = torch.compiler.is_dynamo_compiling() or type(x) is _compat.FakeTensor
    return _compat.is_exporting(may_be_strict) or torch.jit.is_tracing() or isinstance(x, torch.fx.Proxy)


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and in use if `x` is one
    return module is not None and isinstance(x, module.DTensor)


def _why_operators(tensors: list[Any], is_opaque: bool) -> str:
    """These have to see each operator, or have no kernel."""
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


def _varies_along_rows(call: Call, inputs: Inputs) -> bool:
    """Whether something multiplies or shifts the result that differs from one row of a sample to the next."""
    has_modulation = is_per_element(inputs.scale, call) or is_per_element(inputs.shift, call)
    return inputs.gate is not None or call.row_groups > 1 or has_modulation


def _rearranged_for_gate(call: Call, inputs: Inputs, parameters: Parameters) -> Callable | None:
    """The row kernels take groups, and one gate with a shift for every element. None if that is all there is."""
    if inputs.residual is not None:
        return _with_sum_first
    # A compiler fuses these steps with their neighbours, which a custom operator would prevent.
    needs_operators = torch.compiler.is_compiling() or _why_operators([*inputs, *parameters], False)
    is_double = any([tensor is not None and tensor.dtype is torch.float64 for tensor in inputs])
    if needs_operators or is_double or call.activation is not None or call.channels_first:
        return unfused
    if inputs.scale is not None:
        return _with_scale_as_gate if inputs.gate is None and is_per_element(inputs.scale, call) else unfused
    takes_shift = inputs.shift is None or (inputs.gate is not None and is_per_element(inputs.shift, call))
    return None if takes_shift else unfused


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
    """Whether it has a `__torch_function__` of its own, which may be waiting for torch's norm itself."""
    owner = next((base for base in cls.__mro__ if "__torch_function__" in vars(base)), Tensor)
    return owner is not Tensor and owner.__torch_function__ is not nn.Parameter.__torch_function__  # type: ignore[attr-defined]


def _is_planar(x: Tensor) -> bool:
    """Whether the kernels should walk it as it lies, with a row's elements far apart."""
    return x.dim() > 2 and x.stride(1) != 1 and 1 < x.shape[1] <= WIDEST_PLANAR_ROW


def _are_dense_terms(inputs: Inputs) -> bool:
    """Whether a kernel can read both terms of the sum in place, and the sum has the dtype of one of them."""
    x, residual = inputs.x, inputs.residual
    has_their_dtype = x.dtype is residual.dtype or torch.float32 in (x.dtype, residual.dtype)
    return (
        has_their_dtype
        and residual.dtype is not torch.float64
        and x.is_contiguous()
        and residual.is_contiguous()
    )


# Routes that compute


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


def _compiled(
    spec: Spec, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    return compiled.run(spec, inputs, parameters, options)


# Routes that rearrange


def unfused(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    return operators.unfused(
        call, inputs, parameters, lambda plain, x, own: again(plain, Inputs(x), own, options).y
    )


def _along_last_dimension(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    x, residual = inputs.x, inputs.residual
    rows = changed(inputs, x=x.movedim(1, -1), residual=None if residual is None else residual.movedim(1, -1))
    y, total = again(changed(call, channels_first=False), rows, parameters, options)
    y = y.movedim(-1, 1)
    return Outputs(
        y.contiguous() if x.is_contiguous() else y, None if total is None else total.movedim(-1, 1)
    )


def _with_modulation_folded(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    for listener in LISTENERS:
        listener.fusing(options)
    return again(*folded(call, inputs, parameters), options)


def _with_metadata(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    y = labelled(again(call, Inputs(bare(inputs.x)), parameters, options).y, call, inputs.x, parameters)
    return again(call, inputs, parameters, options) if y is None else Outputs(y)


def _with_scale_as_gate(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    call = call._replace(gate_activation="one_plus" if call.scale_offset else "identity", gate_first=False)
    return again(call, inputs._replace(gate=inputs.scale, scale=None), parameters, options)


def _with_sum_first(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    total = inputs.x + inputs.residual
    return Outputs(again(call, changed(inputs, x=total, residual=None), parameters, options).y, total)


def _with_terms_swapped(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    """The kernels give the sum the dtype of `x`."""
    return again(call, inputs._replace(x=inputs.residual, residual=inputs.x), parameters, options)


def _with_dense_copies(
    spec: Spec, again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    dense, parameters = layouts.dense_operands(spec, inputs, parameters)
    if call.copies_input and dense.x is not inputs.x and inputs.gate is None and inputs.residual is None:
        call = call._replace(copies_input=False)  # this copy will do
    return again(call, dense, parameters, options)
