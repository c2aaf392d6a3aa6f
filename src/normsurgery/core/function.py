"""The autograd Function of every norm: what is saved, and how a second derivative gets back to the input."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from normsurgery import _compat
from normsurgery.backends.contract import Backend
from normsurgery.backends.custom_ops import OnCustomOps
from normsurgery.backends.on_torch.pieces import ALL
from normsurgery.backends.on_torch.storage import Normalised
from normsurgery.core import kept, placeholders
from normsurgery.options import ComputeOptions
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec, layouts, operators

_READABLE = (Tensor, _compat.FakeTensor)


def differentiable(
    backend: Backend, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    # Autograd follows only those tensors that are arguments themselves.
    x, residual, _, shift, gate, add = inputs
    apply = NormFunction.apply if backend.takes_any_backward else _apply_directly
    result = apply((backend, inputs, parameters, options), x, residual, *parameters, gate, shift, add)
    outputs = Outputs(result) if residual is None else Outputs(*result)
    if backend.spec.keep != "input" and not backend.takes_any_backward:
        # A second derivative needs the input's place in the graph. These are never saved as tensors, because
        # hooks are promised only what backward reads.
        outputs.y.grad_fn.anchors = [
            placeholders.place_in_graph(term)
            for term in (x, residual, add)
            if term is not None and term.requires_grad
        ]
    return outputs


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Backend, Inputs, Parameters, ComputeOptions], *followed: object) -> Any:
        backend, inputs, parameters, options = call
        (y, total), (values, scales, mean, rstd, weight, bias, gate, shift, add) = backend.forward(
            inputs, parameters
        )
        spec = backend.spec
        if options.recompute_output and scales is not None:
            ctx.mean = mean  # for a rebuild of the input from its codes
        if shift is not None and not (options.recompute_output or spec.backward_reads_shift):
            shift = None
        saved = values, scales, mean if spec.keep == "input" else None, rstd, weight, bias, gate, shift, add
        ctx.save_for_backward(*saved)
        ctx.backend, ctx.options = backend, options
        if total is None:
            return y
        ctx.set_materialize_grads(False)
        if "x" not in spec.wanted:
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    @_compat.eager_unless_inlined
    def backward(ctx: Any, dy: Tensor | None, of_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        backend = ctx.backend
        spec = backend.spec
        shifts_each_element = (
            spec.shift_dtype is not None and not spec.modulates
        )  # so its gradient is dy itself
        if dy is None or (shifts_each_element and spec.wanted == ("shift",)):
            gradients = Gradients(of_total)
        elif backend.takes_any_backward:
            gradients = backend.backward(saved_by_norm(ctx), Outputs(dy, of_total))
        else:
            saved, arriving = saved_by_norm(ctx), Outputs(dy, of_total)
            ready, keep = kept.find(backend.ready_operands, (), dy, of_total, *saved)
            if ready == "saved":
                arriving = layouts.dense_arriving(spec, dy, of_total)
            gradients = backend.backward(saved, arriving) if ready else _gradients(ctx, saved, arriving, keep)
        dx, dw, db, dgate, dadd, dshift = gradients
        of_residual = None if spec.residual_dtype is None else dx
        return None, dx, of_residual, dw, db, dgate, dy if shifts_each_element else dshift, dadd


# Older versions of torch wrap this in Python, for torch.func, which no eager backend is chosen under.
_apply_directly = super(torch.autograd.Function, NormFunction).apply  # type: ignore[misc]


def _gradients(ctx: Any, saved: Saved, arriving: Outputs, keep: kept.Keep | None) -> Gradients:
    """Take a backward pass that is new or unusual. Where the backend needs no copies, `keep` notes that."""
    spec, (dy, of_total) = ctx.backend.spec, arriving
    if torch.compiler.is_dynamo_compiling():  # compiled autograd
        return OnCustomOps(spec, ctx.options.backend).backward(saved, arriving)
    is_traced = torch.is_grad_enabled() or _compat.is_transforming() or _compat.is_under_make_fx()
    if not is_traced and _is_readable(dy) and (of_total is None or _is_readable(of_total)):
        dense_saved, dense_arriving = (
            layouts.dense_saved(spec, saved),
            layouts.dense_arriving(spec, *arriving),
        )
        if keep is not None and _are_same(saved, dense_saved):
            keep("all" if _are_same(arriving, dense_arriving) else "saved")
        return ctx.backend.backward(dense_saved, dense_arriving)
    x = saved.values if spec.keeps_input else _centred_input(spec, saved, ctx.anchors)
    # x̂ has what was added already, and a zero then stands in for that, to collect its gradient.
    is_within = saved.add is None and "add" in spec.wanted
    add = saved.rstd.new_zeros(spec.add_shape).requires_grad_() if is_within else saved.add
    shift = saved.shift if spec.modulates else None
    if spec.modulates and not spec.backward_reads_shift:  # likewise
        shift = saved.rstd.new_zeros(spec.gate_shape).requires_grad_()
    inputs, parameters = (
        Inputs(x, shift=shift, gate=saved.gate, add=add),
        Parameters(saved.weight, saved.bias),
    )
    gradients = _differentiable_gradients(spec, inputs, parameters, dy)
    return gradients if of_total is None else gradients._replace(x=gradients.x + of_total)


def rebuilt(backend: Backend, saved: Saved) -> Tensor:
    """Return the norm's output again."""
    ready, keep = kept.find(backend.ready_operands, (), *saved)
    dense = saved if ready else layouts.dense_saved(backend.spec, saved)
    if keep is not None and _are_same(saved, dense):
        keep("all")
    return backend.rebuild(dense)


def _are_same(given: tuple, dense: tuple) -> bool:
    return all(map(operator.is_, given, dense))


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
    wanted = {
        name: named[name] for name in Gradients._fields if name in spec.wanted and named[name] is not None
    }
    gradients = torch.autograd.grad(y, [*wanted.values()], dy, create_graph=create_graph) if wanted else ()
    return Gradients(**dict(zip(wanted, gradients)))


def _aliases(record: Any) -> Any:
    return record._make(tensor if tensor is None else tensor.view_as(tensor) for tensor in record)
