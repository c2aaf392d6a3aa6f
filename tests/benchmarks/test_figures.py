"""The scripts that make figures run, and a short convergence run can tell right gradients from wrong."""

import re

import pytest
import torch

pytest.importorskip("sklearn")


import convergence
import storage_accuracy
from helpers.launches import with_planted_fault
from helpers.processes import ROOT
from normsurgery.backends import settings
from normsurgery.backends.on_triton.groups import Groups
from normsurgery.backends.on_triton.rows import Rows
from normsurgery.backends.plans import Chip


def test_the_published_table_of_8_bit_errors_is_current():
    published = (ROOT / "docs/memory-options.md").read_text()
    figures = [
        [float(n) for n in re.findall(r"([\d.]+)%", line)]
        for line in published.splitlines()
        if re.match(r"\| `?(int8|fp8)`? +\|", line)
    ]
    measured = [[100 * e for pair in errors for e in pair] for errors in storage_accuracy.errors().values()]
    torch.testing.assert_close(figures, measured, rtol=0.05, atol=0.006)


def test_the_published_errors_of_a_shared_input_are_current():
    published = re.search(
        r"([\d.]+)% with int8,? and ([\d.]+)% with fp8", (ROOT / "docs/memory-options.md").read_text()
    )
    measured = [100 * storage_accuracy.shared_input_error(save_format) for save_format in ("int8", "fp8")]
    assert measured == pytest.approx([float(figure) for figure in published.groups()], abs=0.06)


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
    monkeypatch.setenv("NORMSURGERY_SELF_CHECK", "0")
    with with_planted_fault(faulty, of_saved=torch.zeros_like):  # so that dx lacks the variance's share
        assert right < tolerance < gap("normsurgery")
