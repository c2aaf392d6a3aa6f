"""The estimate itself: one counted step for each way to run the model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from normsurgery.notices import collected
from normsurgery.options import Options, SurgeryKeywords
from normsurgery.surgery.report import NormEntry, summary
from normsurgery.tools.arguments import check_arguments, dtype_name
from normsurgery.tools.estimating.counting import LossFunction, Steps, weight_bytes
from normsurgery.tools.estimating.methods import (
    OURS,
    STOCK,
    WITH_INSTANCENORM,
    added_options,
    with_memory_options,
)
from normsurgery.tools.estimating.report import EstimateReport, FunctionalCalls, NormCalls
from normsurgery.tools.estimating.tally import Tally
from normsurgery.tools.progress import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


def estimate(
    model: nn.Module,
    loss_fn: LossFunction,
    autocast_dtype: torch.dtype | None = torch.bfloat16,
    *,
    progress: bool = True,
    **options: Unpack[SurgeryKeywords],
) -> EstimateReport:
    """Count the memory and traffic of one step on a CUDA GPU, with and without surgery. It needs no GPU.

    `loss_fn(model)` returns the scalar loss of one batch. It runs on fake tensors, so the model and the batch may be
    on any device, "meta" included. `autocast_dtype=None` means no autocast. `options` are those of
    `apply_low_precision_norm`. The model and the random state are left as they were.
    """
    chosen = Options.parse(options).changed()
    check_arguments(model, loss_fn, autocast_dtype, may_be_none=True)
    steps = Steps(model, autocast_dtype)
    with Progress(enabled=progress) as shown:
        shown.step(STOCK)
        tallies = {STOCK: steps.stock(loss_fn)}
        with collected() as notes:
            with steps.operated(chosen):
                entries = summary(model)
            bases = [OURS, WITH_INSTANCENORM] if steps.has_more_with_instancenorm(chosen) else [OURS]
            for base in bases:
                for method in with_memory_options(base, chosen):
                    shown.step(method)
                    tallies[method] = steps.ours(loss_fn, chosen | added_options(method))
                    if not any(calls["on_kernels"] for calls in tallies[method].calls.values()):
                        break

    # Whatever surgery changes is a norm or a neighbour of one. So the rest is the same in every pass.
    rest = tallies[bases[-1]].all_moved - tallies[bases[-1]].norms_moved
    return EstimateReport(
        autocast_dtype=dtype_name(autocast_dtype),
        torch_version=str(torch.__version__),
        options=chosen,
        weight_bytes=weight_bytes(model),
        kept_bytes={method: tally.kept for method, tally in tallies.items()},
        peak_bytes={method: tally.largest_peak for method, tally in tallies.items()},
        later_peak_bytes={method: tally.peak for method, tally in tallies.items()},
        moved_bytes={method: tally.all_moved - rest for method, tally in tallies.items()},
        other_moved_bytes=rest,
        norms=[_calls_of(entry, tallies[STOCK], tallies[OURS]) for entry in entries],
        functional_calls=[FunctionalCalls(*site, calls) for site, calls in tallies[STOCK].functional.items()],
        notes=notes,
        kept_by_layer={method: tally.keepers.bytes_by_kind() for method, tally in tallies.items()},
        assumptions=list(steps.assumptions),
    )


def _calls_of(entry: NormEntry, stock: Tally, ours: Tally) -> NormCalls:
    counts = ours.calls[entry.name]
    fell_back = max(stock.calls[entry.name]["all"] - counts["on_kernels"], 0)
    reason = "; ".join(ours.reasons[entry.name]) or entry.reason
    return NormCalls(entry.name, entry.type, counts["on_kernels"], counts["fused"], fell_back, reason)
