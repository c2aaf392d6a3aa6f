"""The torch backend's C++ kernels. The `backend` fixture also gives them every test of a backend."""

import mmap
from ctypes import CDLL, addressof, c_char, c_void_p

import pytest
import torch
from torch._subclasses import FakeTensorMode

from helpers.results import assert_accurate, assert_identical, run
from normsurgery import functional
from normsurgery.backends.on_cpu import build, calls
from normsurgery.kernel_tools.accuracy import errors, reference, relative_error
from normsurgery.kernel_tools.workloads import Workload

pytestmark = pytest.mark.skipif(bool(build.why_not()), reason=build.why_not())

FP32, BOTH = torch.float32, ["forward", "backward"]
PLANAR = Workload("groupnorm", (3, 12, 37, 61), 3)
INTERLEAVED = PLANAR.but(shape=(3, 27, 37, 61), channels_last=True)
WIDE = INTERLEAVED.but(shape=(2, 1029, 5, 14))  # pixels this wide go four at a time
ROWS = Workload("layernorm", (200, 2513))
each_kernel = pytest.mark.parametrize(
    "workload", [PLANAR, INTERLEAVED, WIDE, ROWS, ROWS.but(kind="rmsnorm")], ids=str
)


@pytest.fixture
def ran(monkeypatch):
    """The pass of each run of a C++ kernel."""
    passes, real = [], calls.Kernel.run

    def noted(kernel, saved, **tensors):
        passes.append("forward" if "x" in tensors else "backward")
        real(kernel, saved, **tensors)

    monkeypatch.setattr(calls.Kernel, "run", noted)
    return passes


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@each_kernel
def test_several_chunks_spans_and_stripes_with_ragged_ends(workload, autocast, ran):
    workload = workload.but(dtype=FP32, autocast=autocast)
    assert_accurate(workload, workload.random_tensors("cpu", mean=100, std=0.01))
    assert ran == BOTH


@each_kernel
def test_the_number_of_threads_changes_no_bit(workload, ran):
    tensors, before, results = workload.random_tensors("cpu"), torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            results.append(run(workload, tensors))
    finally:
        torch.set_num_threads(before)
    assert_identical(*results)
    assert ran == 2 * BOTH


@pytest.mark.parametrize("workload", [PLANAR.but(shape=(2, 3, 2000)), ROWS.but(shape=(4, 2000))], ids=str)
def test_a_start_far_from_the_mean_costs_no_digits(workload, ran):
    """A chunk is first centred on its first eight values."""
    workload = workload.but(dtype=FP32)
    tensors = workload.random_tensors("cpu")
    tensors.x.detach()[..., :8] += 1000
    assert relative_error(run(workload, tensors)[0], reference(workload, tensors, torch.float64)[0]) < 3e-7
    assert ran == BOTH


def through_the_bias(values, activation=None, autocast=None):
    """A GroupNorm of zeros, whose activation sees each of `values` at two positions; and its gradient."""
    bias = values.clone().requires_grad_()
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        y = functional.group_norm(torch.zeros(1, len(values), 2), 1, None, bias, activation=activation)
    return y[0, :, 0], torch.autograd.grad(y[0, :, 0].sum(), bias)[0]


def test_bf16_rounds_as_torch_does_at_every_value_tie_and_nan(ran):
    upper, lower = torch.arange(-(2**15), 2**15) << 16, torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (upper[:, None] | lower).flatten().int().view(FP32)
    found, _ = through_the_bias(values, autocast=torch.bfloat16)
    torch.testing.assert_close(found, values.bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert ran == BOTH


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_activations_over_the_whole_range(activation, ran):
    far = torch.logspace(1, 30, 500)
    z = torch.cat([torch.linspace(-12, 12, 20001), far, -far])
    exact = z.double().requires_grad_()
    right = getattr(torch.nn.functional, activation)(exact)
    y, slope = through_the_bias(z, activation)
    torch.testing.assert_close(y.double(), right, rtol=5e-7, atol=5e-7)
    torch.testing.assert_close(slope.double(), torch.autograd.grad(right.sum(), exact)[0], rtol=0, atol=2e-6)
    assert ran == BOTH


def before_a_forbidden_page(tensor):
    """A copy whose last byte is the last that may be touched."""
    room = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, room + mmap.PAGESIZE)
    assert CDLL(None).mprotect(c_void_p(addressof(c_char.from_buffer(pages)) + room), mmap.PAGESIZE, 0) == 0
    flat = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=room - tensor.nbytes)
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP32], ids=str)
@each_kernel
def test_nothing_is_touched_past_the_end_of_a_tensor(workload, dtype, monkeypatch, ran):
    real = calls.Kernel.run

    def guarded(kernel, saved, **tensors):
        tensors |= {name: getattr(saved, name) for name in ("weight", "bias", "mean", "rstd")}
        copies = {name: before_a_forbidden_page(t) for name, t in tensors.items() if t is not None}
        real(kernel, saved._replace(**{name: copies.get(name) for name in saved._fields[2:6]}), **copies)
        for name, copy in copies.items():
            tensors[name].data.copy_(copy)

    monkeypatch.setattr(calls.Kernel, "run", guarded)
    workload = workload.but(dtype=dtype, weight_dtype=dtype)
    assert_accurate(workload, workload.random_tensors("cpu"))
    assert ran == BOTH


def test_saved_tensors_that_hooks_hand_back_in_another_dtype(ran):
    tensors = ROWS.random_tensors("cpu")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.float(), lambda t: t):
        results = run(ROWS, tensors)
    assert all(error.ok for error in errors(ROWS, tensors, results))
    assert ran == BOTH


def test_an_outlier_does_not_swallow_the_rest_of_a_long_sum(ran):
    workload = Workload("rmsnorm", (64, 2048), dtype=FP32)
    tensors = workload.random_tensors("cpu")
    tensors.x.detach()[:, 3] = 3000
    assert relative_error(run(workload, tensors)[0], reference(workload, tensors, torch.float64)[0]) < 2e-7
    assert ran == BOTH


def test_tensors_without_readable_memory_are_refused(ran):
    x, weight = torch.randn(4, 8), torch.randn(16)[8:]
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert functional.layer_norm(x, 8).shape == (4, 8)
    escaped = []
    torch.func.grad(lambda x: escaped.append((2 * x).detach()) or x.sum())(x)
    torch.testing.assert_close(functional.layer_norm(escaped[0], 8), torch.layer_norm(2 * x, [8]))
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"not allocated|out of bounds"):
        functional.layer_norm(x, 8, weight)
    assert not ran
