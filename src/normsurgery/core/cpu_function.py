"""The short way from a repeated call to a C++ kernel.

On a small input, the layers between `NormFunction` and the kernel take longer than the kernel does.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like, is_grad_enabled

from normsurgery.backends.contract import Norm, Wanted, new_floats, statistics_count
from normsurgery.backends.on_cpu import calls, norms
from normsurgery.core.function import gradients, saved_tensors
from normsurgery.core.repeats import Route, facts_of


class _Bound(NamedTuple):
    run: calls.Runner
    norm: Norm
    # `empty_like` on this is the quickest way to allocate. Its rows are rstd and, if there is one, the mean.
    statistics: Tensor
    mean_offset: int  # in bytes, or 0 without a mean
    backward_facts: tuple  # of dy, x, the statistics, weight and bias


def short_route(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, trains: bool
) -> Route | None:
    """For dense tensors with the same `facts_of` as these, if a kernel can serve them."""
    kernel = calls.find(x, norm) if norm.keep == "input" else None
    if kernel is None or not calls.fits(kernel, (weight, bias, None, None, x)):
        return None
    count, centred = statistics_count(x, norm), norm.kind != "rmsnorm"
    statistics = new_floats(x, 1).expand(1 + centred, count)
    facts = facts_of(empty_like(x, dtype=norm.out_dtype), x, empty_like(statistics), weight, bias)
    assert facts is not None
    bound = _Bound(calls.runner(kernel, weight, bias), norm, statistics, 4 * count * centred, facts)
    if not trains:
        return functools.partial(CpuNormFunction.forward, None, bound)
    # On torch 2.7, `apply` has a wrapper for torch.func, under which no call comes here.
    return functools.partial(super(torch.autograd.Function, CpuNormFunction).apply, bound)


class CpuNormFunction(torch.autograd.Function):
    """Leaves any backward pass that is out of the ordinary to the general code."""

    @staticmethod
    def forward(ctx: Any, bound: _Bound, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        run, norm, statistics, mean_offset, _ = bound
        y = empty_like(x) if norm.out_dtype is x.dtype else empty_like(x, dtype=norm.out_dtype)
        statistics = empty_like(statistics)
        rstd = statistics.data_ptr()
        run((weight, bias, None, None, x, y, None, None, None), mean_offset and rstd + mean_offset, rstd)
        if ctx is not None:
            ctx.bound = bound
            ctx.save_for_backward(x, statistics, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        run, norm, _, mean_offset, expected = ctx.bound
        x, statistics, weight, bias = saved_tensors(ctx, norm)
        _, wants_dx, wants_dw, wants_db = ctx.needs_input_grad
        if is_grad_enabled() or facts_of(dy, x, statistics, weight, bias) != expected:
            kept = x, None, statistics[1] if mean_offset else None, statistics[0], weight, bias, None
            return None, *gradients(dy, kept, norm, norms, Wanted(wants_dx, wants_dw, wants_db))
        dx = empty_like(x) if wants_dx else None
        dw = empty_like(weight) if wants_dw else None
        db = empty_like(bias) if wants_db else None
        rstd = statistics.data_ptr()
        run((weight, bias, dw, db, None, None, x, dy, dx), mean_offset and rstd + mean_offset, rstd)
        return None, dx, dw, db


# The engine calls this, which otherwise looks `backward` up anew each time.
CpuNormFunction._backward_cls.apply = CpuNormFunction.backward
