"""One run of the benchmark, from the list of cases to the files."""

from __future__ import annotations

import datetime
import functools
import importlib.metadata
import platform
import re
from collections.abc import Callable
from pathlib import Path

import torch

from normsurgery._version import __version__
from normsurgery.files import Json
from normsurgery.kernel_tools.bench import norms, peers, report
from normsurgery.kernel_tools.bench.clock import Clock
from normsurgery.tools.progress import Progress
from normsurgery.tools.reports import json_text

# A quick run starts no case after this, which leaves a minute of its six for the last one.
QUICK_SECONDS = 290
INTERRUPTED = "the run was interrupted"

Case = tuple[str, str, Callable[[], Json]]  # section, label, measurement


def run(out: Path, *, device: str, quick: bool, host: bool, compiled: bool, only: str | None) -> str:
    """Write results.json, results.md and results.png under `out`, and return the report."""
    cases = _host_cases() if host else _cases(device, quick, compiled)
    cases = [case for case in cases if only is None or only.lower() in case[1].lower()]
    if not cases:
        raise ValueError(f"no case has {only!r} in its name.")
    results: Json = {
        "format": report.FORMAT,
        **environment("cpu" if host else device),
        "skipped": {},
    }
    results["timed"] = (
        "host time on the compile-only driver"
        if host
        else f"the {'torch' if device == 'cpu' else 'Triton'} backend"
    )
    if reason := peers.why_no_liger("cuda" if host else device):
        results["skipped"][peers.LIGER] = reason
    if not compiled and not host:
        results["skipped"]["torch.compile"] = "--no-compile"

    out.mkdir(parents=True, exist_ok=True)
    progress = Progress(len(cases))
    is_interrupted = False
    for section, label, measure in cases:
        if is_interrupted or (quick and progress.seconds > QUICK_SECONDS):
            results["skipped"][label] = INTERRUPTED if is_interrupted else "--quick ran out of time"
            continue
        progress.step(label)
        try:
            result = measure()
            results.setdefault(section, []).append(result)
        except KeyboardInterrupt:
            results.setdefault("failed", {})[label], is_interrupted = INTERRUPTED, True
        except ModuleNotFoundError as error:
            results["skipped"][label] = f"{error.name} is not installed"
        except torch.OutOfMemoryError:
            results["skipped"][label] = "out of memory"
        except Exception as error:  # one case must not cost the rest of the run
            results.setdefault("failed", {})[label] = norms.cause(error)
        # After every case, so that even a run that is killed leaves what it has.
        json_text(results, out / "results.json")
    progress.close()
    return report.write(results, out)


def _cases(device: str, quick: bool, compiled: bool) -> list[Case]:
    torch.manual_seed(0)
    clock, workloads = Clock(device, 0.05 if quick else 0.3), norms.workloads(device, quick)
    return [("norms", str(w), functools.partial(norms.time_norm, w, clock, compiled)) for w in workloads]


def _host_cases() -> list[Case]:
    from normsurgery.kernel_tools.bench import host

    blocks: list[Case] = [("blocks", name, functools.partial(host.time_block, name)) for name in host.BLOCKS]
    return blocks + [("host", str(w), functools.partial(host.time_host, w)) for w in host.WORKLOADS]


def environment(device: str) -> Json:
    versions = {"normsurgery": __version__, "torch": str(torch.__version__)}
    for package in ("triton", "liger-kernel"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    hardware = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{_cpu_name()} CPU, threads: {torch.get_num_threads()}"
    )
    return {
        "date": datetime.date.today().isoformat(),
        "device": device,
        "hardware": hardware,
        "versions": versions,
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*:\s*(.+)", info.read_text()) if info.exists() else None
    return named.group(1) if named else platform.processor() or platform.machine()
