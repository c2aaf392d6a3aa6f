"""`normsurgery check`: every kernel against float64, on this machine's device."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normsurgery.accuracy import errors
from normsurgery.backends.on_triton.launch import recording
from normsurgery.core.recompute import recomputing
from normsurgery.progress import Progress
from normsurgery.tables import Table
from normsurgery.workloads import Workload, with_gradients

CASES: tuple[tuple[Workload, dict[str, Any]], ...] = (
    (Workload("groupnorm", (3, 40, 10, 12), 4, "silu"), {"recompute_output": True}),
    (Workload("groupnorm", (2, 40, 96, 64), 4, "silu"), {}),
    (Workload("groupnorm", (2, 40, 26, 38), 4, "gelu", channels_last=True), {}),
    (Workload("groupnorm", (3, 40, 10, 14), 4), {"save_format": "fp8"}),
    (Workload("groupnorm", (1, 32, 45, 45), 2, "silu"), {}),
    (Workload("layernorm", (1100, 768)), {}),
    (Workload("layernorm", (37, 768), dtype=torch.float32, autocast=torch.float16), {"save_format": "int8"}),
    (Workload("rmsnorm", (3, 20000), dtype=torch.float16), {}),
)


class Outcome(NamedTuple):
    case: str
    kernels: list[str]
    worst: float  # the largest error, as a share of its bound
    problems: list[str]


def check(device: str) -> list[Outcome]:
    progress, outcomes = Progress(len(CASES)), []
    for workload, options in CASES:
        if device == "cuda" and not torch.cuda.is_bf16_supported(False) and workload.dtype == torch.bfloat16:
            workload = workload.but(dtype=torch.float16)
        case = " ".join([str(workload), *(f"{name}={value}" for name, value in options.items())])
        progress.step(case)
        outcomes.append(_check(case, workload, options, device))
    progress.close()
    return outcomes


def _check(case: str, workload: Workload, options: dict[str, Any], device: str) -> Outcome:
    tensors, problems = workload.random_tensors(device), []

    def run() -> list[Tensor]:
        with recomputing():
            y = workload.ours(tensors, backend="triton", **options)
            consumer = y.sin()
        if not torch.equal(consumer.grad_fn._saved_self, y):  # type: ignore[union-attr]
            problems.append("the rebuilt output differs")
        return with_gradients(y, tensors)

    with recording() as launches:
        results = run()
    found = errors(workload, tensors, results, options.get("save_format", "half"))
    problems += [f"{e.name} is off by {e.error:.2g} (bound {e.bound:.2g})" for e in found if not e.ok]
    # The interpreter runs programs in order, so only a GPU could differ.
    if device != "cpu" and not all(map(torch.equal, results, run())):
        problems.append("two runs differ")
    return Outcome(case, sorted({n.name for n in launches}), max(e.error / e.bound for e in found), problems)


def table(outcomes: list[Outcome]) -> Table:
    rows = [(o.case, len(o.kernels), f"{o.worst:.2f}", "; ".join(o.problems) or "ok") for o in outcomes]
    return Table(("case", "kernels", "error / bound", "result"), rows)
