"""The backends as custom operators, for `torch.compile` and fake tensors.

They cost about three times the host time of an autograd Function, so eager calls do not come here.
Operators cannot return None or an input, so an absent result is an empty tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normsurgery import backends
from normsurgery.backends.contract import Norm, Saved, Wanted, new_saved, new_statistics
from normsurgery.core.layouts import dense, dense_saved, in_layout_of

_NORM = (
    "str kind, SymInt size, float eps, str? activation, bool unit_offset, ScalarType in_dtype, "
    "ScalarType out_dtype, str keep, str scale_rounding, ScalarType scale_dtype"
)
# torch.compile's cache outlives an upgrade and knows only the call. Raise this when the shapes or layouts
# that `forward` returns change.
_REVISION = 1
_library = torch.library.Library("normsurgery", "DEF")
_TAGS = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
_library.define(
    f"forward(Tensor x, Tensor? weight, Tensor? bias, str backend, {_NORM}, *, int revision=0)"
    " -> (Tensor y, Tensor kept, Tensor scales, Tensor mean, Tensor rstd)",
    tags=_TAGS,
)
_library.define(
    "backward(Tensor dy, Tensor values, Tensor? scales, Tensor? mean, Tensor rstd, Tensor? weight, "
    f"Tensor? bias, bool[] wanted, str backend, {_NORM}) -> (Tensor dx, Tensor dw, Tensor db)",
    tags=_TAGS,
)


def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, backend: str) -> Tensor:
    return torch.ops.normsurgery.forward(x, weight, bias, backend, *norm, revision=_REVISION)[0]


def _present(like: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0, dtype=torch.float32) if t is None else t for t in tensors)


def _forward_results(y: Tensor, saved: Saved) -> tuple[Tensor, ...]:
    return _present(y, y, None if saved.raw else saved.values, saved.scales, saved.mean, saved.rstd)


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, backend: str, *fields: Any, revision: int = 0
) -> tuple:
    norm = Norm(*fields)
    chosen = backends.choose(backend, x, norm.kind)
    return _forward_results(*chosen.forward(*dense(x, weight, bias, norm), norm))


def _fake_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, backend: str, *fields: Any, revision: int = 0
) -> tuple:
    norm = Norm(*fields)
    x = in_layout_of(x, x, norm)
    saved = new_saved(Saved(x, None, *new_statistics(x, norm), True), norm)
    return _forward_results(torch.empty_like(x, dtype=norm.out_dtype), saved)


def _backward(dy: Tensor, values: Tensor, *rest: Any) -> tuple:
    scales, mean, rstd, weight, bias, wanted, backend, *fields = rest
    norm = Norm(*fields)
    saved, weight, bias = dense_saved((values, scales, mean, rstd, weight, bias), norm.keep == "input", norm)
    dy = in_layout_of(dy, saved.values, norm)
    chosen = backends.choose(backend, dy, norm.kind)
    return _present(dy, *chosen.backward(dy, saved, weight, bias, norm, Wanted(*wanted)))


def _fake_backward(dy: Tensor, values: Tensor, *rest: Any) -> tuple:
    _, _, _, weight, bias, wanted, _, *fields = rest
    norm = Norm(*fields)
    return _present(
        dy,
        torch.empty_like(in_layout_of(values, values, norm), dtype=norm.in_dtype) if wanted[0] else None,
        weight.new_empty(weight.shape) if wanted[1] else None,
        bias.new_empty(bias.shape) if wanted[2] else None,
    )


def _setup_context(ctx: Any, inputs: tuple, keyword_only_inputs: dict, output: tuple) -> None:
    x, weight, bias, ctx.backend, *fields = inputs
    ctx.norm = norm = Norm(*fields)
    _, kept, scales, mean, rstd = output
    ctx.mark_non_differentiable(kept, scales, mean, rstd)
    ctx.set_materialize_grads(False)
    if norm.keep == "input":
        ctx.save_for_backward(x, None, None if norm.kind == "rmsnorm" else mean, rstd, weight, bias)
    else:
        ctx.save_for_backward(kept, None if norm.keep == "half" else scales, None, rstd, weight, bias)


def _differentiate(ctx: Any, dy: Tensor, *unused: Any) -> tuple:
    wanted = list(ctx.needs_input_grad[:3])
    gradients = torch.ops.normsurgery.backward(dy, *ctx.saved_tensors, wanted, ctx.backend, *ctx.norm)
    return *(g if want else None for g, want in zip(gradients, wanted)), *[None] * (1 + len(ctx.norm))


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(
        "normsurgery's norms have no second derivative under torch.compile. Run this step eagerly."
    )


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("normsurgery::forward", _fake_forward, lib=_library)
torch.library.register_fake("normsurgery::backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "normsurgery::forward", _differentiate, setup_context=_setup_context, lib=_library
)
torch.library.register_autograd("normsurgery::backward", _refuse_second_derivative, lib=_library)
