"""The autograd Function of every norm: what is saved, and how a second derivative gets back to the input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normsurgery import _compat
from normsurgery.backends.contract import Backend
from normsurgery.backends.custom_ops import OnCustomOps
from normsurgery.backends.on_torch.pieces import ALL
from normsurgery.backends.on_torch.storage import Normalised
from normsurgery.core import placeholders
from normsurgery.options import ComputeOptions
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec, layouts, operators

_READABLE = (Tensor, _compat.FakeTensor)


def differentiable(
    backend: Backend, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    # Autograd follows only those tensors that are arguments themselves.
    call = backend, inputs, parameters, options
    weight, bias = parameters.weight, parameters.bias
    result = NormFunction.apply(
        call, inputs.x, inputs.residual, weight, bias, inputs.gate, inputs.shift, inputs.add
    )
    outputs = Outputs(result) if inputs.residual is None else Outputs(*result)
    if backend.spec.keep != "input" and not backend.takes_any_backward:
        # A second derivative needs the input's place in the graph. These are never saved as tensors, because
        # hooks are promised only what backward reads.
        outputs.y.grad_fn.anchors = [
            placeholders.place_in_graph(term)
            for term in (inputs.x, inputs.residual, inputs.add)
            if term is not None and term.requires_grad
        ]
    return outputs


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Backend, Inputs, Parameters, ComputeOptions], *followed: object) -> Any:
        backend, inputs, parameters, options = call
        outputs, saved = backend.forward(inputs, parameters)
        mean = saved.mean if backend.spec.keep == "input" else None
        shift = saved.shift if options.recompute_output else None
        ctx.save_for_backward(
            saved.values,
            saved.scales,
            mean,
            saved.rstd,
            saved.weight,
            saved.bias,
            saved.gate,
            shift,
            saved.add,
        )
        if options.recompute_output and saved.scales is not None:
            ctx.mean = saved.mean  # for a rebuild of the input from its codes
        is_plain = type(saved.values) is Tensor and saved.gate is None
        is_unexposed = is_plain and not _compat.may_have_saved_tensor_hooks()
        ctx.backend, ctx.options = backend, options
        ctx.addresses = layouts.addresses(saved) if is_unexposed else None
        if outputs.total is None:
            return outputs.y
        ctx.set_materialize_grads(False)
        if "x" not in backend.spec.wanted:
            ctx.mark_non_differentiable(outputs.total)
        return outputs.y, outputs.total

    @staticmethod
    @_compat.eager_unless_inlined
    def backward(ctx: Any, dy: Tensor | None, of_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        backend = ctx.backend
        if dy is None or backend.spec.wanted == ("shift",):  # whose gradient is dy itself
            gradients = Gradients(of_total)
        elif backend.takes_any_backward:
            gradients = backend.backward(saved_by_norm(ctx), Outputs(dy, of_total))
        else:
            gradients = _gradients(ctx, dy, of_total)
        of_residual = None if backend.spec.residual_dtype is None else gradients.x
        of_shift = None if backend.spec.shift_dtype is None else dy
        return (
            None,
            gradients.x,
            of_residual,
            gradients.weight,
            gradients.bias,
            gradients.gate,
            of_shift,
            gradients.add,
        )


def _gradients(ctx: Any, dy: Tensor, of_total: Tensor | None) -> Gradients:
    spec, saved, is_watched = ctx.backend.spec, saved_by_norm(ctx), _compat.is_watched()
    if is_watched and torch.compiler.is_dynamo_compiling():  # compiled autograd
        return OnCustomOps(spec, ctx.options.backend).backward(saved, Outputs(dy, of_total))
    is_traced = torch.is_grad_enabled() or (
        is_watched and (_compat.is_transforming() or _compat.is_under_make_fx())
    )
    if not is_traced and _is_readable(dy) and (of_total is None or _is_readable(of_total)):
        saved = layouts.dense_saved(spec, saved, ctx.addresses)
        return ctx.backend.backward(saved, layouts.dense_arriving(spec, dy, of_total))
    x = saved.values if spec.keeps_input else _centred_input(spec, saved, ctx.anchors)
    # x̂ has what was added already, and a zero then stands in for that, to collect its gradient.
    is_within = saved.add is None and "add" in spec.wanted
    add = saved.rstd.new_zeros(spec.add_shape).requires_grad_() if is_within else saved.add
    inputs, parameters = Inputs(x, gate=saved.gate, add=add), Parameters(saved.weight, saved.bias)
    gradients = _differentiable_gradients(spec, inputs, parameters, dy)
    return gradients if of_total is None else gradients._replace(x=gradients.x + of_total)


def _is_readable(gradient: Tensor) -> bool:
    return type(gradient) in _READABLE and _compat.has_storage(gradient)


def saved_by_norm(ctx: Any) -> Saved:
    """Return what the autograd node of a norm's output has saved."""
    try:
        return Saved(*ctx.saved_tensors)
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        raise RuntimeError(
            f"{error}\nA low-precision {ctx.backend.spec.kind} keeps its input itself, not a copy, and so any "
            "gate. If that is what changed, write `h = h + ...` for `h += ...`, or exclude this norm."
        ) from None


class InPlaceOf(torch.autograd.Function):
    """The first argument's value, in the place that the others have in the graph."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, *anchors: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: object) -> None:
        ctx.anchors = len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (None,) + (gradient,) * ctx.anchors


def _centred_input(spec: Spec, saved: Saved, anchors: list[Tensor]) -> Tensor:
    """Return the input less its mean, which the norm ignores."""
    normalised = Normalised(spec, layouts.dense_saved(spec, saved), False)
    centred = normalised[ALL, ALL, ALL] / normalised.rstd
    with torch.enable_grad():
        return InPlaceOf.apply((centred.mT if spec.channels_first else centred).reshape(spec.shape), *anchors)


def _differentiable_gradients(spec: Spec, inputs: Inputs, parameters: Parameters, dy: Tensor) -> Gradients:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases stop each gradient here: x may depend on a shared weight, or have hooks of its own.
        inputs, parameters = _aliases(inputs), _aliases(parameters)
        y = operators.composite(spec, inputs, parameters)
    named = inputs._asdict() | parameters._asdict()
    wanted = {name: named[name] for name in Gradients._fields if name in spec.wanted}
    gradients = torch.autograd.grad(y, [*wanted.values()], dy, create_graph=create_graph) if wanted else ()
    return Gradients(**dict(zip(wanted, gradients)))


def _aliases(record: Any) -> Any:
    return record._make(tensor if tensor is None else tensor.view_as(tensor) for tensor in record)
