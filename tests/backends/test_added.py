"""`group_norm(x, add=t)`, and the fusion of `h + t` before a GroupNorm."""

import copy

import pytest
import torch
from torch import nn

from helpers.launches import checking_every_launch, dtypes_of
from helpers.models import DEVICE, randomised, step
from helpers.results import assert_accurate, assert_same
from normsurgery import apply_low_precision_norm, compile_options, functional, summary
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.plans import Chip, Tuning
from normsurgery.backends.settings import override
from normsurgery.kernel_tools.workloads import Workload

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALL = Workload("groupnorm", (3, 16, 6, 8), 4, "silu", added=True)
LOOPING = {"chip": Chip(sms=2), "tuning": Tuning(resident_elements=5120)}
OPTIONS = [{}, {"recompute_output": True}, {"recompute_output": True, "save_format": "int8"}]


@pytest.mark.slow
@pytest.mark.each_value_once
@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize("dtypes", [(BF16, None), (FP32, None), (FP32, FP16)], ids=str)
@pytest.mark.parametrize(
    ("workload", "planned"),
    [
        (SMALL, {}),
        (SMALL.but(channels_last=True, modulated=True), {}),
        (SMALL.but(shape=(2, 16, 5, 14)), {}),  # its lines are snapped
        (SMALL.but(shape=(2, 8, 40, 50), groups=1), LOOPING),
        (SMALL.but(shape=(1, 8, 37, 41), groups=1), LOOPING),
        (
            SMALL.but(shape=(2, 24, 20, 20), groups=1, channels_last=True),
            {"tuning": Tuning(merge_launch_bytes=0)},
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, Workload) else "",
)
def test_every_path_agrees_with_float64_and_with_the_torch_backend(workload, planned, dtypes, save_format):
    workload = workload.but(dtype=dtypes[0], autocast=dtypes[1])
    with override(**planned), checking_every_launch() as verdicts, dtypes_of("add_ptr") as added:
        assert_accurate(workload, backend="triton", save_format=save_format)
    assert added and len(verdicts) == 2


@pytest.mark.parametrize("shape", [(3, 16, 6, 8), (1, 16, 40, 50)], ids=str)
def test_only_what_is_added_needs_a_gradient(shape, backend):
    workload = SMALL.but(shape=shape, groups=1)
    tensors = workload.random_tensors(DEVICE)
    for tensor in (tensors.x, tensors.weight, tensors.bias):
        tensor.requires_grad_(False)
    assert len(assert_accurate(workload, tensors, backend=backend)) == 2


@pytest.mark.parametrize("shape", [(3, 16), (1, 16), (3, 16, 1, 1), (1, 16, 1, 1)], ids=str)
@pytest.mark.parametrize("options", [{}, {"save_format": "int8"}], ids=str)
def test_second_derivatives_for_each_shape_of_it(shape, options, backend):
    x, t = (torch.randn(size, device=DEVICE, requires_grad=True) for size in (SMALL.shape, shape))

    def derivatives(y):
        first = torch.autograd.grad((y * x.detach().cos()).sum(), (x, t), create_graph=True)
        return [y, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), (x, t))]

    found = derivatives(functional.group_norm(x, 4, activation="silu", add=t, backend=backend, **options))
    expected = derivatives(nn.functional.silu(nn.functional.group_norm(x + t.view(-1, 16, 1, 1), 4)))
    for pair in zip(found, expected):
        assert_same(*([each] for each in pair), 0.03 if options else 1e-4)


def test_a_wider_one_widens_the_output_and_a_wrong_shape_is_refused():
    x = torch.randn(SMALL.shape, device=DEVICE, dtype=BF16)
    assert functional.group_norm(x, 4, add=torch.ones(3, 16, device=DEVICE), backend="triton").dtype is FP32
    with pytest.raises(ValueError, match="add must have one value for each sample and channel"):
        functional.group_norm(x, 4, add=x)


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.first, self.time = style, nn.Conv2d(3, 8, 1), nn.Linear(5, 8)
        self.norm, self.last = nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1)
        self.layers = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(0.0), nn.Conv2d(8, 8, 1))

    def forward(self, x, time):
        start, t = self.first(x), self.time(time)[..., None, None]
        if self.style == "ADM":
            h = start + t
            return self.layers(h)
        if self.style == "read again":
            h = start + t
            return self.last(self.norm(h)) + h
        if self.style == "a skip":
            return self.last(self.norm(start + start.flip(0)))
        h = start + t
        h = self.last(nn.functional.silu(self.norm(h)))
        if self.style == "terms change":
            start += 1
            t *= 2
        return h


def models_and_inputs(style, **options):
    stock = randomised(Block(style))
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton", **options)
    return model, stock, (torch.randn(2, 3, 6, 8, device=DEVICE), torch.randn(2, 5, device=DEVICE))


@pytest.mark.slow
@pytest.mark.each_value_once
@pytest.mark.parametrize("options", [*OPTIONS, {"output_dtype": "autocast"}], ids=str)
@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
@pytest.mark.parametrize("style", ["CompVis", "ADM", "terms change", "read again", "a skip"])
def test_surgery_fuses_a_sum_that_nothing_else_reads(style, dtype, options):
    model, stock, inputs = models_and_inputs(style, **options)
    is_fused = style not in ("read again", "a skip")
    for _ in range(3):
        with dtypes_of("add_ptr") as added:
            found = step(model, *inputs, dtype=dtype)
        assert bool(added) == is_fused
        assert_same(
            found, step(stock, *inputs, dtype=dtype), 0.03 if dtype or "save_format" in options else 1e-4
        )
    assert any("add" in entry.fused_with for entry in summary(model)) == is_fused


@pytest.mark.long_if("int8")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_is_fused_in_one_compiled_graph(options):
    model, stock, inputs = models_and_inputs("CompVis", **options)
    torch.compiler.reset()
    how = {"options": compile_options()} if "save_format" in options else {"backend": "aot_eager"}
    with dtypes_of("add_ptr") as added:
        found = step(torch.compile(model, fullgraph=True, **how), *inputs)
    assert added
    assert_same(found, step(stock, *inputs), 0.03 if "save_format" in options else 1e-4)


def test_an_export_has_stock_operators():
    model, stock, inputs = models_and_inputs("CompVis")
    with recording() as launches:
        exported = torch.export.export(model, inputs).module()
        assert torch.equal(exported(*inputs), stock(*inputs)) and not launches


def test_diffusers_resnet_block(kernels):
    resnet = pytest.importorskip("diffusers.models.resnet")
    stock = randomised(resnet.ResnetBlock2D(in_channels=8, out_channels=16, temb_channels=5, groups=4))
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
    inputs = torch.randn(2, 8, 6, 8, device=DEVICE), torch.randn(2, 5, device=DEVICE)
    assert_same(step(model, *inputs), step(stock, *inputs), 1e-4)
    assert summary(model)["norm2"].fused_with == ("add", "silu")
