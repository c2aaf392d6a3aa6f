"""The estimate itself: one counted step for each way to run the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from normsurgery.options import Options, SurgeryKeywords
from normsurgery.surgery.report import NormEntry
from normsurgery.tools.arguments import check_arguments, dtype_name
from normsurgery.tools.estimating.counting import counting, weight_bytes
from normsurgery.tools.estimating.methods import (
    OURS,
    STOCK,
    WITH_INSTANCENORM,
    added_options,
    with_memory_options,
)
from normsurgery.tools.estimating.report import EstimateReport, FunctionalCalls, NormCalls
from normsurgery.tools.estimating.tally import StepCount
from normsurgery.tools.progress import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack


def estimate(
    model: nn.Module,
    loss_fn: Callable[[Any], Tensor],
    autocast_dtype: torch.dtype | None = torch.bfloat16,
    *,
    progress: bool = True,
    **options: Unpack[SurgeryKeywords],
) -> EstimateReport:
    """Count the memory and traffic of one step on a CUDA GPU, with and without surgery. It needs no GPU.

    `loss_fn(model)` returns the scalar loss of one batch. It runs on fake tensors, so the model and the batch may be
    on any device, "meta" included. `autocast_dtype=None` means no autocast. `options` are those of
    `apply_low_precision_norm`. It counts in another process, and so changes nothing in this one.
    """
    parsed = Options.parse(options)
    given = {name: getattr(parsed, name) for name in options} | parsed.changed()
    check_arguments(model, loss_fn, autocast_dtype, may_be_none=True)
    with Progress(enabled=progress) as shown, counting(model, loss_fn, autocast_dtype) as counter:
        shown.step(STOCK)
        counts, entries = {STOCK: counter.stock(())}, counter.norms(given)
        bases = [OURS, WITH_INSTANCENORM] if counter.has_more_with_instancenorm(given) else [OURS]
        for base in bases:
            for method in with_memory_options(base, given):
                shown.step(method)
                counts[method] = counter.ours((), given | added_options(method))
                if not any(calls["on_kernels"] for calls in counts[method].calls.values()):
                    break
        notes, assumptions = counter.remarks()
        narrowed, is_wide = None, any(entry.output not in ("", "16 bits") for entry in entries)
        if "output_dtype" not in given and is_wide:
            shown.step('output_dtype="autocast"')
            with contextlib.suppress(Exception):  # the model need not run with other dtypes
                narrowed = counter.ours((), given | {"output_dtype": "autocast"})

    # Whatever surgery changes is a norm or a neighbour of one. So the rest is the same in every pass.
    rest = counts[bases[-1]].all_moved - counts[bases[-1]].norms_moved
    return EstimateReport(
        autocast_dtype=dtype_name(autocast_dtype),
        torch_version=str(torch.__version__),
        options=given,
        weight_bytes=weight_bytes(model),
        kept_bytes={method: count.kept for method, count in counts.items()},
        peak_bytes={method: count.largest_peak for method, count in counts.items()},
        later_peak_bytes={method: count.peak for method, count in counts.items()},
        moved_bytes={method: count.all_moved - rest for method, count in counts.items()},
        other_moved_bytes=rest,
        norms=[_calls_of(entry, counts[STOCK], counts[OURS]) for entry in entries],
        functional_calls=[
            FunctionalCalls(*site, calls)
            for site, calls in (counts[STOCK].functional & counts[OURS].functional).items()
        ],
        notes=[*notes, *filter(None, [counts[STOCK].failure])],
        kept_by_layer={method: count.kept_by_layer for method, count in counts.items()},
        assumptions=assumptions,
        autocast_outputs={}
        if narrowed is None
        else {"peak": narrowed.largest_peak, "moved": narrowed.all_moved - rest},
    )


def _calls_of(entry: NormEntry, stock: StepCount, ours: StepCount) -> NormCalls:
    counts = ours.calls[entry.name]
    fell_back = max(stock.calls[entry.name]["all"] - counts["on_kernels"], counts["fell_back"])
    reason = "; ".join(ours.reasons[entry.name]) or entry.reason
    return NormCalls(entry.name, entry.type, counts["on_kernels"], counts["fused"], fell_back, reason)
