"""`save_format`: the codes and scales themselves, and what they do to gradients."""

import pytest
import torch
from torch import nn

from helpers.models import DEVICE, autocast, small_images, small_net
from helpers.results import assert_accurate, run
from normsurgery import apply_low_precision_norm, backends, functional, recomputing
from normsurgery.backends.on_torch.pieces import ALL
from normsurgery.backends.on_torch.storage import Normalised
from normsurgery.core.arguments import checked
from normsurgery.kernel_tools.accuracy import reference, relative_error
from normsurgery.kernel_tools.workloads import Consumer, Workload, kept_by
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Inputs, Parameters, Saved
from normsurgery.tools.memory import live_bytes

FP32 = torch.float32
LARGEST_CODE = {"int8": 127.0, "fp8": 448.0}
formats = pytest.mark.parametrize("save_format", ["int8", "fp8"])
scale_dtypes = pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, FP32], ids=str)
PATHS = [
    Workload("groupnorm", (2, 16, 26, 38), 4, "silu"),
    Workload("groupnorm", (4, 40, 8, 8), 4, channels_last=True),
    Workload("groupnorm", (1, 16, 50, 50), 1, "gelu"),
    Workload("groupnorm", (1, 72, 13, 23), 2, channels_last=True),
    Workload("layernorm", (40, 96)),
    Workload("rmsnorm", (12, 1000), dtype=FP32, autocast=torch.float16),
    Workload("layernorm", (2, 20500), dtype=FP32),
]


def stored(blocks, backend, save_format, rounding="up", scale_dtype=torch.bfloat16):
    """Codes, scales and values read back, for rows of 32 taken as already normalised."""
    x = blocks.to(DEVICE, FP32)[None]
    options = ComputeOptions(save_format=save_format, scale_rounding=rounding, scale_dtype=scale_dtype)
    spec = checked(Call("groupnorm", 1, 0.0), Inputs(x.detach().requires_grad_()), Parameters(), options)
    stages = backends.choose(backend, spec, x.device)
    _, saved = stages.apply(Saved(x, None, x.new_zeros(1), x.new_ones(1)))
    values = stages.rebuild(saved)
    torch.testing.assert_close(
        values, Normalised(spec, saved, False)[ALL, ALL, ALL], rtol=0, atol=0, equal_nan=True
    )
    assert saved.scales.dtype == scale_dtype
    return saved.values[0].cpu(), saved.scales[0].float().cpu(), values[0].cpu()


def blocks_of_many_sizes():
    return torch.randn(200, 32) * torch.logspace(-3, 3, 200)[:, None]


@scale_dtypes
@formats
def test_rounding_up_never_clips_and_rounding_down_saturates(save_format, scale_dtype, backend):
    blocks, largest = blocks_of_many_sizes(), LARGEST_CODE[save_format]
    absmax = blocks.abs().amax(1, keepdim=True)
    _, up, _ = stored(blocks, backend, save_format, "up", scale_dtype)
    _, down, saturated = stored(blocks, backend, save_format, "down", scale_dtype)
    assert (torch.frexp(up).mantissa == 0.5).all() and torch.equal(up, 2 * down)
    assert (down * largest < absmax).all() and (absmax <= up * largest).all()
    assert torch.equal(saturated.abs().amax(1, keepdim=True), down * largest)


@pytest.mark.parametrize("rounding", ["up", "down"])
@formats
def test_an_exact_power_of_two_stays(save_format, rounding, backend):
    powers = 2.0 ** torch.arange(-20, 8)[:, None]
    exact = LARGEST_CODE[save_format] * powers
    for absmax, moves in (
        (exact, {}),
        (exact * (1 + 2**-21), {"up": 2}),
        (exact * (1 - 2**-21), {"down": 0.5}),
    ):
        assert torch.equal(
            stored(-absmax.expand(-1, 32).contiguous(), backend, save_format, rounding)[1],
            powers * moves.get(rounding, 1),
        )


@scale_dtypes
@formats
def test_codes_come_from_the_scale_as_stored(save_format, scale_dtype, backend):
    blocks, largest = torch.randn(200, 32), LARGEST_CODE[save_format]
    codes, scales, _ = stored(blocks, backend, save_format, "none", scale_dtype)
    torch.testing.assert_close(
        scales, blocks.abs().amax(1, keepdim=True) / largest, rtol=torch.finfo(scale_dtype).eps, atol=0
    )
    scaled = (blocks / scales).clamp(-largest, largest)
    expected = (
        scaled.round().to(torch.int8)
        if save_format == "int8"
        else scaled.to(torch.float8_e4m3fn).view(torch.uint8)
    )
    assert (codes != expected).float().mean() < 1e-3  # ties aside


def test_fp8_matches_torchs_cast_at_every_value_and_tie(backend):
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    blocks = torch.cat([values, -values])[:, None].repeat(1, 32)
    blocks[:, 0] = 448  # a scale of 1
    codes, _, read = stored(blocks, backend, "fp8")
    assert torch.equal(codes, blocks.to(torch.float8_e4m3fn).view(torch.uint8))
    assert torch.equal(read, blocks.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("rounding", ["up", "down", "none"])
@scale_dtypes
@formats
def test_zero_subnormal_inf_and_nan_blocks(save_format, scale_dtype, rounding, backend):
    blocks = torch.rand(6, 32)
    blocks[0], blocks[1], blocks[2, 5], blocks[3, 5], blocks[4, 5] = (
        0,
        1e-41,
        torch.inf,
        -torch.inf,
        torch.nan,
    )
    _, scales, read = stored(blocks, backend, save_format, rounding, scale_dtype)
    assert (scales[:2] > 0).all() and not read[0].any() and (read[1].abs() < 1e-39).all()
    assert read[2:5].isnan().all() and read[5].isfinite().all()


@pytest.mark.long_if("triton.*20500")
@formats
@pytest.mark.parametrize("workload", PATHS, ids=str)
def test_every_path_keeps_the_output_to_the_bit(workload, save_format, backend):
    tensors = workload.random_tensors(DEVICE)
    y, *_ = assert_accurate(workload, tensors, backend=backend, save_format=save_format)
    assert torch.equal(y, workload.ours(tensors, backend=backend))


@pytest.mark.parametrize("workload", PATHS[:6], ids=str)
def test_at_most_8_and_a_half_bits_per_element(workload, backend):
    tensors = workload.random_tensors(DEVICE)
    y, alive = live_bytes(
        lambda: workload.ours(tensors._replace(x=tensors.x * 2), backend=backend, save_format="int8")
    )
    rstd = y.grad_fn.saved_tensors[3]
    anchor = tensors.x.itemsize  # one element, which is counted although its storage is freed at once
    assert 8 < 8 * (alive - y.nbytes - rstd.nbytes - anchor) / y.numel() <= 8.5


@pytest.mark.parametrize("rounding", ["up", "none"])
@pytest.mark.parametrize(
    "workload",
    [
        Workload("groupnorm", (2, 256, 8, 8), 8),
        Workload("layernorm", (64, 768)),
        Workload("rmsnorm", (64, 768)),
    ],
    ids=str,
)
def test_int8_on_gaussian_input(workload, rounding, backend):
    tensors = workload.random_tensors(DEVICE, mean=0)
    found = run(workload, tensors, backend=backend, save_format="int8", scale_rounding=rounding)
    _, dx, dw, *_ = map(relative_error, found, reference(workload, tensors, torch.float64))
    assert dx < 0.01 and 0.002 < dw < 0.015


RELUS = [
    Workload("groupnorm", (2, 8, 8, 16), 2, "relu", dtype=FP32),
    Workload("groupnorm", (1, 8, 8, 19), 1, "leaky_relu", dtype=FP32, modulated=True),  # snapped lines
    Workload("layernorm", (2, 16, 64), activation="leaky_relu", dtype=FP32, modulated=True),
]


@formats
@pytest.mark.parametrize("rounding", ["up", "none"])
@pytest.mark.parametrize("workload", RELUS, ids=str)
def test_codes_keep_the_mask_of_a_relu(workload, rounding, save_format, backend):
    tensors = workload.random_tensors(DEVICE)
    tensors.weight.detach()[1:3] = torch.tensor([0.0, -1.0])
    options = {"backend": backend, "save_format": save_format, "scale_rounding": rounding}
    with recomputing():
        y = workload.ours(tensors, recompute_output=True, **options)
        (rebuilt,) = kept_by(Consumer.apply(y))
    assert torch.equal(rebuilt > 0, y > 0) and not torch.equal(rebuilt, y)
    assert torch.equal(y, workload.ours(tensors, backend=backend))
    dx = run(workload, tensors, **options)[1]
    assert relative_error(dx, reference(workload, tensors, torch.float64)[1]) < 0.01


@formats
@pytest.mark.parametrize("rounding", ["up", "none"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_mask_that_turns_at_the_largest_value_of_a_block(sign, rounding, save_format, backend):
    """Each channel's threshold lies just inside its largest value, which may need a code beyond the nearest."""
    x = (
        sign
        * torch.linspace(0.9, 1.1, 64, device=DEVICE)[:, None]
        * torch.linspace(0, 1, 32, device=DEVICE) ** 4
    )
    x, weight = x[None].requires_grad_(), torch.full((64,), float(sign), device=DEVICE)
    bias = -0.9999 * nn.functional.group_norm(x.detach(), 1)[0].abs().amax(1)
    options = {"backend": backend, "save_format": save_format, "scale_rounding": rounding}
    with recomputing():
        y = functional.group_norm(x, 1, weight, bias, activation="relu", recompute_output=True, **options)
        (rebuilt,) = kept_by(Consumer.apply(y))
    assert (y > 0).sum() == 64 and torch.equal(rebuilt > 0, y > 0) and not torch.equal(rebuilt, y)


def test_lines_too_short_for_scales_keep_16_bits(backend):
    workload = Workload("groupnorm", (4, 32), 4)
    y = workload.ours(workload.random_tensors(DEVICE), backend=backend, save_format="int8")
    assert y.grad_fn.saved_tensors[0].dtype == torch.bfloat16


@pytest.mark.parametrize("save_format", ["half", "int8", "fp8"])
@pytest.mark.parametrize(
    ("scale", "size", "skips"), [(2.0**8, 1, False), (2.0**40, 1, True), (2.0**8, 1e6, True)]
)
def test_grad_scaler_skips_exactly_the_steps_that_overflow(scale, size, skips, save_format, backend):
    model = apply_low_precision_norm(
        small_net(), backend=backend, save_format=save_format, scale_dtype="float16"
    )
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(DEVICE, scale)
    before = nn.utils.parameters_to_vector(model.parameters())
    with autocast(torch.float16):
        loss = model(small_images() * size).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (
        torch.equal(before, nn.utils.parameters_to_vector(model.parameters()))
        == skips
        == (scaler.get_scale() < scale)
    )
