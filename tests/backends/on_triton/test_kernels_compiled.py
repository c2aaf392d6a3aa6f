"""The kernels compiled for real GPUs, and held to the targets that need no GPU."""

import math

import pytest
import torch

from helpers import compiled_work
from helpers.launches import LOOPS
from helpers.selection import long
from normsurgery.backends.on_triton.building import TRITON_VERSION
from normsurgery.kernel_tools.inspection.counts import inspect_workload
from normsurgery.kernel_tools.workloads import ROW_WIDTHS, UNET_SHAPES, VAE_SHAPES, Workload

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def image(*shape, channels_last=False):
    return Workload("groupnorm", shape, activation="silu", channels_last=channels_last)


UNEVEN = [
    (320, 104, 152),
    (640, 52, 76),
    (320, 26, 38),
    (1280, 26, 38),
    (640, 13, 19),
    (1280, 13, 19),
    (2560, 13, 19),
    (1280, 7, 9),
    (128, 832, 1216),
]
VIDEO = [(128, 17, 256, 256), (512, 5, 60, 90), (320, 16, 32, 32)]
IMAGES = [
    image(batch, *shape, channels_last=last)
    for shape in [*((c, side, side) for c, side in UNET_SHAPES + VAE_SHAPES), *UNEVEN, *VIDEO]
    for batch in (1, 2, 3, 4, 5, 8, 16, 32)
    for last in (False, True)
]
ROWS = [
    Workload(kind, (n, w))
    for kind in ("layernorm", "rmsnorm")
    for w in ROW_WIDTHS
    for n in (4096, 5000, 16384, 65536)
]


def assert_meets_counted_targets(workload, launches):
    ratio = sum(moved for _, _, moved in launches) / workload.floor_bytes()
    if workload.kind == "groupnorm":
        on_chip = any(name == "group_forward" for name, *_ in launches)
    else:
        on_chip = workload.shape[-1] <= 8192
    assert ratio <= (1.15 if on_chip else 1.70), workload  # five passes or eight, and the partial sums
    is_large = math.prod(workload.shape[1:]) * 2 >= 32 << 20
    assert len(launches) <= (3 if on_chip else 6 if is_large else 4) + workload.added, workload


def test_bytes_launches_and_programs_over_all_production_shapes(uninterpreted):
    for workload, launches in zip(
        IMAGES + ROWS, uninterpreted(compiled_work.counts, IMAGES + ROWS), strict=True
    ):
        assert launches
        assert_meets_counted_targets(workload, launches)


def test_a_time_embedding_costs_no_pass(uninterpreted):
    on_chip, split = (image(8, 1280, side, side).but(added=True) for side in (8, 64))
    for workload, passes in ((on_chip, 5), (split, 8)):
        (launches,) = uninterpreted(compiled_work.counts, [workload])
        assert sum(moved for *_, moved in launches) / (2 * math.prod(workload.shape)) < passes + 0.3


def test_a_second_pass_asks_l2_to_evict_first_unless_tuned_off(uninterpreted):
    hinted = [uninterpreted(compiled_work.kernels_that_evict, image(1, 64, 256, 256), on) for on in (1, 0)]
    assert hinted == [["group_apply", "group_input_gradient"], []]


def assert_clean(inspection, activation_bits, code_bits=None):
    assert not inspection.torch_operators
    assert 1 <= inspection.count("forward") <= 3 and 1 <= inspection.count("backward") <= 3
    for launch in inspection.launches:
        code = launch.code
        assert (code.spill_bytes, code.fp64_instructions, code.atomics) == (0, 0, 0), launch
        assert code.registers > 0
        if launch.occupancy and launch.kernel in LOOPS:  # whose grid is sized by its occupancy
            assert launch.occupancy >= launch.planned_occupancy, launch
        if not launch.kernel.startswith("merge"):
            assert code.access_bits in ([activation_bits], [code_bits, activation_bits]), launch


SPREAD = [
    image(8, 320, 64, 64),
    image(8, 1280, 32, 32).but(added=True),
    image(2, 320, 26, 38),  # its groups are aligned, but not its channels
    *long(
        *(image(8, *shape).but(added=True) for shape in ((320, 64, 64), (640, 64, 64), (960, 64, 64))),
        *(image(8, channels, 16, 16, channels_last=True) for channels in (640, 1280, 1920, 2560)),
        *(image(8, channels, 32, 32) for channels in (960, 1920)),
        image(4, 640, 16, 16),
        image(8, 320, 32, 32),
        image(8, 2560, 8, 8),
        image(8, 2560, 8, 8, channels_last=True),
        image(4, 320, 104, 152, channels_last=True),
        image(1, 128, 512, 512),
        image(1, 128, 17, 256, 256, channels_last=True),
        image(2, 320, 20, 30),  # a multiple of 8 positions, but not of 16
        image(8, 1280, 13, 19),
        image(8, 2560, 13, 19),
        *(Workload("layernorm", (4096, width)) for width in (96, 320, 1280, 4096, 8192, 16384)),
        *(Workload("rmsnorm", (16384, width)) for width in (768, 8192)),
    ),
]


@pytest.mark.parametrize("workload", SPREAD, ids=str)
def test_machine_code_on_an_h100(workload, uninterpreted):
    inspection = uninterpreted(inspect_workload, workload)
    assert_clean(inspection, 128)
    assert_meets_counted_targets(workload, [(n.kernel, n.programs, n.bytes) for n in inspection.launches])


@pytest.mark.both_stacks("each ptxas hands out registers in its own way")
def test_the_fullest_tile_does_not_spill(uninterpreted):
    assert_clean(uninterpreted(inspect_workload, image(8, 2560, 8, 16).but(added=True)), 128)


def test_groups_that_are_not_aligned_do_not_spill(uninterpreted):
    assert_clean(uninterpreted(inspect_workload, image(8, 640, 19, 19)), 16)


# Between them: every kernel, and every branch on a constant in each prologue and epilogue.
VARIANTS = [
    (image(8, 640, 8, 16).but(activation="gelu", dtype=FP32, autocast=FP16), {}),
    (
        image(8, 1280, 8, 8, channels_last=True).but(activation=None),
        {"save_format": "int8", "scale_rounding": "down"},
    ),
    (image(8, 640, 26, 38), {"save_format": "fp8", "scale_dtype": "float16"}),
    (image(8, 1280, 7, 9), {}),
    (image(8, 320, 64, 64, channels_last=True).but(activation="relu", dtype=FP16, weight_dtype=FP16), {}),
    (
        Workload("layernorm", (4096, 8192)),
        {"save_format": "int8", "scale_rounding": "none", "scale_dtype": "float32"},
    ),
    (Workload("layernorm", (4096, 768), dtype=FP32, autocast=BF16), {}),
    (Workload("rmsnorm", (64, 32768), weight_dtype=BF16), {}),
    (
        Workload(
            "layernorm", (4, 1024, 320), activation="gelu_tanh", affine=False, modulated=True, residual=True
        ),
        {},
    ),
    (Workload("rmsnorm", (2, 96, 64, 64), activation="mish", channels_first=True), {}),
    (Workload("groupnorm", (2, 32, 32, 32), activation="leaky_relu"), {"save_format": "fp8"}),
]


@pytest.mark.long_if("32768|26x38|7x9")
@pytest.mark.each_value_once
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize(("workload", "options"), VARIANTS, ids=lambda value: str(value or ""))
def test_every_variant_compiles_cleanly(workload, options, target, uninterpreted):
    if target in ("sm_100", "gfx942") and TRITON_VERSION < (3, 6):
        pytest.skip("a target of the current stack")
    assert_clean(uninterpreted(inspect_workload, workload, target, **options), 128, 64 if options else None)


@pytest.mark.parametrize(
    "workload", [Workload("rmsnorm", (4096, 768)), *long(image(8, 320, 64, 64, channels_last=True))], ids=str
)
def test_rebuilding_from_8_bits_is_one_clean_launch(workload, uninterpreted):
    inspection = uninterpreted(inspect_workload, workload, save_format="int8", recompute_output=True)
    (rebuild,) = [launch for launch in inspection.launches if launch.phase == "rebuild"]
    assert rebuild.code.access_bits == [64, 128] and not any(n.code.spill_bytes for n in inspection.launches)
    assert rebuild.bytes / math.prod(workload.shape) < 3.1


@pytest.mark.both_stacks("Triton 3.3 has another compiler")
@pytest.mark.parametrize(
    "workload",
    [
        Workload("rmsnorm", (64, 768), dtype=FP32),
        image(8, 1280, 8, 8, channels_last=True),
        *long(Workload("layernorm", (64, 4096)), image(8, 1280, 7, 9)),
    ],
    ids=str,
)
def test_what_is_kept_does_not_change_the_order_of_sums(workload, uninterpreted):
    """On a GPU, the thread layout decides it, and with it the last bit of the output."""
    half, int8 = (
        uninterpreted(compiled_work.statistics_layouts, workload, kept) for kept in ("half", "int8")
    )
    assert half == int8


def adaln(*shape):
    return Workload("layernorm", shape, affine=False, modulated=True)


def gated(*shape, **more):
    return Workload("rmsnorm", shape, gate="silu", **more)


def per_token(width):
    return adaln(1, 8192, width).but(per_token=True)


def video(channels, *shape, channels_last=False):
    return Workload("rmsnorm", (1, channels, *shape), 1, "silu", channels_last, channels_first=True)


@pytest.mark.parametrize(
    ("workload", "most_bytes"),
    [
        (adaln(4, 1024, 1152), 1.10),
        (Workload("layernorm", (4096, 768), residual=True), 1.10),
        (video(96, 4, 120, 208), 1.15),
        (gated(2, 4096, 8, 512, gate_first=True, row_groups=True), 1.15),
        *long(
            *((gated(4, 16384, width), 1.15) for width in (128, 4096)),
            *((gated(1, 8192, width, gate_first=True), 1.15) for width in (1536, 5120, 8192)),
            *((per_token(width), 1.15) for width in (1536, 3072, 5120)),
            *((adaln(*shape), 1.10) for shape in ((1, 4096, 3072), (32, 1024, 5120))),
            (Workload("rmsnorm", (4096, 8192), residual=True), 1.10),
            *((video(channels, 4, 120, 208), 1.15) for channels in (128, 512)),
            (video(192, 256, 256, channels_last=True), 1.15),
        ),
    ],
    ids=str,
)
def test_fused_row_norms(workload, most_bytes, uninterpreted):
    inspection = uninterpreted(inspect_workload, workload)
    assert_clean(inspection, 128)
    assert inspection.bytes_over_floor <= most_bytes


@pytest.mark.parametrize(
    "plain",
    [image(8, 320, 64, 64), Workload("layernorm", (4, 256, 320)), *long(image(8, 1280, 8, 8))],
    ids=str,
)
def test_a_scale_and_shift_for_each_sample_cost_no_launch(plain, uninterpreted):
    found, expected = (uninterpreted(inspect_workload, w) for w in (plain.but(modulated=True), plain))
    assert_clean(found, 128)
    assert [n.kernel for n in found.launches] == [n.kernel for n in expected.launches]
    assert found.bytes_over_floor < expected.bytes_over_floor + 0.05


# Each fused form, at the widths that fill a program's registers and shared memory most.
EVERY_STEP = Workload(
    "layernorm", (4, 1024, 320), 1, "silu", False, FP32, FP32, FP16, modulated=True, residual=True
)
FUSED_FORMS = [
    Workload("layernorm", (4096, 768), activation="gelu"),
    Workload("layernorm", (4096, 8192), activation="gelu"),
    EVERY_STEP,
    *long(
        *(Workload("layernorm", (4096, width), activation="gelu") for width in (96, 1280, 5120, 16384)),
        *(EVERY_STEP.but(shape=(4, 1024, width)) for width in (3072, 8192)),
        *(adaln(4, 1024, width) for width in (1152, 5120)),
        *(gated(1, 4096, 8192, gate_first=first) for first in (False, True)),
        per_token(5120).but(affine=True, dtype=FP32),
        *(Workload("rmsnorm", (4096, width), residual=True) for width in (768, 4096)),
        *(video(channels, 64, 64).but(kind="layernorm", dtype=FP16) for channels in (96, 640, 2048)),
        image(8, 320, 32, 32).but(modulated=True, dtype=FP32),
        image(8, 2560, 8, 8, channels_last=True),
        *(image(8, 320, 64, 64, channels_last=last).but(added=True) for last in (False, True)),
        image(8, 1280, 16, 16, channels_last=True).but(added=True),
    ),
]


@pytest.mark.each_value_once
@pytest.mark.parametrize("target", ["sm_86", "sm_120", "sm_75"])
@pytest.mark.parametrize("workload", FUSED_FORMS, ids=str)
def test_every_fused_form_fits_the_smallest_gpus(workload, target, uninterpreted):
    launches = uninterpreted(inspect_workload, workload, target).launches
    assert len(launches) >= 2 and all(n.occupancy >= 1 for n in launches)
    # A kernel that would spill gets more registers, as one in fp32 does on sm_120.
    assert all(2 * n.occupancy >= n.planned_occupancy for n in launches if n.kernel in LOOPS)
