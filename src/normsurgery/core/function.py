"""The eager autograd Function: what is saved, and how a second derivative gets back to the input."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from normsurgery.backends.contract import Backend, Gradients, Norm, Saved, Wanted
from normsurgery.backends.on_torch.pieces import ALL
from normsurgery.backends.on_torch.storage import Normalised
from normsurgery.compiling import eager_unless_inlined
from normsurgery.core import operators
from normsurgery.core.layouts import dense_saved, in_layout_of
from normsurgery.core.transforms import is_transforming, is_under_make_fx


class NormFunction(torch.autograd.Function):
    """Returns the output and, where the input is not kept, an anchor.

    The anchor holds no memory. It has the input's shape and hands its gradient straight to the input, so
    a backward pass that is itself differentiated can tie the kept value to the graph.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, backend: Backend
    ) -> Any:
        y, saved = backend.forward(x, weight, bias, norm)
        ctx.norm, ctx.backend = norm, backend
        if saved.raw:
            ctx.save_for_backward(*saved[:4], weight, bias, None)
            return y
        anchor = saved.rstd.as_strided(x.shape, [0] * x.dim())
        ctx.save_for_backward(*saved[:4], weight, bias, anchor)
        ctx.set_materialize_grads(False)
        return y, anchor

    @staticmethod
    @eager_unless_inlined
    def backward(ctx: Any, dy: Tensor | None, d_anchor: Tensor | None = None) -> Any:
        if dy is None:
            return d_anchor, None, None, None, None
        try:
            kept = ctx.saved_tensors
        except RuntimeError as error:
            explain_unpacking(error, ctx.norm)
        dx, dw, db = gradients(dy, kept, ctx.norm, ctx.backend, Wanted(*ctx.needs_input_grad[:3]))
        if d_anchor is not None and dx is not None:
            dx = dx + d_anchor
        return dx, dw, db, None, None


def differentiable(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, backend: Backend
) -> Tensor:
    result = NormFunction.apply(x, weight, bias, norm, backend)
    return result[0] if type(result) is tuple else result


def gradients(dy: Tensor, kept: tuple, norm: Norm, backend: Backend, wanted: Wanted) -> Gradients:
    """From what `NormFunction` saves, in whatever form it comes back."""
    *tensors, anchor = kept
    saved, weight, bias = dense_saved(tensors, anchor is None, norm)
    if _is_plain(dy) and not (torch.is_grad_enabled() or is_transforming() or is_under_make_fx()):
        return backend.backward(in_layout_of(dy, saved.values, norm), saved, weight, bias, norm, wanted)
    x, *_, weight, bias = tensors  # not copies, which would be outside the graph
    with torch.enable_grad():
        x = x if saved.raw else _Anchored.apply(_centred_input(saved, norm), anchor)
    return _differentiable_gradients(dy, x, weight, bias, norm, wanted)


def explain_unpacking(error: RuntimeError, norm: Norm) -> NoReturn:
    """Raises what reading the saved tensors did, with advice if one was changed."""
    if "inplace operation" not in str(error):
        raise error
    raise RuntimeError(
        f"{error}\nA low-precision {norm.kind} keeps its input itself, not a copy. If that is what "
        "changed, write `h = h + ...` for `h += ...`, or exclude this norm."
    ) from None


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory can be read directly: not so for a batch of gradients under vmap."""
    return type(tensor) is Tensor and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


class _Anchored(torch.autograd.Function):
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


def _centred_input(saved: Saved, norm: Norm) -> Tensor:
    """The input less its mean, which the norm ignores."""
    normalised = Normalised(saved, norm)
    return (normalised[ALL, ALL, ALL] / normalised.rstd).reshape(saved.values.shape)


def _differentiable_gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
) -> Gradients:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases stop each gradient here: x may depend on a shared weight, or have hooks of its own.
        inputs = [t if t is None else t.view_as(t) for t in (x, weight, bias)]
        y = operators.composite(inputs[0], inputs[1], inputs[2], norm)  # type: ignore[arg-type]
    chosen = [t for t, want in zip(inputs, wanted) if want and t is not None]
    found = iter(torch.autograd.grad(y, chosen, dy, create_graph=create_graph))
    return Gradients(*(next(found) if want else None for want in wanted))
