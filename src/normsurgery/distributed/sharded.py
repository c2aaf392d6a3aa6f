"""GroupNorm whose groups span ranks: the single-device stages, with a collective at each merge."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from normsurgery import backends
from normsurgery._compat import never_compiled
from normsurgery.backends.contract import PLAIN_TYPES, Backend, GroupStages
from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.core import routes
from normsurgery.core.arguments import checked
from normsurgery.distributed import exchange
from normsurgery.options import ComputeKeywords, ComputeOptions, compute_options
from normsurgery.spec import Call, Gradients, Inputs, Outputs, Parameters, Saved, layouts
from normsurgery.spec.activations import ACTIVATIONS

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
    """Apply GroupNorm to samples whose positions are divided among the ranks of `group`.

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
    return run_sharded(call, local, Parameters(weight, bias), parsed, group, reduce_param_grads)


def run_sharded(
    call: Call,
    local: Tensor,
    parameters: Parameters,
    options: ComputeOptions,
    group: dist.ProcessGroup | None,
    reduce_param_grads: bool,
) -> Tensor:
    try:
        spec = checked(call, Inputs(local), parameters, options)
        if local.dtype == torch.float64 or type(local) not in PLAIN_TYPES:
            raise TypeError(
                "a sharded GroupNorm takes a plain bfloat16, float16 or float32 tensor, "
                f"not a {type(local).__name__} of {local.dtype}."
            )
        # In fp32, so that their gradients are rounded once, after the sum over ranks.
        parameters = Parameters._make(p if p is None else p.float() for p in parameters)
        spec = checked(call, Inputs(local), parameters, options)
        inputs, parameters = layouts.dense_operands(spec, Inputs(local), parameters)
        if local.numel():
            stages = backends.choose(options.backend, spec, local.device)
        else:
            stages = _EmptyShard(spec._replace(keep="input"), local.device)
    except (TypeError, ValueError, RuntimeError):
        exchange.report_failure(local, group)
        raise
    reduced = [reduce_param_grads and name in spec.wanted for name in Parameters._fields]
    activation = (None, *ACTIVATIONS).index(spec.activation)
    header = exchange.Header(
        1, len(local), spec.size, spec.eps, activation, bool(spec.wanted), reduced[0] + 2 * reduced[1]
    )
    return routes.on_backend(_Sharded(stages, group, header), options)(inputs, parameters, options).y


class _Sharded(Backend):
    """The backend of one call."""

    takes_any_backward = True

    def __init__(self, stages: GroupStages, group: dist.ProcessGroup | None, header: exchange.Header) -> None:
        self.spec, self.stages, self.group, self.header = stages.spec, stages, group, header

    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        x, spec = inputs.x, self.spec
        moments, count = self.stages.moments(x) if x.numel() else None, x.shape[1:].numel() // spec.size
        self.count, mean, m2 = exchange.share_moments(x, self.header, count, moments, self.group)
        rstd = (m2 / self.count + spec.eps).rsqrt()
        y, saved = self.stages.apply(Saved(x, None, mean, rstd, parameters.weight, parameters.bias))
        return Outputs(y), saved

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError("a sharded GroupNorm has no second derivative: drop create_graph=True.")
        saved, dy = (
            layouts.dense_saved(self.spec, saved),
            layouts.dense_arriving(self.spec, arriving.y, None).y,
        )
        sums, gradients = self.stages.sums(saved, dy)
        shared = [
            name for name in Parameters._fields if self.header.reduced_gradients and name in self.spec.wanted
        ]
        sums, *totals = exchange.sum_over_ranks(
            [sums, *(getattr(gradients, name) for name in shared)], self.group
        )
        gradients = gradients._replace(**{name: total.clone() for name, total in zip(shared, totals)})
        if "x" not in self.spec.wanted:
            return gradients
        # Divided here, because the count is on the device and reading it would stall the host.
        return gradients._replace(x=self.stages.input_gradient(saved, dy, sums / self.count))

    def rebuild(self, saved: Saved) -> Tensor:
        """A backend's own rebuild from the input may take the statistics anew, which would be this shard's."""
        return self.stages.apply(saved)[0] if self.spec.keeps_input else self.stages.rebuild(saved)


class _EmptyShard(OnOperators):
    """It adds nothing to any sum."""

    def apply(self, source: Saved) -> tuple[Tensor, Saved]:
        return self.new.y(), source

    def sums(self, saved: Saved, dy: Tensor) -> tuple[Tensor, Gradients]:
        dw, db = (new if new is None else new.zero_() for new in (self.new.dw(), self.new.db()))
        return saved.rstd.new_zeros(len(saved.rstd), 2), Gradients(None, dw, db)

    def input_gradient(self, saved: Saved, dy: Tensor, means: Tensor) -> Tensor:
        return self.new.like_input()
