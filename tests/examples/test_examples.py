"""The examples run, and a short convergence run on the kernels can tell right gradients from wrong."""

import re
import socket

import pytest
import torch

pytest.importorskip("sklearn")

import convergence
import cpu_speed
import storage_accuracy
from helpers.models import DEVICE
from helpers.processes import ROOT, python
from normsurgery.backends import settings
from normsurgery.backends.on_triton.groups import Groups
from normsurgery.backends.on_triton.rows import Rows
from normsurgery.backends.plans import Chip
from normsurgery.tools.bench.clock import Clock

EXAMPLES = ROOT / "examples"


@pytest.mark.long
@pytest.mark.older_stack("it needs Composer")
@pytest.mark.slow
def test_digits(tmp_path):
    pytest.importorskip("composer")
    output = python(EXAMPLES / "digits.py", cwd=tmp_path)
    assert float(re.search(r"accuracy: ([\d.]+)%", output).group(1)) >= 90
    ours, stock = map(int, re.search(r"backward: (\d+) KiB, against (\d+) KiB", output).groups())
    assert ours < 0.6 * stock and "2 of 2 norms taken, 1 of them fused" in output
    assert (tmp_path / "out/digits.pt").exists()


def assert_fine_tuned(output, folder):
    before, after = map(float, re.search(r"held-out loss: ([\d.]+) -> ([\d.]+)", output).groups())
    assert after < before and "0 skipped" in output and list(folder.glob("out/*/*.safetensors"))


@pytest.mark.long
@pytest.mark.network
def test_fine_tuning_a_language_model(tmp_path):
    pytest.importorskip("transformers")
    script = ROOT / "tests/helpers/quick_bf16.py", EXAMPLES / "finetune_language.py"
    assert_fine_tuned(python(*script, "--steps", 2, cwd=tmp_path), tmp_path)


@pytest.mark.network
def test_fine_tuning_a_unet_on_the_compiled_kernels(tmp_path):
    pytest.importorskip("diffusers")
    machine = () if DEVICE == "cuda" else ("-m", "ptx_machine")
    script = EXAMPLES / "finetune_diffusion.py", "--backend", "triton", "--steps", 2, "--batch", 2
    paths = f"{ROOT / 'src'}:{ROOT / 'tests'}"
    output = python(*machine, *script, cwd=tmp_path, TRITON_INTERPRET="0", PYTHONPATH=paths)
    assert_fine_tuned(output, tmp_path)
    if machine:  # two steps through 51 norms
        assert sum(map(int, re.findall(r"'group_(?:backward|input_gradient)': (\d+)", output))) == 102


@pytest.mark.long
@pytest.mark.slow
def test_sharded_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    )
    assert "2 ranks agree" in python(*launch, EXAMPLES / "sharded.py", GLOO_SOCKET_IFNAME="lo")


def test_cpu_speed_has_a_row_for_each_kind_of_norm():
    smallest = [w for w in cpu_speed.workloads() if w.shape in ((1, 1280, 8, 8), (4096, 96))]
    rows = cpu_speed.table(smallest, Clock("cpu", 0)).rows
    assert len(rows) == 6 and all(small and not large for _, large, small, _ in rows)


def test_the_published_table_of_8_bit_errors_is_current():
    published = (ROOT / "docs/memory.md").read_text()
    figures = [
        [float(n) for n in re.findall(r"([\d.]+)%", line)]
        for line in published.splitlines()
        if re.match(r"\| `?(int8|fp8)`? +\|", line)
    ]
    measured = [[100 * e for pair in errors for e in pair] for errors in storage_accuracy.errors().values()]
    torch.testing.assert_close(figures, measured, rtol=0.05, atol=0.006)


def drop_the_variances_gradient(backward):
    """A classic fault: dx without the term that comes through the variance, and so no dW."""
    return lambda self, saved, arriving: backward(
        self,
        saved._replace(values=saved.values * 0, mean=None if saved.mean is None else saved.mean * 0),
        arriving,
    )


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "faulty", "tolerance"),
    [(convergence.Classifier, Groups, 0.02), (convergence.Language, Rows, 0.002)],
)
def test_training_on_the_kernels_follows_fp32_and_a_planted_fault_does_not(
    task, faulty, tolerance, monkeypatch, kernels
):
    task = task()
    task.steps, task.batch = 10, 4
    monkeypatch.setattr(
        settings, "current", settings.Settings(chip=Chip(sms=1))
    )  # fewer programs for the interpreter

    def gap(method):
        curve = torch.tensor(convergence.train(task, method, 0, "triton")[0])
        return ((curve - exact).abs() / exact).max().item()

    exact = torch.tensor(convergence.train(task, "fp32", 0, "triton")[0])
    right = gap("normsurgery")
    monkeypatch.setattr(faulty, "backward", drop_the_variances_gradient(faulty.backward))
    assert right < tolerance < gap("normsurgery")
