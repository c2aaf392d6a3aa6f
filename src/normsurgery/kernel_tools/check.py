"""`normsurgery check`: every kernel against float64, on this machine's device."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normsurgery.backends.contract import KernelError
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.plans import Chip, Tuning
from normsurgery.backends.settings import override
from normsurgery.kernel_tools.accuracy import errors, relative_error
from normsurgery.kernel_tools.workloads import Consumer, Workload, kept_by, output_of, with_gradients
from normsurgery.options import OptionValues
from normsurgery.spec.formats import FORMATS
from normsurgery.surgery.recompute.release import recomputing
from normsurgery.tables import Table
from normsurgery.tools.progress import Progress

# Planned for two SMs, so that programs loop even at a size that the interpreter can run.
LOOPING = {"chip": Chip(sms=2)}
REBUILT = {"recompute_output": True}
MERGING_APART = {"tuning": Tuning(merge_launch_bytes=0)}


class Case(NamedTuple):
    workload: Workload
    options: OptionValues
    planned: dict[str, Any]  # in place of `backends.settings`

    def __str__(self) -> str:
        effects = {"chip": "looping", "tuning": "merging apart"}
        notes = [effect for setting, effect in effects.items() if setting in self.planned]
        return " ".join(
            [str(self.workload), *(f"{name}={value}" for name, value in self.options.items()), *notes]
        )


CASES = (
    Case(Workload("groupnorm", (3, 40, 10, 12), 4, "silu"), REBUILT, {}),
    Case(Workload("groupnorm", (1, 40, 52, 48), 4, "silu"), REBUILT, LOOPING),
    Case(Workload("groupnorm", (1, 72, 26, 38), 2, "gelu", channels_last=True), REBUILT, LOOPING),
    Case(
        Workload("groupnorm", (1, 40, 32, 36), 20, channels_last=True), {"save_format": "int8"}, MERGING_APART
    ),
    Case(Workload("groupnorm", (3, 40, 10, 14), 4), {"save_format": "fp8"}, {}),
    Case(Workload("groupnorm", (1, 32, 45, 45), 2, "silu"), {}, LOOPING),
    Case(Workload("groupnorm", (2, 20, 64, 48), 2, "silu", added=True), REBUILT, {}),
    Case(Workload("groupnorm", (2, 24, 45, 46), 2, "silu", added=True), REBUILT, LOOPING),
    Case(Workload("layernorm", (110, 768)), REBUILT, LOOPING),
    Case(
        Workload("layernorm", (37, 800), dtype=torch.float32, autocast=torch.float16),
        {"save_format": "int8"},
        {},
    ),
    Case(Workload("rmsnorm", (5, 21000), dtype=torch.float16), {}, LOOPING),
    Case(Workload("layernorm", (2, 21, 320), affine=False, modulated=True), REBUILT, LOOPING),
    Case(Workload("rmsnorm", (2, 20, 192), activation="gelu_tanh", residual=True), REBUILT, LOOPING),
    Case(Workload("rmsnorm", (2, 96, 3, 4, 6), activation="silu", channels_first=True), REBUILT, LOOPING),
    Case(Workload("groupnorm", (2, 16, 6, 8), 2, "mish", modulated=True), {}, {}),
    Case(Workload("groupnorm", (2, 8, 10, 12), 8, "leaky_relu"), {"save_format": "int8"}, {}),
    Case(Workload("rmsnorm", (2, 9, 3, 64), gate="silu", gate_first=True, row_groups=True), REBUILT, LOOPING),
    Case(Workload("rmsnorm", (2, 20, 128), gate="sigmoid"), {"save_format": "int8"}, {}),
    Case(Workload("layernorm", (2, 11, 96), modulated=True, per_token=True), REBUILT, {}),
)


class Outcome(NamedTuple):
    case: str
    kernels: list[str]
    worst: float  # the largest error, as a share of its bound
    problems: list[str]


def check(device: str) -> list[Outcome]:
    progress, outcomes = Progress(len(CASES)), []
    for case in CASES:
        if (
            device == "cuda"
            and not torch.cuda.is_bf16_supported(False)
            and case.workload.dtype == torch.bfloat16
        ):
            case = case._replace(workload=case.workload.but(dtype=torch.float16))
        progress.step(case)
        outcomes.append(check_case(case, device))
        if outcomes[-1].problems:  # at once, in case the run is cut short
            print(f"{case}: {'; '.join(outcomes[-1].problems)}", file=sys.stderr, flush=True)
    progress.close()
    return outcomes


def check_case(case: Case, device: str) -> Outcome:
    try:
        with override(**case.planned):
            return _check(str(case), case.workload, case.options, device)
    except KernelError as error:  # one kernel must not hide how the others do
        return Outcome(str(case), [], math.nan, [str(error)])


def _check(case: str, workload: Workload, options: OptionValues, device: str) -> Outcome:
    tensors, problems = workload.random_tensors(device), []

    def run() -> list[Tensor]:
        with recomputing():
            result = workload.ours(tensors, backend="triton", **options)
            consumer = Consumer.apply(output_of(result))
        if not _is_rebuilt(kept_by(consumer)[0], output_of(result), workload.spec(tensors, **options).keep):
            problems.append("the rebuilt output differs")
        if tensors.residual is not None and not torch.equal(result[1], tensors.x + tensors.residual):
            problems.append("the residual sum differs")
        return with_gradients(result, tensors)

    with recording() as launches:
        results = run()
    measured = errors(workload, tensors, results, options.get("save_format", "half"))
    problems += [f"{e.name} is off by {e.error:.2g} (bound {e.bound:.2g})" for e in measured if not e.ok]
    # The interpreter runs programs in order, so only a GPU could differ.
    if device != "cpu" and not all(map(torch.equal, results, run())):
        problems.append("two runs differ")
    return Outcome(
        case, sorted({n.name for n in launches}), max(e.error / e.bound for e in measured), problems
    )


def _is_rebuilt(rebuilt: Tensor, y: Tensor, keep: str) -> bool:
    """Only the input itself gives the output back to the bit. From fp16, it may round to a neighbour."""
    if keep == "input":
        return torch.equal(rebuilt, y)
    return relative_error(rebuilt, y) <= (FORMATS[keep].gradient_error or torch.finfo(y.dtype).eps)


def table(outcomes: list[Outcome]) -> Table:
    rows = [(o.case, len(o.kernels), f"{o.worst:.2f}", "; ".join(o.problems) or "ok") for o in outcomes]
    return Table(("case", "kernels", "error / bound", "result"), rows)
