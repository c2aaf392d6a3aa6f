"""What happens to a kernel that is wrong, or that cannot be built. The kernels run as PTX."""

import errno

import pytest
from triton.runtime.errors import OutOfResources

from helpers import faulty_work
from helpers.processes import ROOT, python
from normsurgery.backends.contract import KernelError

FORWARD, BACKWARD = ["row_forward"] * 2, ["row_backward", "merge_sums"] * 2
BUSY = OSError(errno.EBUSY, "Device or resource busy", "a file of its own")


def test_each_variant_is_checked_once_whatever_the_shape(uninterpreted):
    results = uninterpreted(faulty_work.steps, {}, {}, {"rows": 50})
    assert [step.checks for step in results] == [4, 0, 0]
    assert all(s.error < 1e-5 and s.kernels == FORWARD + BACKWARD and not s.warnings for s in results)


@pytest.mark.both_stacks("the fault is planted in each compiler's own output")
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_wrong_kernel_is_replaced_by_torch_and_reported_once(stage, uninterpreted):
    kernel = f"row_{stage}"
    (unchecked,) = uninterpreted(faulty_work.steps, {}, wrong=kernel, NORMSURGERY_SELF_CHECK="0")
    assert unchecked.error > 1e-3 and not unchecked.checks and not unchecked.warnings

    first, later = uninterpreted(faulty_work.steps, {}, {"rows": 50}, wrong=kernel)
    assert first.error < 1e-5 and later.error < 1e-5 and not later.checks and not later.warnings
    assert first.kernels.count(kernel) == 2 and later.kernels.count(kernel) == 1  # the RMSNorm's goes on
    (warning,) = first.warnings
    for fact in ("wrong result", f"In {stage}", f"{kernel}(", "width_32", "float32", "Triton 3.", "torch 2."):
        assert fact in warning
    assert f"falls back to the torch backend in {stage}" in later.notes[0] and not later.notes[1]
    assert later.headline.endswith("1 fallen back to torch")


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_triton_raises_at_a_wrong_kernel(stage, uninterpreted):
    with pytest.raises(KernelError, match=f"wrong result.*In {stage}"):
        uninterpreted(faulty_work.steps, {"backend": "triton"}, wrong=f"row_{stage}")


@pytest.mark.parametrize("scale", [0.0, float("inf")])
def test_a_gradient_that_would_hide_a_fault_is_replaced_by_a_made_up_one(scale, uninterpreted):
    """A layer that starts at zero gives the first, and a GradScaler's first steps give the second."""
    hidden, later = uninterpreted(faulty_work.steps, {"scale": scale}, {}, wrong="row_backward")
    assert len(hidden.warnings) == 1 and not later.checks and later.error < 1e-5


def test_one_step_proves_every_kernel_whatever_its_gradient(uninterpreted):
    first, *later = uninterpreted(faulty_work.steps, *[{"scale": 0.0}] * 4)
    assert first.checks and not first.warnings and [step.checks for step in later] == [0] * 3


@pytest.mark.parametrize("name", ["auto", "triton"])
@pytest.mark.parametrize("scale", [1.0, 0.0])
def test_a_capture_after_one_step_has_our_kernels_and_no_check(name, scale, uninterpreted):
    cold, warm_up, warm = uninterpreted(faulty_work.steps_around_a_capture, name, scale)
    assert [cold.checks, warm_up.checks, warm.checks] == [0, 4 if scale else 6, 0] and cold.error < 1e-5
    assert ["before the capture" in warning for warning in cold.warnings] == [True] * (name == "auto")
    assert warm.kernels == FORWARD + BACKWARD and not any(warm.notes)


def test_a_passing_error_is_tried_again(uninterpreted):
    (failed, healthy), _ = uninterpreted(faulty_work.steps_with_failing_builds, BUSY, 1, 1)
    assert len(failed.warnings) == 1 and "busy" in failed.warnings[0] and failed.error < 1e-5
    assert not failed.kernels and all("resource busy" in note for note in failed.notes)
    assert healthy.kernels == FORWARD + BACKWARD and not any(healthy.notes) and healthy.error < 1e-5


def test_triton_tries_again_on_the_very_next_call(uninterpreted):
    (*failed, healthy), _ = uninterpreted(faulty_work.steps_with_failing_builds, BUSY, 2, 1, "triton")
    assert failed == [None, None] and healthy.kernels == FORWARD + BACKWARD


@pytest.mark.parametrize(("error", "builds"), [(BUSY, 4 * 4), (OutOfResources(2, 1, "shared memory"), 4)])
def test_an_error_that_lasts_costs_few_builds_and_one_warning(error, builds, uninterpreted):
    results, tried = uninterpreted(faulty_work.steps_with_failing_builds, error, 10, 0)
    assert tried == builds and sum(len(step.warnings) for step in results) == 1


def test_missing_python_headers_are_named_once(uninterpreted, tmp_path):
    results, tried = uninterpreted(faulty_work.steps_without_python_headers, tmp_path)
    (warning,) = [warning for step in results for warning in step.warnings]
    assert "Python.h is missing" in warning and "python3-dev" in warning and tried == 1
    assert results[-1].error < 1e-5 and all("Python.h" in note for note in results[-1].notes)


@pytest.mark.long_if("relative|cache")
@pytest.mark.slow
@pytest.mark.parametrize("setting", ["", "~/.cache", "relative"])
def test_without_a_home_nothing_is_left_in_the_working_directory(setting, tmp_path):
    script = """
import os, pwd
for name in ("HOME", "TRITON_HOME", "TRITON_CACHE_DIR"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
import torch, ptx_machine
from normsurgery import functional
x = torch.randn(2, 8)
with ptx_machine.executing():
    for backend in ("torch", "triton"):
        torch.testing.assert_close(functional.layer_norm(x, 8, backend=backend), torch.layer_norm(x, [8]))
"""
    paths = f"{ROOT / 'src'}:{ROOT / 'tests'}"
    python("-c", script, cwd=tmp_path, XDG_CACHE_HOME=setting, TRITON_INTERPRET="0", PYTHONPATH=paths)
    assert not list(tmp_path.iterdir())
