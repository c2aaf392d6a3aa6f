"""The eager autograd Function: what is saved, and how a second derivative gets back to the input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normsurgery import _compat
from normsurgery.backends.contract import Backend
from normsurgery.backends.on_torch.pieces import ALL
from normsurgery.backends.on_torch.storage import Normalised
from normsurgery.core import operators
from normsurgery.core.layouts import laid_out, packed, unpacked
from normsurgery.spec import Operands, Saved, Spec


def differentiable(spec: Spec, operands: Operands, backend: Backend, keeps_mean: bool = False) -> Tensor:
    """With `keeps_mean`, the input can be rebuilt from 8 bits."""
    anchor = _Anchor.apply(operands.x) if spec.keep != "input" and operands.x.requires_grad else None
    return NormFunction.apply((spec, backend, anchor, keeps_mean), *operands)


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Spec, Backend, Tensor | None, bool], *tensors: Tensor | None) -> Tensor:
        spec, backend, _, keeps_mean = ctx.how = how
        operands = Operands(*tensors)
        y, saved = backend.forward(spec, operands)
        if keeps_mean:
            ctx.mean = saved.centre
        ctx.save_for_backward(*packed(saved, operands))
        return y

    @staticmethod
    @_compat.eager_unless_inlined
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, *_gradients(ctx, dy, Operands(*ctx.needs_input_grad[1:]))


def differentiable_sum(spec: Spec, operands: Operands, residual: Tensor, backend: Backend) -> Any:
    has_anchor = spec.keep != "input" and (operands.x.requires_grad or residual.requires_grad)
    anchor = _Anchor.apply(operands.x, residual) if has_anchor else None
    return SumNormFunction.apply((spec, backend, anchor), residual, *operands)


class SumNormFunction(torch.autograd.Function):
    """The norm of `x + residual`, and that sum."""

    @staticmethod
    def forward(
        ctx: Any, how: tuple[Spec, Any, Tensor | None], residual: Tensor, *tensors: Tensor | None
    ) -> Any:
        spec, backend, _ = ctx.how = how
        operands = Operands(*tensors)
        y, total, saved = backend.forward_of_sum(spec, operands, residual)
        ctx.save_for_backward(*packed(saved, operands))
        ctx.set_materialize_grads(False)
        if not any(ctx.needs_input_grad[1:3]):
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    @_compat.eager_unless_inlined
    def backward(ctx: Any, dy: Tensor | None, of_sum: Tensor | None) -> Any:
        _, for_residual, for_x, *others = ctx.needs_input_grad
        found = Operands(of_sum)
        if dy is not None:
            wanted = Operands(for_residual or for_x, *others)
            found = _gradients(ctx, dy, wanted, of_sum if wanted.x else None)
        return None, found.x if for_residual else None, found.x if for_x else None, *found[1:]


def _gradients(ctx: Any, dy: Tensor, wanted: Operands, onto: Tensor | None = None) -> Operands:
    """`onto` is added to dx."""
    spec, backend, anchor = ctx.how[:3]
    tensors = _saved_tensors(ctx, spec)
    operands, saved = unpacked(spec, tensors)
    is_readable = _is_readable(dy) and (onto is None or _is_readable(onto))
    if is_readable and not (
        torch.is_grad_enabled() or _compat.is_transforming() or _compat.is_under_make_fx()
    ):
        if onto is None:
            return backend.backward(spec, operands, saved, laid_out(dy, spec), wanted)
        return backend.backward(spec, operands, saved, laid_out(dy, spec), wanted, laid_out(onto, spec))
    # From the saved tensors themselves, since copies of them may lie outside the graph.
    x = tensors[0] if saved.raw else _centred_input(spec, saved)
    if anchor is not None:
        with torch.enable_grad():
            x = _InPlaceOf.apply(x, anchor)
    found = _differentiable_gradients(spec, Operands(x, *tensors[4:]), dy, wanted)
    return found if onto is None else found._replace(x=found.x + onto)


def _is_readable(gradient: Tensor) -> bool:
    return type(gradient) in (Tensor, _compat.FakeTensor) and _compat.has_storage(gradient)


def _saved_tensors(ctx: Any, spec: Spec) -> tuple:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        raise RuntimeError(
            f"{error}\nA low-precision {spec.kind} keeps its input itself, not a copy. If that is what "
            "changed, write `h = h + ...` for `h += ...`, or exclude this norm."
        ) from None


class _Anchor(torch.autograd.Function):
    """The input's place in the graph without its memory, for a second derivative where the input is not kept.

    It is never saved as a tensor, because a hook that copies would give it the input's full size.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *added: Tensor) -> Tensor:
        anchor = x.new_empty_strided(x.shape, [0] * x.dim())
        anchor.untyped_storage().resize_(0)  # nothing reads it
        return anchor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (gradient,) * len(ctx.needs_input_grad)


class _InPlaceOf(torch.autograd.Function):
    """The first argument's value, in the second's place in the graph."""

    @staticmethod
    def forward(value: Tensor, anchor: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to save."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient

    generate_vmap_rule = True


def _centred_input(spec: Spec, saved: Saved) -> Tensor:
    """The input less its mean, which the norm ignores."""
    normalised = Normalised(spec, saved)
    centred = normalised[ALL, ALL, ALL] / normalised.rstd
    return (centred.mT if spec.channels_first else centred).reshape(spec.shape)


def _differentiable_gradients(spec: Spec, operands: Operands, dy: Tensor, wanted: Operands) -> Operands:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases stop each gradient here: x may depend on a shared weight, or have hooks of its own.
        aliases = Operands(*(t if t is None else t.view_as(t) for t in operands))
        y = operators.composite(spec, aliases)
    chosen = [alias for alias, is_wanted in zip(aliases, wanted) if is_wanted]
    found = iter(torch.autograd.grad(y, chosen, dy, create_graph=create_graph))
    return Operands(*(next(found) if is_wanted else None for is_wanted in wanted))
