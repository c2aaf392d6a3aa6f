"""The benchmark's machinery. No test asserts a time."""

import json
import math
from unittest import mock

import pytest
import torch

from normsurgery import summary
from normsurgery.bench import clock, models, norms, peers, report, run, steps
from normsurgery.workloads import Workload
from support import DEVICE, ROOT, python

SMALL = Workload("groupnorm", (2, 8, 8, 8), 2, "silu")


@pytest.fixture(autouse=True)
def _short_flush(monkeypatch):
    monkeypatch.setitem(clock.FLUSH_BYTES, "cpu", 1024)


class PretendGpuClock(clock.Clock):
    """Takes the GPU's route through the clock, with events that note the order of things."""

    def __init__(self):
        super().__init__("cpu", 0)
        self.log = []
        self.flush = mock.Mock(zero_=lambda: self.log.append("flush"))

    def _on_cpu(self, run):
        event = mock.Mock(
            record=lambda: self.log.append("event"), synchronize=lambda: self.log.append("wait")
        )
        event.elapsed_time.return_value = 2.0
        with mock.patch.object(torch.cuda, "Event", return_value=event):
            return self._on_gpu(run)


def test_on_a_gpu_each_run_is_flushed_bracketed_and_awaited():
    timer = PretendGpuClock()
    assert timer.compare({"a": lambda: timer.log.append("a"), "b": lambda: timer.log.append("b")}) == {
        "a": 2,
        "b": 2,
    }
    assert timer.log[-10:] == "flush event a event wait flush event b event wait".split()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Picks the methods that a GPU would get, and runs their kernels wherever this suite does."""
    for name in ("ours", "why_no_liger"):
        real = getattr(peers, name)
        monkeypatch.setattr(
            peers, name, lambda *args, real=real, **options: real(*args[:-1], "cuda", **options)
        )
    return PretendGpuClock() if DEVICE == "cpu" else clock.Clock("cuda", 0)


@pytest.mark.parametrize(
    "workload", [SMALL, Workload("layernorm", (4, 32)), Workload("rmsnorm", (4, 32))], ids=str
)
def test_the_gpu_methods_are_checked_and_timed(workload, as_on_a_gpu, kernels):
    # Liger's kernels are interpreted without our corrections, which bf16 would need.
    found = norms.time_norm(workload.but(dtype=torch.float16), as_on_a_gpu, compiled=False)["methods"]
    assert (peers.LIGER in found) == (not peers.why_no_liger("cuda"))
    for name in (peers.OURS, *peers.MODES, peers.STOCK, peers.COMPOSER):
        assert not found[name]["wrong"] and found[name]["total_ms"] > 0
    assert found[peers.OURS]["error"] < found["normsurgery int8"]["error"] < found["normsurgery fp8"]["error"]


def test_the_sweep_tries_other_plans(as_on_a_gpu, kernels, tmp_path):
    with mock.patch.dict(norms.SWEEP, {"resident_elements": (64,)}, clear=True):
        case = norms.sweep_norm(SMALL, as_on_a_gpu)
    assert list(case["plans"]) == ["default", "resident_elements=64"] and {
        "group_forward",
        "group_apply",
    } <= set(kernels)
    results = {**run.environment(DEVICE), "timed": "a test", "skipped": {}, "sweep": [case]}
    assert "resident_elements=64" in report.write(results, tmp_path)


def test_wrong_results_are_never_timed_in_silence(monkeypatch):
    def methods(ours, peer):
        return lambda workload, *_: {
            peers.OURS: lambda tensors: workload.ours(tensors) * ours,
            "peer": lambda tensors: workload.ours(tensors) * peer,
            "broken": lambda tensors: 1 / 0,
        }

    monkeypatch.setattr(peers, "methods", methods(1, math.nan))
    found = norms.time_norm(SMALL, clock.Clock(DEVICE, 0), False)["methods"]
    assert found["peer"]["wrong"] and "ZeroDivisionError" in found["broken"]["skipped"]
    monkeypatch.setattr(peers, "methods", methods(1.1, 1))
    with pytest.raises(norms.WrongResult):
        norms.time_norm(SMALL, clock.Clock(DEVICE, 0), False)


def test_a_whole_run_writes_its_files(monkeypatch, tmp_path):
    def tiny(device):
        model, tokens = models.Transformer(16, 8, 16, 1, 2).to(device), torch.arange(8, device=device)[None]
        return steps.Job("tiny", model, lambda m: m(tokens).float().square().mean())

    monkeypatch.setattr(norms, "workloads", lambda *_: [SMALL])
    monkeypatch.setattr(steps, "unet_job", tiny)
    monkeypatch.setattr(steps, "transformer_job", mock.Mock(side_effect=torch.OutOfMemoryError))
    monkeypatch.setattr(run, "Clock", lambda device, seconds: clock.Clock(device, 0))
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda target, **settings: real(target, backend="aot_eager", **settings)
    )
    text = run.run(tmp_path, device=DEVICE, quick=False, sweep=False, host=False, compiled=True, only=None)
    results = report.read(tmp_path / "results.json")
    assert all("total_ms" in results["norms"][0]["methods"][name] for name in (*peers.COMPILED, peers.COPY))
    step = results["steps"][0]["methods"]
    assert step["normsurgery recompute"]["activation_bytes"] < step[peers.OURS]["activation_bytes"]
    assert "compiled normsurgery" in step and "Skipped transformer step: out of memory" in text
    assert DEVICE == "cuda" or ("the torch backend" in text and "Skipped Liger" in text)
    assert (tmp_path / "results.png").stat().st_size and (tmp_path / "results.md").read_text() == text


def test_a_quick_run_stops_at_its_deadline(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "QUICK_SECONDS", -1)
    text = run.run(
        tmp_path, device=DEVICE, quick=True, sweep=False, host=False, compiled=True, only="rmsnorm"
    )
    assert "--quick ran out of time" in text


def test_the_unet_is_stable_diffusions():
    with torch.device("meta"):
        model = models.UNet()
        assert model(torch.empty(1, 4, 64, 64), torch.ones(1), torch.empty(1, 77, 768)).shape == (
            1,
            4,
            64,
            64,
        )
    assert sum(p.numel() for p in model.parameters()) == 859_520_964
    with steps.using(model, peers.OURS, "auto"):
        assert summary(model).counts == {"fused": 45, "taken": 64}


def test_it_runs_from_the_source_tree_with_only_torch_and_triton(tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['yaml', 'matplotlib', 'liger_kernel', 'composer']))\n"
        "from normsurgery.cli import main\n"
        "main(['bench', '--quick', '--no-compile', '--only', 'layernorm'])\n"
        "main(['bench', '--host', '--only', 'rmsnorm'])"
    )
    output = python("-c", script, cwd=tmp_path)
    assert "Skipped Liger: it is not installed" in output and "No plot was drawn" in output
    assert json.loads((tmp_path / "out/bench/results.json").read_text())["host"][0]["methods"][peers.OURS]


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "docs/results").glob("bench-*")), ids=lambda path: path.name
)
def test_stored_results_still_open(folder):
    assert report.markdown(report.read(folder / "results.json")) == (folder / "results.md").read_text()
