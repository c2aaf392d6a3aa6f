"""Building the C++ kernels, and doing without them."""

import os

import pytest
import torch

from helpers.launches import forget_plans
from normsurgery import functional
from normsurgery.backends.on_cpu import build, calls

pytestmark = pytest.mark.skipif(bool(build.why_not()), reason=build.why_not())

FP32, BOTH = torch.float32, ["forward", "backward"]


@pytest.fixture
def ran(monkeypatch):
    """The pass of each run of a C++ kernel."""
    passes, real = [], calls.Kernel.run

    def noted(kernel, saved, **tensors):
        passes.append("forward" if "x" in tensors else "backward")
        real(kernel, saved, **tensors)

    monkeypatch.setattr(calls.Kernel, "run", noted)
    return passes


@pytest.fixture
def fresh(monkeypatch, tmp_path, ran):
    """As in a new process with an empty cache. Runs a LayerNorm, and returns whether a kernel did."""

    def first_use(dtype=FP32):
        build.library.cache_clear()
        forget_plans()
        x = torch.randn(2, 8, dtype=dtype)
        ran.clear()
        torch.testing.assert_close(functional.layer_norm(x, 8), torch.layer_norm(x, [8]))
        return ran == ["forward"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "_failures", [])
    yield first_use
    build.library.cache_clear()
    forget_plans()


def test_a_kernel_is_built_once_and_again_if_its_file_is_damaged(fresh, tmp_path, monkeypatch):
    assert fresh()
    (file,) = (tmp_path / "normsurgery").iterdir()
    built = file.stat().st_ino
    assert fresh() and file.stat().st_ino == built
    damaged = tmp_path / "other" / "normsurgery" / file.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(file.read_bytes()[:8192])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert fresh() and damaged.stat().st_size == file.stat().st_size


def test_a_cache_that_cannot_be_written_is_done_without(fresh, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert fresh()


@pytest.mark.parametrize(
    ("variable", "value", "reason", "messages"),
    [
        (build.SWITCH, "0", "NORMSURGERY_CPU_KERNELS is 0", 0),
        ("CXX", "no-such-compiler", "no C++ compiler 'no-such-compiler'", 0),
        ("CXX", "g++ -fno-such-flag", "-fno-such-flag", 1),
    ],
)
def test_without_a_kernel_the_operators_stand_in(
    variable, value, reason, messages, fresh, monkeypatch, caplog
):
    monkeypatch.setenv(variable, value)
    assert not fresh() and not fresh(torch.bfloat16)
    assert reason in build.why_not()
    assert [reason in message for message in caplog.messages] == [True] * messages
