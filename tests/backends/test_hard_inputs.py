"""Kinds of input that have broken fused norms elsewhere."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from helpers import executed_work, large_inputs
from helpers.launches import checking_every_launch, kernels_run
from helpers.models import DEVICE
from helpers.results import assert_accurate, assert_identical, run
from normsurgery import backends
from normsurgery.backends.on_triton.launch import recording
from normsurgery.kernel_tools.accuracy import reference, relative_error
from normsurgery.kernel_tools.workloads import Tensors, Workload, with_gradients
from normsurgery.spec import Saved

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GROUP = Workload("groupnorm", (4, 16, 6, 6), 4)
SPLIT = Workload("groupnorm", (2, 16, 32, 44), 1)
SPLIT_LAST = Workload("groupnorm", (2, 24, 20, 20), 1, channels_last=True)
LAYER, RMS = Workload("layernorm", (24, 200)), Workload("rmsnorm", (24, 200))
SMALL = [GROUP, LAYER, RMS]
EVERY_PATH = [*SMALL, GROUP.but(channels_last=True), SPLIT, SPLIT_LAST, Workload("layernorm", (2, 20600))]
every_path = pytest.mark.parametrize("workload", EVERY_PATH, ids=str)
small = pytest.mark.parametrize("workload", SMALL, ids=str)


@pytest.fixture(autouse=True)
def _no_false_alarm():
    """The self-check sees each of these inputs, and would raise."""
    with checking_every_launch():
        yield


@pytest.mark.long_if("triton.*20600")
@every_path
def test_cancellation(workload, backend):
    workload = workload.but(dtype=FP32)
    assert_accurate(workload, workload.random_tensors(DEVICE, mean=100, std=0.01), backend=backend)


@pytest.mark.parametrize("workload", [GROUP, LAYER], ids=str)
def test_the_mean_of_equal_fp32_values_is_that_value(workload, backend):
    """Their sum is rounded, so a first estimate of the mean is off, and eps would not hide it."""
    tensors = workload.but(dtype=FP32).random_tensors(DEVICE)
    by_sample = 1000 + torch.rand(len(tensors.x), *[1] * (tensors.x.dim() - 1), device=DEVICE)
    tensors = tensors._replace(x=by_sample.expand_as(tensors.x), bias=None)
    y = workload.ours(tensors, backend=backend)
    if (backend, workload, DEVICE) == ("torch", GROUP, "cpu"):  # it is stock's operator, with stock's error
        y = y - torch.group_norm(tensors.x.contiguous(), 4, tensors.weight, eps=workload.eps)
    assert y.abs().max() < 1e-4


@pytest.mark.each_value_once
@every_path
def test_squares_that_overflow_fp16(workload, backend):
    workload = workload.but(dtype=FP16)
    assert_accurate(workload, workload.random_tensors(DEVICE, mean=3000, std=5000), backend=backend)


@small
def test_fp32_values_beyond_fp16_under_fp16_autocast(workload, backend):
    workload = workload.but(dtype=FP32, autocast=FP16)
    assert_accurate(workload, workload.random_tensors(DEVICE, mean=70_000, std=2000), backend=backend)


@pytest.mark.parametrize(
    "workload", [Workload("layernorm", (1, 10)), Workload("groupnorm", (1, 10), 2)], ids=str
)
def test_eps_that_underflows_fp16(workload, backend):
    workload = workload.but(dtype=FP16, weight_dtype=FP16, eps=1e-12)
    tensors = workload.random_tensors(DEVICE, mean=0, std=0)
    assert torch.equal(workload.ours(tensors, backend=backend)[0], tensors.bias)


@pytest.mark.parametrize(
    "workload", [LAYER.but(shape=(50, 3)), RMS.but(shape=(50, 3)), GROUP.but(shape=(9, 12, 3))], ids=str
)
def test_padding_lanes_are_not_counted(workload, backend):
    assert_accurate(workload, workload.random_tensors(DEVICE, mean=10), backend=backend)


@pytest.mark.long_if("(wide_rows|long_sums.*)-triton")
@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize(
    "check",
    [large_inputs.long_sums_of_16_bit_values, large_inputs.more_than_65535_rows, large_inputs.wide_rows],
)
def test_large_inputs(check, name, uninterpreted):
    """They would take the interpreter minutes, so off a GPU the kernels run on the PTX machine."""
    if name == "triton" and DEVICE == "cpu":
        assert uninterpreted(executed_work.launches_of, check, name)
        return
    with kernels_run() as launched:
        check(name)
    assert bool(launched) == (name == "triton")


@pytest.mark.parametrize("autocast", [None, BF16])
@small
def test_a_weight_of_zero(workload, autocast, backend):
    workload = workload.but(dtype=FP32, autocast=autocast)
    tensors = workload.random_tensors(DEVICE)
    tensors.weight.detach()[1] = 0
    assert_accurate(workload, tensors, backend=backend)


@pytest.mark.parametrize(
    "workload",
    [
        *(GROUP.but(shape=(3, 12, 5, 4, 3)[:rank]) for rank in (2, 3, 4, 5)),
        GROUP.but(shape=(3, 12, 5, 4, 3), channels_last=True),
        GROUP.but(shape=(2, 1, 7), groups=1),
        LAYER.but(shape=(3, 4, 5, 6), row_dims=3),
        RMS.but(shape=(5, 6), row_dims=2),
        LAYER.but(shape=(7,)),
    ],
    ids=str,
)
def test_any_rank(workload, backend):
    assert_accurate(workload, backend=backend)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("workload", [GROUP, SPLIT_LAST], ids=str)
def test_dy_in_the_other_layout(workload, channels_last, backend):
    workload = workload.but(channels_last=channels_last)
    tensors = workload.random_tensors(DEVICE)
    tensors = tensors._replace(dy=workload.but(channels_last=not channels_last).random_tensors(DEVICE).dy)
    y, dx, *_ = assert_accurate(workload, tensors, backend=backend)
    assert y.stride() == dx.stride() == tensors.x.stride()


@small
def test_stride_zero_dy(workload, backend):
    tensors = workload.random_tensors(DEVICE)
    assert_accurate(
        workload, tensors._replace(dy=tensors.dy.new_ones(()).expand(workload.shape)), backend=backend
    )


def test_channels_last_is_read_in_place(kernels):
    tensors = SPLIT_LAST.random_tensors(DEVICE)
    with recording() as launches:
        run(SPLIT_LAST, tensors, backend="triton")
    assert launches[0].operands["x_ptr"].data_ptr() == tensors.x.data_ptr()
    assert launches[-1].operands["dy_ptr"].data_ptr() == tensors.dy.data_ptr()


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (3, 0, 1, 2)])
def test_ambiguous_strides(order, backend):
    workload = GROUP.but(shape=(8, 8, 1, 1), groups=2)
    x = torch.randn(8, 1, 1, 8, device=DEVICE).bfloat16().permute(order).requires_grad_()
    assert_accurate(workload, workload.random_tensors(DEVICE)._replace(x=x), backend=backend)


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize(
    "workload",
    [
        LAYER.but(shape=(3, 0, 2520)),
        RMS.but(shape=(0, 8)),
        GROUP.but(shape=(0, 8, 4, 4)),
        GROUP.but(shape=(2, 8, 0)),
    ],
    ids=str,
)
def test_empty(workload, name):
    with kernels_run() as launched:
        y, dx, *parameters = run(workload, workload.random_tensors(DEVICE), backend=name)
    assert y.shape == dx.shape == workload.shape and y.dtype == BF16
    assert all(g.numel() and not g.any() for g in parameters) and not launched


@pytest.mark.parametrize(
    "missing", ["bias", "affine", "weight gradient", "input gradient", "parameter gradients"]
)
@pytest.mark.parametrize(
    "workload", [GROUP.but(activation="silu"), SPLIT, LAYER, LAYER.but(shape=(2, 9000))], ids=str
)
def test_missing_parameters_and_gradients_cost_nothing(workload, missing, backend):
    x, weight, bias, dy = tensors = workload.random_tensors(DEVICE)
    x.requires_grad_(missing != "input gradient")
    weight.requires_grad_(missing not in ("weight gradient", "parameter gradients"))
    bias.requires_grad_(missing != "parameter gradients")
    tensors = tensors._make(
        (x, None if missing == "affine" else weight, None if missing in ("bias", "affine") else bias, dy)
    )
    with recording() as launches:
        assert_accurate(workload, tensors, backend=backend)
    written = {name for launch in launches for name in launch.operands} & {"dx_ptr", "dw_ptr", "db_ptr"}
    assert len(written) == (len(tensors.leaves()) if backend == "triton" else 0)


@small
def test_shared_dy_is_unchanged(workload, backend):
    tensors = workload.but(dtype=FP32).random_tensors(DEVICE)
    other, before = torch.zeros_like(tensors.x, requires_grad=True), tensors.dy.clone()
    (workload.ours(tensors, backend=backend) + other * 1).backward(tensors.dy)
    assert torch.equal(other.grad, before) and torch.equal(tensors.dy, before)


@pytest.mark.parametrize("autocast", [None, BF16])
@small
def test_in_place_follower(workload, autocast, backend):
    workload = workload.but(dtype=FP32, autocast=autocast)
    tensors = workload.random_tensors(DEVICE)
    in_place = with_gradients(workload.ours(tensors, backend=backend).relu_(), tensors)
    assert_identical(in_place, with_gradients(workload.ours(tensors, backend=backend).relu(), tensors))


@contextlib.contextmanager
def only_last_programs(count):
    """Makes the interpreter run just the last `count` programs of a grid, and of its mirror image."""
    from triton.runtime import interpreter

    stock = interpreter.GridExecutor.__call__
    builder = interpreter.interpreter_builder

    def call(self, *args, **kwargs):
        (programs,), self.grid = self.grid, (count,)
        first = 0 if self.fn.__name__ == "group_apply" else programs - count
        set_dim, set_index = builder.set_grid_dim, builder.set_grid_idx
        with (
            mock.patch.object(builder, "set_grid_dim", lambda *_: set_dim(programs, 1, 1)),
            mock.patch.object(builder, "set_grid_idx", lambda x, y, z: set_index(first + x, y, z)),
        ):
            return stock(self, *args, **kwargs)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", call),
        mock.patch.dict(os.environ, NORMSURGERY_SELF_CHECK="0"),  # most of the output stays unset
    ):
        yield


@pytest.mark.parametrize(
    "workload", [LAYER.but(shape=(2**23 + 16, 256)), GROUP.but(shape=(70_000, 32, 1000), groups=4)], ids=str
)
def test_offsets_beyond_32_bits_and_grids_beyond_65535(workload, kernels):
    """Only the end of the tensor is ever touched, so off a GPU it takes no memory."""
    tensors, tail = (
        workload.empty_tensors(DEVICE),
        workload.but(shape=(8 if workload.kind == "layernorm" else 1, *workload.shape[1:])),
    )
    values = tail.random_tensors(DEVICE)
    with torch.no_grad(), only_last_programs(4):
        tensors.x[-len(values.x) :] = values.x
        y = workload.ours(values._replace(x=tensors.x), backend="triton")[-len(values.x) :]
    assert tensors.x.numel() > 2**31
    assert relative_error(y, reference(tail, values, torch.float64)[0]) < 4e-3


@pytest.mark.long
@pytest.mark.slow
def test_one_channels_last_sample_beyond_32_bits(kernels):
    workload = Workload("groupnorm", (1, 128, 16128, 1200), channels_last=True)
    x = workload.empty_tensors(DEVICE).x.detach()
    x[:, :, -1] = torch.randn(128, 1200)
    spec, source = (
        workload.spec(Tensors(x, None, None, None)),
        Saved(x, None, x.new_zeros(32).float(), x.new_full((32,), 2).float()),
    )
    with only_last_programs(2):
        y, _ = backends.choose("triton", spec, x.device).apply(source)
    assert torch.equal(y[:, :, -1], 2 * x[:, :, -1])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_input_on_another_gpu_and_stream(kernels):
    with torch.cuda.stream(torch.cuda.Stream(1)), torch.cuda.device(0):
        y, *_ = assert_accurate(SPLIT, SPLIT.random_tensors("cuda:1"), backend="triton")
    assert y.device.index == 1


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["x", "dy"])
@pytest.mark.parametrize("workload", [*SMALL, GROUP.but(activation="silu"), SPLIT_LAST], ids=str)
def test_overflow_reaches_the_gradients(workload, where, value, backend):
    workload = workload.but(dtype=FP16)
    tensors = workload.random_tensors(DEVICE)
    getattr(tensors, where).detach()[(1,) * len(workload.shape)] = value
    _, dx, dw, *_ = run(workload, tensors, backend=backend)
    assert not dx[1].isfinite().all() and not dw.isfinite().all()
    assert dx[0].isfinite().all()
