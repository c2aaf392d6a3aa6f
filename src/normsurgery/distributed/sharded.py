"""GroupNorm whose groups span ranks: the single-device stages, with a collective at each merge."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normsurgery import backends
from normsurgery.backends.contract import GroupStages, Norm, Saved, Wanted, new_floats, new_gradient
from normsurgery.compiling import eager_unless_inlined
from normsurgery.core import recompute
from normsurgery.core.arguments import ACTIVATIONS, Call, describe, needs_gradients
from normsurgery.core.layouts import dense, dense_saved, in_layout_of
from normsurgery.distributed import exchange
from normsurgery.options import ComputeKeywords, ComputeOptions, compute_options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Sharding(NamedTuple):
    norm: Norm
    backend: GroupStages
    group: dist.ProcessGroup | None
    header: exchange.Header


@torch._disable_dynamo
def sharded_group_norm(
    local: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    group: dist.ProcessGroup | None = None,
    reduce_param_grads: bool = True,
    activation: str | None = None,
    **options: Unpack[ComputeKeywords],
) -> Tensor:
    """GroupNorm over samples whose positions are divided among the ranks of `group`.

    Every rank passes its own (N, C, ...) shard, with the same N and C. Shards may be uneven or empty. All
    ranks must call this, and run backward through it, together. The gradients of `weight` and `bias` are
    summed over the group unless `reduce_param_grads` is false.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("sharded_group_norm needs torch.distributed: call init_process_group first.")
    if dist.get_rank(group) < 0:
        raise ValueError("sharded_group_norm was called on a rank that is not in `group`.")
    try:
        checked = compute_options(options)
    except ValueError:
        exchange.report_failure(local, group)
        raise
    return run_sharded(
        local,
        Call("groupnorm", num_groups, weight, bias, eps, activation),
        checked,
        group,
        reduce_param_grads,
    )


def run_sharded(
    local: Tensor,
    call: Call,
    options: ComputeOptions,
    group: dist.ProcessGroup | None,
    reduce_param_grads: bool,
) -> Tensor:
    try:
        norm = describe(local, call, options)
        if local.dtype == torch.float64 or type(local) not in (Tensor, torch.nn.Parameter):
            raise TypeError(
                "a sharded GroupNorm takes a plain bfloat16, float16 or float32 tensor, "
                f"not a {type(local).__name__} of {local.dtype}."
            )
        backend = backends.choose(options.backend, local, norm.kind)
    except (TypeError, ValueError, RuntimeError):
        exchange.report_failure(local, group)
        raise
    # In fp32, so that their gradients are rounded once, after the sum over ranks.
    weight, bias = (p if p is None else p.float() for p in (call.weight, call.bias))
    x, weight, bias = dense(local, weight, bias, norm)
    trains = needs_gradients(x, weight, bias)
    if not trains:
        norm = norm._replace(keep="input")
    reduced = [reduce_param_grads and trains and p is not None and p.requires_grad for p in (weight, bias)]
    activation = (None, *ACTIVATIONS).index(norm.activation)
    header = exchange.Header(
        1, x.shape[0], norm.size, norm.eps, activation, trains, reduced[0] + 2 * reduced[1]
    )

    def run() -> Tensor:
        return _ShardedFunction.apply(x, weight, bias, _Sharding(norm, backend, group, header))

    if options.recompute_output and trains:
        return recompute.rebuildable(run, lambda *arguments: backend.apply(*arguments)[0], norm)
    return run()


class _ShardedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, sharding: _Sharding
    ) -> Tensor:
        norm, backend, group, header = ctx.sharding = sharding
        moments = backend.moments(x, norm) if x.numel() else None
        count, mean, m2 = exchange.share_moments(x, header, x.shape[1:].numel() // norm.size, moments, group)
        saved = Saved(x, None, mean, (m2 / count + norm.eps).rsqrt(), True)
        if x.numel():
            y, saved = backend.apply(saved, weight, bias, norm)
        else:
            y = torch.empty_like(x, dtype=norm.out_dtype)
        ctx.raw = saved.raw
        ctx.save_for_backward(*saved[:4], weight, bias, count)
        return y

    @staticmethod
    @eager_unless_inlined
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("a sharded GroupNorm has no second derivative: drop create_graph=True.")
        norm, backend, group, header = ctx.sharding
        *tensors, count = ctx.saved_tensors
        saved, weight, bias = dense_saved(tensors, ctx.raw, norm)
        dy, wanted = in_layout_of(dy, saved.values, norm), Wanted(*ctx.needs_input_grad[:3])
        if dy.numel():
            sums, dw, db = backend.sums(dy, saved, weight, bias, norm, wanted)
        else:
            sums = new_floats(dy, len(saved.rstd), 2).zero_()
            gradients = new_gradient(weight, wanted.weight), new_gradient(bias, wanted.bias)
            dw, db = (None if g is None else g.zero_() for g in gradients)

        if header.reduced_gradients:
            sums, *totals = exchange.sum_over_ranks([sums, *(g for g in (dw, db) if g is not None)], group)
            dw, db = (None if g is None else totals.pop(0).clone() for g in (dw, db))
        else:
            (sums,) = exchange.sum_over_ranks([sums], group)

        if not wanted.input:
            return None, dw, db, None
        if not dy.numel():
            return torch.empty_like(saved.values, dtype=norm.in_dtype), dw, db, None
        # Divided here, because the count is on the device and reading it would stall the host.
        return backend.input_gradient(dy, saved, weight, bias, norm, sums / count, 1), dw, db, None
