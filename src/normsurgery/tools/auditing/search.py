"""The audit itself: compare with stock autocast, and if surgery is worse, find the norms to blame."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from normsurgery.options import Options, SurgeryKeywords
from normsurgery.surgery import apply_low_precision_norm, restore_torch_norms
from normsurgery.surgery.finding import all_norms
from normsurgery.surgery.report import summary
from normsurgery.tools.arguments import check_arguments
from normsurgery.tools.auditing.measuring import MeasuredNorm, measuring
from normsurgery.tools.auditing.passes import Deviation, Pass, Runner, deviation, sizes
from normsurgery.tools.auditing.report import AuditReport, Comparison, NormAudit
from normsurgery.tools.progress import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Surgery is harmful when its gradient error passes (a multiple of stock autocast's) + (a share of the gradient).
WHOLE_MODEL = (2.0, 0.02)
ONE_PARAMETER = (3.0, 0.15)
# Parameters with less of the whole gradient than this, such as those whose true gradient is zero, are noise.
NEGLIGIBLE = 1e-4
FP16_LOSS_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0)


def audit(
    model: nn.Module,
    loss_fn: Callable[[Any], Tensor],
    *,
    autocast_dtype: torch.dtype = torch.bfloat16,
    progress: bool = True,
    **options: Unpack[SurgeryKeywords],
) -> AuditReport:
    """Compare the model with and without surgery against fp32, and list the norms to leave alone.

    `loss_fn(model)` returns the scalar loss of one batch, the same batch each time. If it returns tensors that need
    no gradient, those are compared in place of the gradients. `options` are those of `apply_low_precision_norm`.
    The model and the random state are left as they were.
    """
    chosen = Options.parse(options).changed()
    check_arguments(model, loss_fn, autocast_dtype)
    runner = Runner(model, loss_fn, autocast_dtype, chosen, Progress(enabled=progress))
    with runner.progress, runner.restoring():
        return _audit(runner)


def _audit(runner: Runner) -> AuditReport:
    apply_low_precision_norm(restore_torch_norms(runner.model), **runner.options)
    entries, dtype = summary(runner.model), runner.dtype
    taken = [(e, norm) for e, norm in zip(entries, all_norms(runner.model)) if e.status != "skipped"]
    # No hook sees a call of a function, so those have no estimates. They can still be found to blame.
    norms = [MeasuredNorm(entry, norm.module) for entry, norm in taken if not norm.is_called]
    called = [entry.name for entry, norm in taken if norm.is_called]

    reference = runner.in_fp32("fp32 reference", measuring(norms, MeasuredNorm.in_reference, dtype))
    size = sizes(reference)
    if not (math.isfinite(reference.loss) and 0 < size.norm() < math.inf):
        raise ValueError(
            f"audit needs a finite loss and gradient in fp32, not {reference.loss} and {size.norm():g}."
        )
    if runner.trains:
        runner.in_fp32("fp32 sensitivity", measuring(norms, MeasuredNorm.in_nudged, dtype), nudged=True)
    stock = _stock(runner, norms, reference)

    measured: dict[frozenset[str], Deviation] = {}
    failures: list[str] = []

    def without(excluded: list[str]) -> Deviation:
        key = frozenset(excluded)
        if key not in measured:
            label = f"surgery on {len(taken) - len(key)} of {len(taken)} norms"
            try:
                measured[key] = deviation(runner.in_autocast(label, excluded), reference)
            except (RuntimeError, TypeError, ValueError, AssertionError) as error:
                if isinstance(error, torch.OutOfMemoryError) or len(key) == len(taken):
                    raise
                # Stock autocast ran, so this is code that relies on a norm's fp32 output or its copy of the input.
                failures.append(str(error).partition("\n")[0] or type(error).__name__)
                measured[key] = Deviation(math.nan, size * math.nan, math.nan, 0)
        return measured[key]

    # An output that overflows has no estimate, and is the first suspect.
    effects = {norm: norm.effects()[1] if runner.trains else norm.output_error for norm in norms}
    by_suspicion = sorted(norms, key=lambda norm: math.inf if math.isnan(effects[norm]) else effects[norm])
    culprits = _culprits(
        [n.entry.name for n in by_suspicion] + called,
        lambda excluded: _is_harmful(without(excluded), stock, size),
    )

    def comparison(result: Deviation) -> Comparison:
        return Comparison(
            result.loss, float(result.errors.norm() / size.norm()), result.cosine, result.live_bytes
        )

    comparisons = {
        "fp32": Comparison(reference.loss, 0.0, 1.0, reference.live_bytes),
        "stock autocast": comparison(stock),
    }
    comparisons["surgery"] = comparison(without([]))
    if culprits:
        comparisons["surgery with exclude"] = comparison(without(culprits))
    return AuditReport(
        autocast_dtype=str(dtype).removeprefix("torch."),
        device=runner.device,
        options=runner.options,
        comparisons=comparisons,
        norms=[_row(norm, float(size.norm()), norm.entry.name in culprits) for norm in norms if norm.calls],
        exclude=[e.name for e in entries if e.name in culprits],
        not_audited={e.name: e.reason for e in entries if e.status == "skipped"}
        | {norm.entry.name: "loss_fn never calls it" for norm in norms if not norm.calls},
        failures=list(dict.fromkeys(failures)),
        passes=runner.progress.done,
        compared="gradient" if runner.trains else "output",
    )


def _stock(runner: Runner, norms: list[MeasuredNorm], reference: Pass) -> Deviation:
    """Run stock autocast. In fp16, settle on the largest loss scale that does not overflow, as GradScaler would."""
    watched: Any = measuring(norms, MeasuredNorm.in_stock, runner.dtype)
    for scale in FP16_LOSS_SCALES if runner.dtype == torch.float16 else (1.0,):
        runner.loss_scale = scale
        result, watched = deviation(runner.in_autocast("stock autocast", None, watched), reference), None
        if result.errors.isfinite().all():
            runner.loss_scale = max(1.0, scale / 4)  # a margin, so that rounding cannot tip it over
            return result
    raise ValueError(
        f"stock autocast itself overflows in {runner.dtype}, so there is nothing to compare surgery with."
    )


def _is_harmful(ours: Deviation, stock: Deviation, size: Tensor) -> bool:
    whole = WHOLE_MODEL[0] * stock.errors.norm() + WHOLE_MODEL[1] * size.norm()
    each = ONE_PARAMETER[0] * stock.errors + ONE_PARAMETER[1] * size + NEGLIGIBLE * size.norm()
    return not (ours.errors.norm() <= whole and (ours.errors <= each).all())


def _culprits(names: list[str], is_harmful: Callable[[list[str]], bool]) -> list[str]:
    """Take norms in the order given. Bisect for the one that tips the model into harm, drop it, and repeat."""
    culprits: list[str] = []
    cleared = 0
    while cleared < len(names) and is_harmful(culprits):
        counts = range(cleared + 1, len(names))
        cleared += 1 + bisect.bisect_left(
            counts, True, key=lambda taken: is_harmful(culprits + names[taken:])
        )
        culprits.append(names[cleared - 1])
    return culprits


def _row(norm: MeasuredNorm, gradient_size: float, excluded: bool) -> NormAudit:
    on_loss, on_gradient = norm.effects()
    return NormAudit(
        name=norm.entry.name,
        type=norm.entry.type,
        output_error=norm.output_error,
        loss_effect=on_loss,
        gradient_effect=on_gradient / gradient_size,
        input_min=norm.low,
        input_max=norm.high,
        mean_over_spread=norm.mean_over_spread,
        bytes_saved=norm.bytes_saved,
        excluded=excluded,
    )
