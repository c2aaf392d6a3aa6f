"""Nothing that was kept for one call serves another that it does not fit."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from helpers import executed_work
from helpers.selection import long
from helpers.series_work import BF16, CHOICES, FP16, FP32, OPERANDS, errors_of_series
from normsurgery.kernel_tools.inspection.driver import WrongOperand

ROW_FORMS = [("residual",), ("gate",), ("scale", "shift"), ("residual", "scale")]
FORMS = [("group_norm", ()), ("group_norm", ("scale", "shift")), ("group_norm", ("add",))]
FORMS += [(kind, form) for kind, form in zip(["layer_norm", "rms_norm"] * 2, ROW_FORMS)]


def assert_right(outcomes):
    assert [(change, error) for change, error, launches in outcomes if not (error <= 1 and launches)] == []


@pytest.mark.both_stacks("each Triton's launcher takes other arguments")
def test_the_dtype_of_a_residual_changes(uninterpreted):
    changes = [{"residual dtype": dtype} for dtype in (FP32, FP16, BF16)]
    assert_right(uninterpreted(errors_of_series, "layer_norm", {"residual dtype": BF16}, changes))


@pytest.mark.parametrize("examples", [1, *long(10)])
@pytest.mark.parametrize(("kind", "operands"), FORMS, ids=str)
def test_any_series_of_single_changes(kind, operands, examples, uninterpreted):
    """Each operand of the form goes through its dtypes, and then anything may change."""
    present = ("x", "weight", "bias", "dy", *operands)
    names = [name for name in CHOICES if name.split()[0] in present or name.split()[0] not in OPERANDS]

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def check(random):
        start = {f"{name} dtype": BF16 for name in operands}
        dtypes = [{name: dtype} for name in start for dtype in [*random.sample([FP32, FP16, None], 3), BF16]]
        others = [{name: random.choice(CHOICES[name][1:])} for name in random.sample(names, 8)]
        assert_right(uninterpreted(errors_of_series, kind, start, dtypes + others))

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
