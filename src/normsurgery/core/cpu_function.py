"""The short way from a repeated call to a C++ kernel.

On a small input, the layers between `NormFunction` and the kernel take longer than the kernel does.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like, is_grad_enabled

from normsurgery.backends.contract import Norm, Wanted, new_floats, new_statistics
from normsurgery.backends.on_cpu import calls, norms
from normsurgery.compiling import eager_unless_inlined
from normsurgery.core.function import explain_unpacking, gradients
from normsurgery.core.repeats import Route, facts_of


class _Bound(NamedTuple):
    run: calls.Runner
    norm: Norm
    new_dtype: torch.dtype | None  # of the output, unless it is the input's
    centred: bool
    statistic: Tensor  # `empty_like` on this is the quickest way to allocate one
    backward_facts: tuple  # of dy, x, mean, rstd, weight and bias


def short_route(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, trains: bool
) -> Route | None:
    """For dense tensors with the same `facts_of` as these, if a kernel can serve them."""
    kernel = calls.find(x, norm) if norm.keep == "input" else None
    if kernel is None or not calls.fits(kernel, (weight, bias, None, None, x)):
        return None
    mean, rstd = new_statistics(x, norm)
    facts = facts_of(empty_like(x, dtype=norm.out_dtype), x, mean, rstd, weight, bias)
    assert facts is not None
    new_dtype = None if norm.out_dtype == x.dtype else norm.out_dtype
    # `empty_like` is slower on an expanded one, but a long one would take up room while it is remembered.
    statistic = rstd if len(rstd) <= 1024 else new_floats(x, 1).expand_as(rstd)
    bound = _Bound(calls.runner(kernel, weight, bias), norm, new_dtype, mean is not None, statistic, facts)
    if not trains:
        return functools.partial(CpuNormFunction.forward, None, bound)
    # On torch 2.7, `apply` has a wrapper for torch.func, under which no call comes here.
    return functools.partial(super(torch.autograd.Function, CpuNormFunction).apply, bound)


class CpuNormFunction(torch.autograd.Function):
    """Saves the tensors that `NormFunction` does, in its order: a checkpoint may recompute with the other.

    Any backward pass that is out of the ordinary goes to the general code.
    """

    @staticmethod
    def forward(ctx: Any, bound: _Bound, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        run, _, new_dtype, centred, statistic, _ = bound
        y = empty_like(x) if new_dtype is None else empty_like(x, dtype=new_dtype)
        rstd = empty_like(statistic)
        mean = empty_like(rstd) if centred else None
        run((weight, bias, None, None, x, y, None, None, None, mean, rstd))
        if ctx is not None:
            ctx.bound = bound
            ctx.save_for_backward(x, mean, rstd, weight, bias)
        return y

    @staticmethod
    @eager_unless_inlined
    def backward(ctx: Any, dy: Tensor) -> Any:
        run, norm, _, _, _, expected = ctx.bound
        try:
            x, mean, rstd, weight, bias = ctx.saved_tensors
        except RuntimeError as error:
            explain_unpacking(error, norm)
        _, wants_dx, wants_dw, wants_db = ctx.needs_input_grad
        if is_grad_enabled() or facts_of(dy, x, mean, rstd, weight, bias) != expected:
            kept = x, None, mean, rstd, weight, bias, None
            return None, *gradients(dy, kept, norm, norms, Wanted(wants_dx, wants_dw, wants_db))
        dx = empty_like(x) if wants_dx else None
        dw = empty_like(weight) if wants_dw else None
        db = empty_like(bias) if wants_db else None
        run((weight, bias, dw, db, None, None, x, dy, dx, mean, rstd))
        return None, dx, dw, db


# The engine calls this, which otherwise looks `backward` up anew each time.
CpuNormFunction._backward_cls.apply = CpuNormFunction.backward
