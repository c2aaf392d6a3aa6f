"""When Triton is used, when torch stands in, and what is said about it."""

import configparser
import importlib.util

import pytest
import torch

from helpers import compiled_work
from helpers.launches import kernels_run
from helpers.models import DEVICE
from helpers.processes import ROOT, python
from normsurgery import functional
from normsurgery.backends.contract import KernelError
from normsurgery.backends.on_triton.choice import chip_of
from normsurgery.backends.plans import Chip
from normsurgery.backends.settings import override
from normsurgery.kernel_tools.workloads import Workload


def test_auto_is_triton_on_a_gpu_and_torch_elsewhere():
    with kernels_run() as launched:
        functional.layer_norm(torch.randn(2, 8, device=DEVICE), 8)
    assert bool(launched) == (DEVICE == "cuda")


def test_triton_on_a_cpu_says_what_is_missing(uninterpreted):
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        uninterpreted(compiled_work.step, Workload("layernorm", (2, 8)), "cpu")


def test_triton_never_falls_back(uninterpreted):
    with pytest.raises(KernelError, match="no ptxas"):
        uninterpreted(compiled_work.with_failing_build, OSError("no ptxas"), "triton", 40)


def test_out_of_memory_is_never_hidden(uninterpreted):
    with pytest.raises(torch.OutOfMemoryError):
        uninterpreted(compiled_work.with_failing_build, torch.OutOfMemoryError("full"), "auto", 56)


@pytest.mark.both_stacks("Composer's own test of the message runs where it is installed")
@pytest.mark.parametrize("when", ["loading", "launching"])
def test_tritons_out_of_memory_is_what_composer_retries_on(when, uninterpreted):
    error = RuntimeError("Triton Error [CUDA]: out of memory")
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory") as caught:
        if when == "loading":
            uninterpreted(compiled_work.with_failing_build, error, "auto", 72)
        else:
            uninterpreted(compiled_work.with_failing_launch, error)
    if importlib.util.find_spec("composer"):
        from composer.trainer.trainer import _is_cuda_oom

        assert _is_cuda_oom(caught.value) and not _is_cuda_oom(error)


def test_a_chosen_chip_overrides_a_real_gpu():
    with override(chip=Chip(sms=2)):
        assert chip_of(torch.device("cuda", 0)).sms == 2


def test_without_triton():
    script = """
import sys; sys.modules["triton"] = None
import torch, normsurgery
normsurgery.backends.is_gpu = lambda x: True
x = torch.randn(2, 8)
for _ in range(2):
    torch.testing.assert_close(normsurgery.functional.layer_norm(x, 8), torch.layer_norm(x, [8]))
normsurgery.functional.layer_norm(x, 8, backend="triton")
"""
    output = python("-W", "always", "-c", script, status=1)
    assert output.count("Warning: Using the torch backend") == 1
    assert "pip install triton" in output.splitlines()[-1]


def test_a_kernel_that_does_not_fit_the_gpu_falls_back_once(uninterpreted):
    """As if the plan had counted on an H100's shared memory."""
    messages, finite = uninterpreted(compiled_work.planned_for_a_larger_gpu)
    assert len(messages) == 1 and "shared memory" in messages[0] and finite


def test_the_package_does_not_ask_for_triton():
    """It would overwrite the Triton that ROCm's and XPU's torch bring under other names."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    assert (
        "triton" not in config["options"]["install_requires"] and "triton" in config["options.extras_require"]
    )
