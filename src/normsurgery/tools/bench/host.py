"""Host time of an eager call, on the compile-only driver: everything but the launch itself."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from normsurgery import functional
from normsurgery.tools.bench import peers
from normsurgery.tools.inspection.driver import compile_only
from normsurgery.tools.workloads import Workload

# One for each path. They have no activation, which Liger would compute on the CPU.
WORKLOADS = (
    Workload("groupnorm", (2, 1280, 8, 8)),
    Workload("groupnorm", (2, 320, 64, 64)),
    Workload("layernorm", (4096, 768)),
    Workload("rmsnorm", (4096, 768)),
)


def time_host(workload: Workload, rounds: int = 200) -> dict[str, Any]:
    tensors = workload.empty_tensors("cpu")
    call, leaves = workload.call(), tensors.leaves()
    function = getattr(functional, workload.kind.replace("norm", "_norm"))
    forwards: dict[str, Callable[[], torch.Tensor]] = {
        peers.OURS: functools.partial(function, tensors.x, call.over, *leaves[1:], call.eps, backend="triton")
    }
    if not peers.why_no_liger("cuda"):
        forwards[peers.LIGER] = functools.partial(peers.liger, call, tensors.operands)
    results = {name: {"forward_ms": float("inf"), "total_ms": float("inf")} for name in forwards}
    with compile_only("sm_90"):
        # The fastest of many short, interleaved bursts, since noise only ever adds time.
        for _ in range(rounds):
            for name, forward in forwards.items():
                for phase, fastest in results[name].items():
                    start = time.perf_counter()
                    for _ in range(10):
                        y = forward()
                        if phase == "total_ms":
                            torch.autograd.grad(y, leaves, tensors.dy)
                    results[name][phase] = min(fastest, 100 * (time.perf_counter() - start))
    return {"workload": str(workload), "methods": results}
