"""Time whole steps of real models, in turns: forward, backward and fused AdamW.

It reports wall time, the time for which the GPU is busy, and peak memory. Where wall time is far above busy time, the
step waits for Python. A job is a name in jobs.py, or NAME:BATCH.
"""

import argparse
import contextlib
import copy
import gc
import json
import statistics
import sys
import time
from pathlib import Path

import torch

from jobs import JOBS
from normsurgery import apply_low_precision_norm
from normsurgery.kernel_tools.bench.norms import TOLERANCE, cause
from normsurgery.kernel_tools.bench.run import environment
from normsurgery.spec.geometry import CHANNELS_LAST
from normsurgery.tables import Table
from normsurgery.tools import baselines

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SURGERY = {"ours": {}, "lean": {"save_format": "int8", "recompute_output": True}}
METHODS = ("stock", "composer", "compile", *SURGERY)
COLUMNS = {"ms": "wall, ms", "busy_ms": "busy, ms", "gb": "peak, GiB", "first_s": "first step, s"}


class NotApplicable(Exception):
    """The method would change none of the model's norms, and so would only time stock again."""


def built(job, batch, channels_last):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, inputs = job.build(batch)

    def converted(tensor):
        layout = CHANNELS_LAST.get(tensor.dim()) if channels_last else None
        dtype = job.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, memory_format=layout or torch.preserve_format)

    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = converted(tensor.data)
    return model.train(job.trains), {name: converted(tensor) for name, tensor in inputs.items()}


def running_by(method, model, job, stack):
    """Return a copy that shares the model's tensors, so that all methods fit on the card together."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    if method == "composer" and not stack.enter_context(
        baselines.running_as(twin, baselines.composers_method)
    ):
        raise NotApplicable("the model has none of torch's norms")
    if method in SURGERY:
        backend = "triton" if ON_GPU else "torch"  # never a silent fallback
        apply_low_precision_norm(twin, backend=backend, **SURGERY[method], **dict(job.options))
    return torch.compile(twin) if method == "compile" else twin


def step_of(model, inputs, job, optimizer):
    def step():
        with (
            torch.autocast(DEVICE, torch.bfloat16, enabled=job.dtype is torch.float32),
            torch.set_grad_enabled(job.trains),
        ):
            output = model(**inputs)
            loss = ((output if isinstance(output, torch.Tensor) else output[0]).float() - 1).square().mean()
        if job.trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def wait():
    if ON_GPU:
        torch.cuda.synchronize()


def wall_ms(step):
    """Two steps run between waits, since in training the host may run ahead."""
    wait()
    start = time.perf_counter()
    step()
    step()
    wait()
    return 500 * (time.perf_counter() - start)


def on_the_gpu(step):
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        wait()
    events = profile.profiler.kineto_results.events()
    kernels = [
        e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA and not e.is_user_annotation()
    ]
    return {
        "busy_ms": sum(e.duration_ns() for e in kernels) / 1e6,
        "gb": torch.cuda.max_memory_allocated() / 2**30,
    }


def time_job(job, batch, methods, rounds, channels_last=False):
    """Return a row for each method. The learning rate is zero, so that all of them see the same weights."""
    model, inputs = built(job, batch, channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=ON_GPU)
    rows, steps = {}, {}
    with contextlib.ExitStack() as stack:
        for method in methods:
            try:
                step = step_of(running_by(method, model, job, stack), inputs, job, optimizer)
                torch.manual_seed(1)
                start = time.perf_counter()
                rows[method] = {"loss": step().item(), "first_s": time.perf_counter() - start, "times": []}
                step()
                rows[method] |= on_the_gpu(step) if ON_GPU else {}
                steps[method] = step
            except Exception as error:  # stock may run out of memory where we do not, and a compiler may fail
                rows[method] = {"skipped" if isinstance(error, NotApplicable) else "failed": cause(error)}
                optimizer.zero_grad()
        for _ in range(rounds):
            for method, step in steps.items():
                rows[method]["times"].append(wall_ms(step))
    for method in steps:
        rows[method]["ms"] = statistics.median(rows[method]["times"])
        if "stock" in steps and not abs(rows[method]["loss"] / rows["stock"]["loss"] - 1) <= TOLERANCE:
            rows[method]["failed"] = "its loss differs from stock's"
    return [
        {"batch": batch, "method": method, "channels_last": channels_last, **row}
        for method, row in rows.items()
    ]


def table(rows):
    cells = [
        (
            f"{row['job']}, {row['batch']}",
            row["method"],
            *(f"{row[key]:.1f}" if key in row else "" for key in COLUMNS),
            row.get("failed") or row.get("skipped", ""),
        )
        for row in rows
    ]
    return Table(("job and batch", "method", *COLUMNS.values(), "note"), cells)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"from: {', '.join(JOBS)}")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("out/steps.jsonl"), help="each row is added to it")
    given, failed = parser.parse_args(arguments), False
    chosen = [each.partition(":")[::2] for each in given.jobs]
    if given.rounds < 1 or not all(name in JOBS and (batch or "1").isdecimal() for name, batch in chosen):
        parser.error(
            f"there must be a round, and each job must be NAME or NAME:BATCH, from {', '.join(JOBS)}"
        )
    given.out.parent.mkdir(parents=True, exist_ok=True)
    for name, batch in chosen:
        job = JOBS[name]
        try:
            rows = time_job(job, int(batch or job.batch), given.methods, given.rounds, given.channels_last)
        except ModuleNotFoundError as error:
            print(f"Skipped {name}: {error.name} is not installed.\n")
            continue
        rows = [{"job": name, **row, **environment(DEVICE)} for row in rows]
        with given.out.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        print(table(rows), end="\n\n")
        failed = failed or any("failed" in row for row in rows)
        torch.compiler.reset()
        gc.collect()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
