"""The kernels as compiled, run on the PTX machine against float64."""

import pytest
import torch

from helpers import executed_work
from helpers.processes import ROOT, install, python
from helpers.selection import long
from normsurgery.backends.on_triton.building import TRITON_VERSION
from normsurgery.backends.plans import Tuning
from normsurgery.kernel_tools.check import CASES, Case
from normsurgery.kernel_tools.workloads import Workload
from ptx_machine import Fault

LOOPS = {"group_partial_moments", "group_apply", "group_partial_sums", "group_input_gradient", "row_backward"}


@pytest.mark.long_if("1x72x26x38")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_checks_cases(case, uninterpreted):
    outcome, launches = uninterpreted(executed_work.checked, case)
    assert not outcome.problems and len(launches) >= 3
    if "tuning" in case.planned:
        assert [name for name, *_ in launches][1::3] == ["merge_moments", "merge_sums"]
    if "chip" in case.planned:
        assert any(trips >= 1.5 * programs for name, programs, trips, _ in launches if name in LOOPS)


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
    for name, programs, counted_trips, trips in looping:
        assert counted_trips == trips >= 1.5 * programs, name


@pytest.mark.long_if("channels-last")
@pytest.mark.parametrize(
    ("workload", "kernels"),
    [
        (
            Workload("groupnorm", (1, 10, 40, 50), 1, "silu"),
            {"group_forward", "group_partial_moments", "group_apply"},
        ),
        (
            Workload("groupnorm", (1, 80, 50, 60), 8, "gelu", channels_last=True),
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


PACKED = Workload("groupnorm", (1, 20, 64, 64), 2, "silu", added=True)
PADDED = PACKED.but(shape=(1, 60, 28, 36))
PACKED_LAST = PACKED.but(shape=(1, 80, 15, 16), channels_last=True)


@pytest.mark.both_stacks("each Triton passes packed operands to assembly in its own way")
@pytest.mark.parametrize(
    ("workload", "moments", "options"),
    [
        (PADDED, (100, 1), {}),
        (PACKED_LAST.but(dtype=torch.float16), (3000, 5000), {"save_format": "int8"}),
        *long(
            *((each, (0, 0.5), {"save_format": "half"}) for each in (PACKED, PADDED, PACKED_LAST)),
            (PACKED.but(added=False, activation=None), (7, 0), {}),
            (PACKED.but(dtype=torch.float16), (3000, 5000), {}),
            (PADDED.but(activation="relu"), (0, 1), {"save_format": "fp8"}),
            (PACKED.but(shape=(1, 40, 64, 64)), (100, 1), {}),
        ),
    ],
    ids=str,
)
def test_packed_groups_on_hard_inputs(workload, moments, options, uninterpreted):
    wrong, packed = uninterpreted(executed_work.on_hard_input, workload, moments, options)
    assert not wrong and packed and all(packed)


def test_nan_stays_in_its_packed_group(uninterpreted):
    assert uninterpreted(executed_work.groups_with_nan, PADDED) == [[True, False]] * 2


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
