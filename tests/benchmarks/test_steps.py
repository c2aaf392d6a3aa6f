"""The benchmark of whole steps. No test asserts a time."""

import inspect
import json
from unittest import mock

import pytest
import torch
from torch import nn

import jobs
import steps
from helpers.models import DEVICE, autocast
from helpers.selection import long
from normsurgery import summary
from normsurgery.tools import baselines


class Plain(nn.Sequential):
    def __init__(self, norm):
        super().__init__(nn.Conv2d(4, 8, 1), norm, nn.SiLU(), nn.Conv2d(8, 4, 1))


def job_with(make_norm, **fields):
    return jobs.Job(lambda batch: (Plain(make_norm()), {"input": torch.randn(batch, 4, 8, 8)}), 2, **fields)


def test_every_method_is_timed_in_turns_and_recorded(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(jobs.JOBS, "tiny", job_with(lambda: nn.GroupNorm(2, 8)))
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=lambda model: model))
    out = tmp_path / "steps.jsonl"
    assert steps.main(["tiny:3", "--rounds", "2", "--channels-last", "--out", str(out)]) == 0
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [(row["method"], row["batch"], len(row["times"])) for row in rows] == [
        (m, 3, 2) for m in steps.METHODS
    ]
    assert all(row["hardware"] and row["versions"]["normsurgery"] for row in rows)
    assert all((row.get("busy_ms", 0) > 0 and row["gb"] > 0) == (DEVICE == "cuda") for row in rows)
    assert torch.compile.call_count == 1 and "wall, ms" in capsys.readouterr().out


def test_a_method_that_fails_or_changes_nothing_is_not_timed(monkeypatch):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    job = job_with(lambda: nn.InstanceNorm2d(8), options=(("instancenorm", True),))
    composer, compiled, ours = steps.time_job(job, 2, ["composer", "compile", "ours"], 1)
    assert "none of torch's norms" in composer["skipped"] and "OutOfMemory" in compiled["failed"]
    assert "ms" in ours and "ms" not in composer | compiled


def test_a_wrong_loss_is_marked(monkeypatch):
    monkeypatch.setattr(baselines, "composers_method", lambda call, x, parameters: x * 100)
    rows = steps.time_job(job_with(lambda: nn.GroupNorm(2, 8)), 2, ["stock", "composer"], 1)
    assert ["failed" in row for row in rows] == [False, True]


@pytest.mark.parametrize("name", ["LayerNorm", "LayerNorm2d", "GroupNorm1", "GroupNormAct"])
def test_composers_method_applies_to_timms_subclasses(name):
    norm = getattr(pytest.importorskip("timm.layers"), name)(32).to(DEVICE)
    x, kept = torch.randn(2, 32, 4, 32, device=DEVICE), set()
    with (
        autocast(),
        baselines.running_as(norm, baselines.composers_method) as changed,
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add((t.numel(), t.dtype)) or t, lambda t: t),
    ):
        y = norm(x)
    assert changed == [norm] and {dtype for size, dtype in kept if size == x.numel()} == {torch.bfloat16}
    torch.testing.assert_close(y.float(), norm(x), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("name", ["vit", *long(*(name for name in jobs.JOBS if name != "vit"))])
def test_each_job_builds_a_model_that_takes_its_inputs(name):
    job = jobs.JOBS[name]
    try:
        with torch.device("meta"):
            model, inputs = job.build(job.batch)
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    inspect.signature(model.forward).bind(**inputs)
    assert all(tensor.is_meta for tensor in inputs.values()) and len(summary(model)) > 0
