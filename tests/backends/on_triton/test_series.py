"""Nothing that was kept for one call serves another that it does not fit."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from helpers import executed_work
from helpers.selection import long
from helpers.series_work import BF16, CHOICES, FP16, FP32, errors_of_series
from normsurgery.tools.inspection.driver import WrongOperand

CHANGES = [{name: value} for name, values in CHOICES.items() for value in values]


def assert_right(outcomes):
    assert [(change, error) for change, error, launches in outcomes if not (error <= 1 and launches)] == []


@pytest.mark.both_stacks("each Triton's launcher takes other arguments")
def test_the_dtype_of_a_residual_changes(uninterpreted):
    changes = [{"residual dtype": dtype} for dtype in (FP32, FP16, BF16)]
    assert_right(uninterpreted(errors_of_series, "layer_norm", {"residual dtype": BF16}, changes))


@pytest.mark.parametrize("examples", [3, *long(25)])
@pytest.mark.parametrize("kind", ["group_norm", "layer_norm", "rms_norm"])
def test_any_series_of_single_changes(kind, examples, uninterpreted):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def check(random):
        start = {name: random.choice(values) for name, values in CHOICES.items() if random.random() < 0.3}
        assert_right(uninterpreted(errors_of_series, kind, start, random.choices(CHANGES, k=8)))

    check()


@pytest.mark.both_stacks("each Triton records what it compiled for in its own way")
@pytest.mark.parametrize("runs", [False, True], ids=["compile-only", "PTX machine"])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1024).bfloat16(), "compiled for .fp32 as x_ptr"),
        (torch.ones(1025)[1:], "alignment of x_ptr"),
    ],
)
def test_the_drivers_refuse_a_tensor_that_a_kernel_was_not_compiled_for(runs, x, message, uninterpreted):
    uninterpreted(executed_work.launch_a_copy_for_fp32, torch.ones(1024), runs)
    with pytest.raises(WrongOperand, match=message):
        uninterpreted(executed_work.launch_a_copy_for_fp32, x, runs)
