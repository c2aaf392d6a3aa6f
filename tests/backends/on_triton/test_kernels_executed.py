"""The kernels as compiled, run on the PTX machine against float64."""

import pytest
import torch

from helpers import executed_work
from helpers.launches import LOOPS
from helpers.processes import ROOT, install, python
from helpers.selection import long
from normsurgery.backends.on_triton.building import TRITON_VERSION
from normsurgery.backends.plans import Tuning
from normsurgery.kernel_tools.check import CASES, Case
from normsurgery.kernel_tools.workloads import Workload
from ptx_machine import Fault


@pytest.mark.long_if("1x72x26x38")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_checks_cases(case, uninterpreted):
    outcome, launches = uninterpreted(executed_work.checked, case)
    assert not outcome.problems and len(launches) >= 3
    if "tuning" in case.planned:
        assert [name for name, *_ in launches][1::3] == ["merge_moments", "merge_sums"]
    if "chip" in case.planned:
        assert any(trips >= 1.5 * programs for name, programs, trips in launches if name in LOOPS)


@pytest.mark.both_stacks("Triton 3.3 has another compiler")
@pytest.mark.parametrize(
    "workload",
    [
        Workload("layernorm", (4099, 1152)),
        *long(Workload("groupnorm", (4, 320, 64, 64), activation="silu", channels_last=True)),
        *long(
            *(
                Workload("groupnorm", shape, activation="silu")
                for shape in ((2, 512, 64, 64), (3, 1920, 26, 38))
            )
        ),
    ],
    ids=str,
)
def test_sizes_at_which_an_h100s_programs_loop(workload, uninterpreted):
    outcome, launches = uninterpreted(executed_work.checked, Case(workload, {}, {}))
    looping = [launch for launch in launches if launch[0] in LOOPS]
    assert not outcome.problems and looping
    for name, programs, trips in looping:
        assert trips >= 1.5 * programs, name


@pytest.mark.long_if("channels-last")
@pytest.mark.parametrize(
    ("workload", "kernels"),
    [
        (
            Workload("groupnorm", (1, 80, 10, 12), 1, "silu"),
            {"group_forward", "group_partial_moments", "group_apply"},
        ),
        (
            Workload("groupnorm", (1, 40, 40, 41), 40, "gelu", channels_last=True),
            {"merge_moments", "group_apply"},
        ),
        (Workload("layernorm", (3, 6000)), {"row_forward", "merge_moments", "row_apply"}),
    ],
    ids=lambda value: str(value) if isinstance(value, Workload) else "",
)
def test_a_rebuilt_output_is_exact_whatever_the_plans(workload, kernels, uninterpreted):
    """In fp32, where no rounding to 16 bits hides a difference."""
    split = Tuning(resident_elements=5120)
    tunings = [Tuning(), split, split._replace(tile_elements=512, thread_elements=32, merge_launch_bytes=0)]
    pairs, ran = uninterpreted(
        executed_work.rebuilt_under_other_plans, workload.but(dtype=torch.float32), tunings
    )
    assert kernels <= ran and all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize(
    "workload",
    [
        Workload("groupnorm", (1, 80, 36, 30), 8, channels_last=True),
        Workload("groupnorm", (2, 40, 16, 16), 4),
    ],
    ids=str,
)
def test_what_is_kept_changes_no_bit_of_the_output(workload, uninterpreted):
    outputs, launches = uninterpreted(executed_work.outputs_by_storage, workload.but(dtype=torch.float32))
    assert launches >= 2 and torch.equal(*outputs)


SPLIT = Workload("groupnorm", (2, 20, 64, 64), 2, "silu", added=True)
SHORT_SPLIT = SPLIT.but(shape=(2, 80, 14, 18), added=False, modulated=True)
SPLIT_LAST = SPLIT.but(shape=(2, 80, 15, 16), channels_last=True)
ON_CHIP = SHORT_SPLIT.but(shape=(2, 80, 7, 9))
EACH_PLAN = (SPLIT, SHORT_SPLIT, SPLIT_LAST, ON_CHIP, SPLIT_LAST.but(shape=(2, 80, 8, 8)))


@pytest.mark.parametrize(
    ("workload", "moments", "options"),
    [
        (SHORT_SPLIT, (100, 1), {}),
        (SPLIT_LAST.but(dtype=torch.float16), (3000, 5000), {"save_format": "int8"}),
        *long(
            *((each, (0, 0.5), {}) for each in EACH_PLAN),
            *((each.but(dtype=torch.float32), (100, 0.01), {}) for each in EACH_PLAN),
            *((each.but(dtype=torch.float16), (3000, 5000), {}) for each in EACH_PLAN),
            (SPLIT.but(added=False, activation=None), (7, 0), {}),
            (SHORT_SPLIT.but(activation="relu"), (0, 1), {"save_format": "fp8"}),
        ),
    ],
    ids=str,
)
def test_each_plan_of_a_group_norm_on_hard_inputs(workload, moments, options, uninterpreted):
    wrong, kernels = uninterpreted(executed_work.on_hard_input, workload, moments, options)
    assert not wrong and ("group_backward" if workload.shape[2] <= 8 else "group_input_gradient") in kernels


def test_nan_stays_in_its_group(uninterpreted):
    assert (
        uninterpreted(executed_work.groups_with_nan, SHORT_SPLIT.but(shape=(1, 80, 14, 18)))
        == [[True, False]] * 2
    )


def test_the_machine_traps_what_a_gpu_would(uninterpreted):
    assert torch.equal(uninterpreted(executed_work.copied, 1027, 3, False), torch.arange(3.0, 1027))
    with pytest.raises(Fault, match="out of bounds"):
        uninterpreted(executed_work.copied, 1026, 3, False)
    with pytest.raises(Fault, match="misaligned"):
        uninterpreted(executed_work.copied, 1027, 3, True)


@pytest.mark.long
@pytest.mark.network
@pytest.mark.skipif(TRITON_VERSION > (3, 3), reason="once is enough")
def test_checks_cases_on_triton_3_6(tmp_path):
    """The H100 that results come from has it, and neither stack does."""
    install(tmp_path, "triton==3.6.0")
    script = (
        "import triton; from helpers import executed_work; from normsurgery.kernel_tools.check import CASES\n"
        "print(triton.__version__, [p for case in CASES for p in executed_work.checked(case)[0].problems])"
    )
    paths = f"{tmp_path}:{ROOT / 'src'}:{ROOT / 'tests'}"
    assert "3.6.0 []" in python("-c", script, PYTHONPATH=paths, TRITON_INTERPRET="0")
