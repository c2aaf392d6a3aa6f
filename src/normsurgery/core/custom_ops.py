"""The backends as custom operators, for `torch.compile`.

They cost about three times the host time of an autograd Function, so eager calls do not come here.
Operators cannot return None or an input, so an absent result is an empty tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normsurgery import backends
from normsurgery.backends import on_fake
from normsurgery.core.layouts import dense, laid_out, unpacked
from normsurgery.spec import Operands, Spec

_SPEC = (
    "str kind, SymInt size, float eps, str? activation, bool unit_offset, ScalarType in_dtype, "
    "ScalarType out_dtype, str keep, str scale_rounding, ScalarType scale_dtype, SymInt[] shape, bool channels_last, "
    "float negative_slope, bool channels_first, bool per_sample"
)
_OTHERS, _COUNT = ", ".join(f"Tensor? {name}" for name in Operands._fields[1:]), len(Operands._fields)
# torch.compile's cache outlives an upgrade and knows only the call. Raise this when the shapes or layouts
# that `forward` returns change.
_REVISION = 2
_library = torch.library.Library("normsurgery", "DEF")
_TAGS = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
_library.define(
    f"forward(Tensor x, {_OTHERS}, str backend, {_SPEC}, *, int revision=0)"
    " -> (Tensor y, Tensor kept, Tensor scales, Tensor mean, Tensor rstd)",
    tags=_TAGS,
)
_library.define(
    f"backward(Tensor dy, Tensor values, Tensor? scales, Tensor? mean, Tensor rstd, {_OTHERS}, bool[] wanted, "
    f"str backend, {_SPEC}) -> ({', '.join(['Tensor'] * _COUNT)})",
    tags=_TAGS,
)
_library.define(f"rebuild(Tensor values, Tensor rstd, {_OTHERS}, str backend, {_SPEC}) -> Tensor", tags=_TAGS)


def run(spec: Spec, operands: Operands, backend: str) -> tuple:
    """The output, then what backward keeps."""
    return torch.ops.normsurgery.forward(*operands, backend, *spec, revision=_REVISION)


def rebuild(spec: Spec, tensors: Sequence[Any], backend: str) -> Tensor:
    """From x̂ in fp16, rstd and the parameters."""
    return torch.ops.normsurgery.rebuild(*tensors, backend, *spec)


def _split(arguments: Sequence[Any]) -> tuple[Sequence[Any], str, Spec]:
    """What comes before the backend's name, that name, and the spec after it."""
    *before, backend = arguments[: -len(Spec._fields)]
    spec = Spec(*arguments[-len(Spec._fields) :])
    return before, backend, spec._replace(shape=tuple(spec.shape))


def _present(like: Tensor, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0, dtype=torch.float32) if t is None else t for t in tensors)


def _forward(is_fake: bool, *arguments: Any, revision: int = 0) -> tuple:
    tensors, name, spec = _split(arguments)
    backend = on_fake if is_fake else backends.choose(name, spec, tensors[0])
    y, saved = backend.forward(spec, dense(spec, Operands(*tensors)))
    return _present(y, y, None if saved.raw else saved.values, *saved[1:4])


def _backward(is_fake: bool, *arguments: Any) -> tuple:
    (dy, *tensors, wanted), name, spec = _split(arguments)
    backend = on_fake if is_fake else backends.choose(name, spec, dy)
    return _present(
        dy, *backend.backward(spec, *unpacked(spec, tensors), laid_out(dy, spec), Operands(*wanted))
    )


def _rebuild(is_fake: bool, *arguments: Any) -> Tensor:
    (values, rstd, *others), name, spec = _split(arguments)
    backend = on_fake if is_fake else backends.choose(name, spec, values)
    return backend.rebuild(spec, *unpacked(spec, (values, None, None, rstd, *others)))


def _setup_context(ctx: Any, inputs: tuple, keyword_only_inputs: dict, output: tuple) -> None:
    (x, *others), ctx.backend, ctx.spec = _split(inputs)
    _, kept, scales, mean, rstd = output
    ctx.mark_non_differentiable(kept, scales, mean, rstd)
    ctx.set_materialize_grads(False)
    if ctx.spec.keep == "input":
        ctx.save_for_backward(x, None, None if ctx.spec.kind == "rmsnorm" else mean, rstd, *others)
    else:
        ctx.save_for_backward(kept, None if ctx.spec.keep == "half" else scales, None, rstd, *others)


def _differentiate(ctx: Any, dy: Tensor, *unused: Any) -> tuple:
    wanted = list(ctx.needs_input_grad[:_COUNT])
    gradients = torch.ops.normsurgery.backward(dy, *ctx.saved_tensors, wanted, ctx.backend, *ctx.spec)
    return *(g if want else None for g, want in zip(gradients, wanted)), *[None] * (1 + len(ctx.spec))


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(
        "normsurgery's norms have no second derivative under torch.compile. Run this step eagerly."
    )


for _name, _function in (("forward", _forward), ("backward", _backward), ("rebuild", _rebuild)):
    _library.impl(_name, functools.partial(_function, False), "CompositeExplicitAutograd")
    torch.library.register_fake(f"normsurgery::{_name}", functools.partial(_function, True), lib=_library)
torch.library.register_autograd(
    "normsurgery::forward", _differentiate, setup_context=_setup_context, lib=_library
)
torch.library.register_autograd("normsurgery::backward", _refuse_second_derivative, lib=_library)
