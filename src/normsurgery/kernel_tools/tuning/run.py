"""One run of the tuner, from the list of workloads to the file."""

from __future__ import annotations

from pathlib import Path

import torch

from normsurgery.backends.on_triton import tuned
from normsurgery.backends.plans import Tuning
from normsurgery.kernel_tools.bench import norms
from normsurgery.kernel_tools.tuning import search
from normsurgery.kernel_tools.tuning.trials import DeviceTrials, Worker
from normsurgery.kernel_tools.workloads import Workload
from normsurgery.tables import Table
from normsurgery.tools.progress import Progress


def production(kind: str | None) -> list[Workload]:
    """Return the benchmark's workloads, with those of a quick run first, in case time runs out."""
    workloads = dict.fromkeys(norms.workloads("cuda", quick=True) + norms.workloads("cuda", quick=False))
    return [workload for workload in workloads if kind in (None, workload.kind)]


def tune(workloads: list[Workload], out: Path | None, seconds: float) -> str:
    """Update the tuning file after each workload, keeping what it has for others, and return a report."""
    cases, gpu = [_case(workload) for workload in workloads], torch.cuda.get_device_name()
    path = out or tuned.chosen_file() or tuned.default_file(gpu)
    if path is None:
        raise ValueError("there is no home folder to keep the tuning in. Choose a file with --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        tuned.update(path, gpu, {})  # find out now whether it can be read and written
    except ValueError as error:
        raise ValueError(
            f"{path} would be overwritten, but {error}. Delete it, or choose another with --out."
        ) from None

    progress, rows, notes = Progress(len(workloads)), [], []
    with Worker() as worker:
        for index, (workload, case) in enumerate(zip(workloads, cases)):
            if progress.seconds > seconds:
                notes.append(f"- Time ran out with {len(workloads) - index} workloads left.")
                break
            progress.step(workload)
            try:
                choice = search.choose(
                    DeviceTrials(worker, workload, "cuda"), lambda: progress.seconds <= seconds
                )
            except search.Rejected as error:
                notes.append(f"- Skipped {workload}: {error}")
                continue
            # A default is kept too, or a neighbouring batch size would lend this one its plan.
            if choice.complete or choice.tuning != Tuning():
                tuned.update(path, gpu, {case: choice.tuning})
            changes = " ".join(f"{name}={value}" for name, value in tuned.changes(choice.tuning).items())
            rows.append((workload, changes or "default", f"{choice.speed_up:.2f}"))
            notes += [f"- Rejected {change} on {workload}: {why}" for change, why in choice.rejected.items()]
    progress.close()
    loads = "Later runs load it." if out is None else f"Set {tuned.SWITCH} to that path to use it."
    return "\n".join(
        [str(Table(("workload", "plan", "speed-up"), rows)), "", *notes, f"Wrote {path}. {loads}"]
    )


def _case(workload: Workload) -> tuned.Case:
    """Raises if the workload is no valid call."""
    spec = workload.but(autocast=None).spec(workload.empty_tensors("meta"))  # meta tensors have no autocast
    return tuned.case_of(spec._replace(out_dtype=workload.out_dtype))
