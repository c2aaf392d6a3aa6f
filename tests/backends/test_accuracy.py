"""Every path and dtype against float64, and the contract on dtypes, layout and what is kept."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.models import DEVICE, KINDS
from helpers.results import assert_accurate, assert_identical, run
from helpers.selection import long
from normsurgery import functional
from normsurgery.backends.on_torch import pieces
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.plans import Chip, Tuning
from normsurgery.backends.settings import override
from normsurgery.kernel_tools import accuracy
from normsurgery.kernel_tools.workloads import Workload
from normsurgery.tools.memory import live_bytes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
RESIDENT_GROUP = ["group_forward", "group_backward", "merge_sums"]
SPLIT_GROUP = ["group_partial_moments", "group_apply", "group_partial_sums", "group_input_gradient"]
RESIDENT_ROW = ["row_forward", "row_backward", "merge_sums"]
WIDE_ROW = [
    "group_partial_moments",
    "merge_moments",
    "row_apply",
    "row_partial_sums",
    "row_backward",
    "merge_sums",
]
PATHS = {
    Workload("groupnorm", (3, 20, 7, 9), 2): RESIDENT_GROUP,
    Workload("groupnorm", (2, 40, 6, 5), 4, channels_last=True): RESIDENT_GROUP,
    Workload("groupnorm", (1, 6, 82, 83), 2): SPLIT_GROUP,
    Workload("groupnorm", (1, 72, 13, 23), 2, channels_last=True): SPLIT_GROUP,
    Workload("layernorm", (3, 23, 96)): RESIDENT_ROW,
    Workload("rmsnorm", (9, 1000)): RESIDENT_ROW,
    Workload("layernorm", (2, 20500)): WIDE_ROW,
    Workload("rmsnorm", (2, 20500)): WIDE_ROW,
}
GROUP_PATHS = [workload for workload in PATHS if workload.kind == "groupnorm"]


@pytest.mark.long_if("20500")
@pytest.mark.parametrize("workload", PATHS, ids=str)
def test_each_shape_takes_the_path_it_stands_for(workload, kernels):
    assert_accurate(workload.but(dtype=FP16), backend="triton")
    assert kernels == PATHS[workload]


@pytest.mark.long_if("triton-layernorm 2x20500")
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(BF16, FP32), (BF16, BF16), (FP16, FP16), (FP32, FP32), (FP32, BF16)], ids=str
)
@pytest.mark.parametrize("workload", PATHS, ids=str)
def test_within_three_times_torchs_error(workload, dtype, weight_dtype, backend):
    y, dx, *_ = assert_accurate(workload.but(dtype=dtype, weight_dtype=weight_dtype), backend=backend)
    assert y.stride() == dx.stride() == workload.empty_tensors("meta").x.stride()


@pytest.mark.parametrize("activation", ["silu", "relu", "gelu"])
@pytest.mark.parametrize("workload", GROUP_PATHS, ids=str)
def test_fused_activation(workload, activation, backend):
    assert_accurate(
        workload.but(activation=activation, dtype=FP32 if activation == "gelu" else BF16), backend=backend
    )


@pytest.mark.each_value_once
@pytest.mark.parametrize("workload", PATHS, ids=str)
def test_fp32_under_autocast_keeps_a_16_bit_copy_within_its_own_bound(workload, backend):
    workload = workload.but(dtype=FP32, autocast=BF16)
    tensors = workload.random_tensors(DEVICE, mean=300)  # a 16-bit copy of the input itself would be useless
    assert_accurate(workload, tensors, backend=backend)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_backward_keeps_two_bytes_per_element_and_no_pre_activation(kind, dtype, backend):
    workload = Workload(
        kind, (2, 8, 512), 2, "silu" if kind == "groupnorm" else None, dtype=dtype, autocast=BF16
    )
    tensors = workload.random_tensors(DEVICE)
    y, alive = live_bytes(lambda: workload.ours(tensors._replace(x=tensors.x * 2), backend=backend))
    assert 2 <= (alive - y.nbytes) / y.numel() < 2.02


@pytest.mark.each_value_once
@pytest.mark.parametrize("workload", list(PATHS)[::2], ids=str)
def test_results_repeat_bit_for_bit_and_inputs_are_untouched(workload, backend):
    tensors = workload.random_tensors(DEVICE)
    assert_identical(run(workload, tensors, backend=backend), run(workload, tensors, backend=backend))
    assert_identical(tensors, workload.random_tensors(DEVICE))


def loops(launch):
    tile, scalars = launch.constants.tile, launch.scalars
    if launch.name == "row_backward":
        return scalars["rows"] * launch.constants.fields.column_tiles >= 2 * launch.programs * tile.lines
    return scalars.get("span_length", 0) >= 2 * tile.chunks * tile.positions


@pytest.mark.long_if("20000")
@pytest.mark.parametrize(
    "workload", [*GROUP_PATHS[2:], Workload("layernorm", (300, 96)), Workload("rmsnorm", (9, 20000))], ids=str
)
def test_programs_that_loop_over_several_tiles(workload, kernels):
    tuning = Tuning(programs_per_sm=1, tile_elements=512, thread_elements=32)
    with override(tuning=tuning, chip=Chip(sms=1)), recording() as launches:
        assert_accurate(workload.but(dtype=FP32), backend="triton")
    assert any(map(loops, launches))


@pytest.mark.parametrize(
    "workload", [GROUP_PATHS[2], GROUP_PATHS[3].but(shape=(1, 40, 40, 41), groups=40)], ids=str
)
def test_merging_in_launches_of_its_own(workload, kernels):
    with override(tuning=Tuning(merge_launch_bytes=0, thread_elements=32, tile_elements=512)):
        assert_accurate(workload.but(dtype=FP32), backend="triton")
    assert kernels[1::3] == ["merge_moments", "merge_sums"] and len(kernels) == 6


@pytest.mark.parametrize(
    "workload",
    [
        Workload("groupnorm", (4, 1, 16, 16), 1, autocast=BF16),
        Workload("groupnorm", (4, 2, 16, 16), 1, "silu", autocast=BF16),
        Workload("rmsnorm", (256, 1), autocast=FP16),
        Workload("layernorm", (1, 200)),
        Workload("layernorm", (2, 16500)),
        Workload("groupnorm", (2, 2, 5, 5), 1, "silu"),
    ],
    ids=str,
)
def test_the_bounds_hold_where_few_results_leave_torch_room_to_be_lucky(workload):
    workload = workload.but(dtype=FP32)
    for seed in range(60):
        moments = (0.5, 1) if workload.autocast else (100, 0.01)
        assert_accurate(workload, workload.random_tensors(DEVICE, *moments, seed))


@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize("size", [300, 3000, 30000])
@pytest.mark.parametrize("workload", PATHS, ids=str)
def test_torch_backend_in_many_pieces(workload, size, save_format, monkeypatch):
    monkeypatch.setattr(pieces, "CPU_PIECE", size)
    monkeypatch.setattr(pieces, "DEVICE_PIECE", size)
    activation = "silu" if workload.kind == "groupnorm" else None
    assert_accurate(workload.but(activation=activation), backend="torch", save_format=save_format)


def test_float64_goes_to_torch():
    x, weight = (
        torch.randn(s, dtype=torch.float64, device=DEVICE, requires_grad=True) for s in ((2, 4, 3), 4)
    )
    with torch.autocast(DEVICE, BF16):
        assert functional.group_norm(x, 2, weight, backend="triton").dtype == torch.float64
    assert torch.autograd.gradcheck(
        lambda *t: functional.group_norm(t[0], 2, t[1], activation="silu"), (x, weight)
    )


def test_rms_norm_has_torchs_default_eps(backend):
    x = (torch.randn(4, 8, device=DEVICE) * 3e-4).bfloat16()
    torch.testing.assert_close(functional.rms_norm(x, 8, backend=backend), torch.rms_norm(x, [8]))


@pytest.mark.parametrize("index", range(4))
def test_the_bound_catches_a_result_that_is_slightly_off(index):
    workload = Workload("layernorm", (64, 96))
    tensors = workload.random_tensors(DEVICE)
    results = run(workload, tensors, backend="torch")
    results[index] = results[index] * (1.03 if index < 2 else 1.0001)
    assert [e.ok for e in accuracy.errors(workload, tensors, results)] == [i != index for i in range(4)]


@st.composite
def workloads(draw):
    kind = draw(st.sampled_from(KINDS))
    dtypes = {
        "dtype": draw(st.sampled_from([BF16, FP16, FP32])),
        "weight_dtype": draw(st.sampled_from([FP32, BF16])),
    }
    if kind != "groupnorm":
        shape = (
            *draw(st.lists(st.integers(1, 5), max_size=2)),
            draw(st.integers(1, 4)),
            draw(st.integers(2, 700)),
        )
        return Workload(kind, shape, row_dims=draw(st.integers(1, 2)), **dtypes)
    groups, space = draw(st.integers(1, 6)), draw(st.lists(st.integers(1, 11), max_size=3))
    shape = (draw(st.integers(1, 3)), groups * draw(st.integers(2, 10)), *space)
    activation = draw(st.sampled_from([None, "silu", "gelu"]))
    return Workload(kind, shape, groups, activation, len(space) > 1 and draw(st.booleans()), **dtypes)


def moved(tensor, offset, spread):
    """The same values at another storage offset, and with gaps between them if `spread` is more than 1."""
    buffer = tensor.new_full((spread * tensor.numel() + offset,), torch.nan)
    view = buffer.as_strided(tensor.shape, [spread * stride for stride in tensor.stride()], offset)
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("examples", [15, *long(60)])
def test_any_shape_layout_dtype_and_offset(backend, examples):
    @settings(max_examples=examples)
    @given(
        workloads(),
        st.integers(0, 9),
        st.sampled_from([1, 1, 2]),
        st.sampled_from([0.0, -3.0]),
        st.booleans(),
    )
    def check(workload, offset, spread, mean, split):
        tensors = workload.random_tensors(DEVICE, mean)
        tensors = tensors._make(t if t is None else moved(t, offset, spread) for t in tensors)
        with override(tuning=Tuning(resident_elements=64 if split else 20480)):
            assert_accurate(workload, tensors, backend=backend)

    check()
