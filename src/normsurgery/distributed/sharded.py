"""GroupNorm whose groups span ranks: the single-device stages, with a collective at each merge."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normsurgery import backends
from normsurgery._compat import eager_unless_inlined, never_compiled
from normsurgery.backends.contract import GroupStages, new_floats, new_gradients
from normsurgery.core import recompute
from normsurgery.core.arguments import checked, needs_gradients
from normsurgery.core.layouts import dense, laid_out, packed, unpacked
from normsurgery.distributed import exchange
from normsurgery.options import ComputeKeywords, ComputeOptions, compute_options
from normsurgery.spec import Call, Operands, Saved, Spec
from normsurgery.spec.activations import ACTIVATIONS

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Sharding(NamedTuple):
    spec: Spec
    backend: GroupStages
    group: dist.ProcessGroup | None
    header: exchange.Header


@never_compiled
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
    negative_slope: float = 0.01,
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
        parsed = compute_options(options)
    except ValueError:
        exchange.report_failure(local, group)
        raise
    call = Call("groupnorm", num_groups, eps, activation, False, negative_slope)
    return run_sharded(call, Operands(local, weight, bias), parsed, group, reduce_param_grads)


def run_sharded(
    call: Call,
    operands: Operands,
    options: ComputeOptions,
    group: dist.ProcessGroup | None,
    reduce_param_grads: bool,
) -> Tensor:
    local = operands.x
    try:
        spec = checked(call, operands, options)
        if local.dtype == torch.float64 or type(local) not in (Tensor, torch.nn.Parameter):
            raise TypeError(
                "a sharded GroupNorm takes a plain bfloat16, float16 or float32 tensor, "
                f"not a {type(local).__name__} of {local.dtype}."
            )
        backend = backends.choose(options.backend, spec, local)
    except (TypeError, ValueError, RuntimeError):
        exchange.report_failure(local, group)
        raise
    if not local.numel():
        spec = spec._replace(keep="input")
    # In fp32, so that their gradients are rounded once, after the sum over ranks.
    operands = dense(spec, Operands(local, *(p if p is None else p.float() for p in operands[1:])))
    trains = needs_gradients(operands)
    reduced = [reduce_param_grads and trains and p is not None and p.requires_grad for p in operands[1:]]
    activation = (None, *ACTIVATIONS).index(spec.activation)
    header = exchange.Header(
        1, len(local), spec.size, spec.eps, activation, trains, reduced[0] + 2 * reduced[1]
    )

    def run() -> Tensor:
        return _ShardedFunction.apply(_Sharding(spec, backend, group, header), *operands)

    if options.recompute_output and trains:
        return recompute.rebuildable(run, lambda *arguments: backend.apply(*arguments)[0], spec, local)
    return run()


class _ShardedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sharding: _Sharding, *tensors: Tensor | None) -> Tensor:
        spec, backend, group, header = ctx.sharding = sharding
        operands = Operands(*tensors)
        x = operands.x
        moments = backend.moments(spec, x) if x.numel() else None
        ctx.count, mean, m2 = exchange.share_moments(
            x, header, x.shape[1:].numel() // spec.size, moments, group
        )
        saved = Saved(x, None, mean, (m2 / ctx.count + spec.eps).rsqrt(), True)
        if x.numel():
            y, saved = backend.apply(spec, operands, saved)
        else:
            y = torch.empty_like(x, dtype=spec.out_dtype)
        ctx.save_for_backward(*packed(saved, operands))
        return y

    @staticmethod
    @eager_unless_inlined
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("a sharded GroupNorm has no second derivative: drop create_graph=True.")
        spec, backend, group, header = ctx.sharding
        operands, saved = unpacked(spec, ctx.saved_tensors)
        dy, wanted = laid_out(dy, spec), Operands(*ctx.needs_input_grad[1:])
        if dy.numel():
            sums, found = backend.sums(spec, operands, saved, dy, wanted)
        else:
            sums = new_floats(dy, len(saved.rstd), 2).zero_()
            found = Operands(
                *(g if g is None else g.zero_() for g in new_gradients(spec, operands, saved, wanted))
            )

        dx, *others = found
        if header.reduced_gradients:
            sums, *totals = exchange.sum_over_ranks([sums, *(g for g in others if g is not None)], group)
            others = [None if g is None else totals.pop(0).clone() for g in others]
        else:
            (sums,) = exchange.sum_over_ranks([sums], group)

        if wanted.x and dy.numel():
            # Divided here, because the count is on the device and reading it would stall the host.
            dx = backend.input_gradient(spec, operands, saved, dy, sums / ctx.count, 1)
        return None, dx, *others
