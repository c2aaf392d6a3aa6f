"""The benchmark's machinery. No test asserts a time."""

import json
import math
import os
from unittest import mock

import pytest
import torch

import plain_models
from helpers.models import DEVICE
from helpers.processes import ROOT, python
from helpers.results import small_production_workloads
from helpers.selection import long
from methods import using
from normsurgery import summary
from normsurgery.cli import main
from normsurgery.kernel_tools.bench import clock, norms, peers, report, run
from normsurgery.kernel_tools.workloads import Workload

SMALL = Workload("groupnorm", (2, 8, 8, 8), 2, "silu")


@pytest.fixture(autouse=True)
def _short_flush(monkeypatch):
    monkeypatch.setitem(clock.FLUSH_BYTES, "cpu", 1024)


class PretendGpuClock(clock.Clock):
    """Takes the GPU's route through the clock. The host needs `flushes` of them to get ahead."""

    def __init__(self, flushes=1):
        super().__init__("cpu", 0)
        self.log, self.queued, self.needed = [], 0, flushes
        self.flush = mock.Mock(sum=self._flush)

    def _flush(self):
        self.log.append("flush")
        self.queued += 1

    def _synchronize(self):
        self.log.append("wait")
        self.queued = 0

    def _wait(self):
        self.log.append("idle")

    def _on_gpu(self, run):
        event = mock.Mock(record=lambda: self.log.append("event"), synchronize=self._synchronize)
        event.query = lambda: self.queued < self.needed
        event.elapsed_time = lambda end: 2.0
        with mock.patch.object(torch.cuda, "Event", return_value=event):
            return super()._on_gpu(run)

    _on_cpu = _on_gpu


def test_device_time_counts_only_runs_that_were_queued_before_they_began():
    timer = PretendGpuClock(flushes=3)
    runs = {"a": lambda: timer.log.append("a"), "b": lambda: timer.log.append("b")}
    assert timer.compare(runs) == {"a": 2, "b": 2}
    assert timer.log[2:8] == "flush flush event a event wait".split()  # too early, and so not counted
    assert timer.log[-16:] == [
        word for name in "ab" for word in ["flush"] * 4 + ["event", name, "event", "wait"]
    ]


def test_a_run_that_waits_for_the_device_gets_no_device_time():
    timer = PretendGpuClock(flushes=math.inf)
    assert timer.waits_for_device(int) and not PretendGpuClock().waits_for_device(int)
    with pytest.raises(clock.HostNeverAhead):
        timer.compare({"a": int})


def test_eager_time_is_that_of_a_loop_between_two_waits():
    timer = PretendGpuClock()
    assert timer.compare_eager({"a": lambda: timer.log.append("a")}, calls=3)["a"] > 0
    assert timer.log[-5:] == "idle a a a idle".split()


def test_a_gpu_run_reports_device_and_eager_time_apart(monkeypatch):
    timer, copy, random_tensors, methods = (
        PretendGpuClock(),
        norms._copy,
        Workload.random_tensors,
        peers.methods,
    )
    timer.device = "cuda"
    monkeypatch.setattr(norms, "_copy", lambda moved, _: copy(moved, "cpu"))
    monkeypatch.setattr(Workload, "random_tensors", lambda self, _: random_tensors(self, "cpu"))
    monkeypatch.setattr(peers, "methods", lambda workload, _, compiled: methods(workload, "cpu", compiled))
    cases = [norms.time_norm(workload, timer, False) for workload in (SMALL, Workload("rmsnorm", (4, 32)))]
    ours = cases[0]["methods"][peers.OURS]
    assert ours["total_ms"] == 2 != ours["eager_total_ms"] and ours["eager_forward_ms"] > 0
    text = report.markdown({**run.environment("cpu"), "timed": "a test", "skipped": {}, "norms": cases})
    assert "forward + backward, device time" in text and "forward + backward, eager time" in text
    assert "stock autocast is unfused in this torch, so it is a weak baseline, on rmsnorm 4x32." in text
    assert "On rmsnorm 4x32, stock autocast ran elementwise operators." in text


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Picks the methods that a GPU would get, and runs their kernels wherever this suite does."""
    for name in ("ours", "why_no_liger"):
        real = getattr(peers, name)
        monkeypatch.setattr(
            peers, name, lambda *args, real=real, **options: real(*args[:-1], "cuda", **options)
        )
    return PretendGpuClock() if DEVICE == "cpu" else clock.Clock("cuda", 0)


PLAIN_ROWS = Workload("layernorm", (4, 32))


@pytest.mark.parametrize("workload", [PLAIN_ROWS, *long(*small_production_workloads())], ids=str)
def test_the_gpu_methods_are_checked_and_timed(workload, as_on_a_gpu, kernels):
    # Liger's kernels are interpreted without our corrections, which bf16 would need.
    workload = (
        workload.but(autocast=torch.float16) if workload.autocast else workload.but(dtype=torch.float16)
    )
    found = norms.time_norm(workload, as_on_a_gpu, compiled=False)["methods"]
    assert (peers.LIGER in found) == (not peers.why_no_liger("cuda"))
    for name in (peers.OURS, *peers.MODES, peers.STOCK, peers.COMPOSER):
        assert not found[name]["wrong"] and found[name]["total_ms"] > 0
    errors = [found[name]["error"] for name in (peers.OURS, "normsurgery int8", "normsurgery fp8")]
    if workload.gate_first:  # It keeps its input as it is, in any format.
        assert errors[0] == errors[1] == errors[2]
    else:
        assert errors[0] < errors[1] < errors[2]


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
    pytest.importorskip("matplotlib")

    monkeypatch.setattr(norms, "workloads", lambda *_: [SMALL])
    monkeypatch.setattr(run, "Clock", lambda device, seconds: clock.Clock(device, 0))
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda target, **settings: real(target, backend="aot_eager", **settings)
    )
    text = run.run(tmp_path, device=DEVICE, quick=False, host=False, compiled=True, only=None)
    results = report.read(tmp_path / "results.json")
    assert all("total_ms" in results["norms"][0]["methods"][name] for name in (*peers.COMPILED, peers.COPY))
    assert DEVICE == "cuda" or ("the torch backend" in text and "Skipped Liger" in text)
    assert (tmp_path / "results.png").stat().st_size and (tmp_path / "results.md").read_text() == text


def test_a_case_or_a_peer_that_fails_is_recorded_and_the_rest_go_on(monkeypatch, tmp_path, capsys):
    calls = iter(range(1))

    def methods(workload, *_):
        if workload.kind == "layernorm":
            raise RuntimeError("a broken case")
        return {peers.OURS: workload.ours, "flaky": lambda tensors: (next(calls), workload.ours(tensors))[1]}

    monkeypatch.setenv("TRITON_INTERPRET", os.environ["TRITON_INTERPRET"])  # the command sets it
    monkeypatch.setattr(norms, "workloads", lambda *_: [SMALL.but(kind="layernorm"), SMALL])
    monkeypatch.setattr(peers, "methods", methods)
    assert main(["bench", "--quick", "--only", "norm", "--out", str(tmp_path)]) == 1
    text = capsys.readouterr().out
    assert "Failed on layernorm+silu 2x8x8x8: RuntimeError: a broken case" in text
    assert f"Skipped flaky on {SMALL}: StopIteration" in text and f"| {SMALL} |" in text


@pytest.mark.long
@pytest.mark.parametrize("name", ["ResnetBlock2D", *long("Qwen3, two layers")])
def test_whole_blocks_are_timed_on_the_host_beside_stock_and_liger(name, uninterpreted):
    pytest.importorskip("diffusers")
    from normsurgery.kernel_tools.bench import host

    methods = uninterpreted(host.time_block, name, 1)["methods"]
    assert list(methods) == [peers.EAGER, *host.SURGERY, peers.LIGER]
    assert all(times.keys() == {"forward_ms", "total_ms"} for times in methods.values())


def test_a_quick_run_stops_at_its_deadline(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "QUICK_SECONDS", -1)
    text = run.run(tmp_path, device=DEVICE, quick=True, host=False, compiled=True, only="rmsnorm")
    assert "--quick ran out of time" in text


def test_an_interrupted_run_writes_what_it_has_timed(monkeypatch, tmp_path):
    timed = norms.time_norm(SMALL, clock.Clock(DEVICE, 0), False)
    monkeypatch.setattr(norms, "workloads", lambda *_: [SMALL, PLAIN_ROWS, SMALL.but(groups=4)])
    monkeypatch.setattr(norms, "time_norm", mock.Mock(side_effect=[timed, KeyboardInterrupt]))
    text = run.run(tmp_path, device=DEVICE, quick=True, host=False, compiled=False, only=None)
    assert [case["workload"] for case in report.read(tmp_path / "results.json")["norms"]] == [str(SMALL)]
    assert f"Failed on {PLAIN_ROWS}: the run was interrupted" in text == (tmp_path / "results.md").read_text()


def test_the_unet_is_stable_diffusions():
    with torch.device("meta"):
        model, copies = plain_models.UNet(), []
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.LayerNorm)):
            norm.register_forward_pre_hook(lambda _, inputs: copies.append(not inputs[0].is_contiguous()))
        assert model(torch.empty(1, 4, 64, 64), torch.ones(1), torch.empty(1, 77, 768)).shape == (
            1,
            4,
            64,
            64,
        )
    assert (sum(copies), len(copies)) == (16, 48)  # as in diffusers
    assert sum(p.numel() for p in model.parameters()) == 859_520_964
    with using(model, peers.OURS, "auto"):
        assert summary(model).counts == {"fused": 45, "taken": 64}


@pytest.mark.long
@pytest.mark.slow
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
