"""When Triton is used, when torch stands in, and what is said about it."""

import pytest
import torch

import compiled_work
from normsurgery import functional
from normsurgery.backends.contract import KernelBuildError
from normsurgery.workloads import Workload
from support import DEVICE, kernels_run, python


def test_auto_is_triton_on_a_gpu_and_torch_elsewhere():
    with kernels_run() as launched:
        functional.layer_norm(torch.randn(2, 8, device=DEVICE), 8)
    assert bool(launched) == (DEVICE == "cuda")


def test_triton_on_a_cpu_says_what_is_missing(uninterpreted):
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        uninterpreted(compiled_work.step, Workload("layernorm", (2, 8)), "cpu")


def test_auto_warns_once_and_uses_torch_when_a_kernel_cannot_be_built(uninterpreted):
    messages, builds, agrees = uninterpreted(
        compiled_work.with_failing_build, OSError("no C compiler"), "auto", 24
    )
    assert len(messages) == 1 and "no C compiler" in messages[0]
    assert builds == 2 and agrees  # forward and backward, each tried once


def test_triton_never_falls_back(uninterpreted):
    with pytest.raises(KernelBuildError, match="no ptxas"):
        uninterpreted(compiled_work.with_failing_build, OSError("no ptxas"), "triton", 40)


def test_out_of_memory_is_never_hidden(uninterpreted):
    with pytest.raises(torch.OutOfMemoryError):
        uninterpreted(compiled_work.with_failing_build, torch.OutOfMemoryError("full"), "auto", 56)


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
