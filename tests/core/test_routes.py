"""Each call takes a route on which it computes what torch does, and a call that torch accepts never raises."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from helpers import compiled_work
from helpers.launches import kernels_run
from helpers.models import DEVICE, KINDS, autocast, randomised
from helpers.results import assert_accurate, assert_identical, assert_same, peak_bytes, run
from normsurgery import apply_low_precision_norm, functional
from normsurgery.kernel_tools.workloads import Workload

IMAGE = Workload("groupnorm", (2, 8, 4, 4), 2, dtype=torch.float32)


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_may_recompute_by_another_route(kind, watched):
    layer = IMAGE.but(kind=kind)
    tensors = layer.random_tensors(DEVICE)
    modes = {"forward": contextlib.nullcontext(), "backward": contextlib.nullcontext()}
    modes[watched] = FlopCounterMode(display=False)
    with modes["forward"]:
        y = checkpoint(lambda x: layer.ours(tensors._replace(x=x)), tensors.x, use_reentrant=False)
    with modes["backward"]:
        y.backward(tensors.dy)
    assert_identical([y, *(leaf.grad for leaf in tensors.leaves())], run(layer, tensors))


def test_numpy_numbers_run_on_the_kernels(backend):
    x = torch.randn(2, 48, 5, device=DEVICE)
    found = functional.group_norm(x, np.gcd(32, 48), eps=np.float32(0.5), backend=backend)
    assert_same([found], [torch.group_norm(x, 16, eps=0.5)])
    assert_same([functional.layer_norm(x, np.int64(5), backend=backend)], [torch.layer_norm(x, [5])])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("layer_norm", lambda x: (x, [8], None, None, -1e-3)),
        ("group_norm", lambda x: (x, torch.tensor(2), None, None, -1e-3)),
        ("rms_norm", lambda x: (x, [8], torch.arange(8, device=DEVICE))),
        ("rms_norm", lambda x: (x.cfloat(), [8])),
    ],
    ids=["negative eps", "a tensor for num_groups", "integer weight", "complex input"],
)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_what_only_torch_accepts_goes_to_torch(name, arguments):
    x = torch.randn(4, 8, device=DEVICE)
    found = getattr(functional, name)(*arguments(x), backend="triton")
    assert torch.equal(found, getattr(nn.functional, name)(*arguments(x)))


@pytest.mark.parametrize("build", [lambda **k: nn.GroupNorm(2, 8, **k), lambda **k: nn.LayerNorm(16, **k)])
def test_float8_weights_under_cuda_autocast(build):
    """Fake CUDA tensors follow CUDA's own autocast rules, and need no GPU."""
    with FakeTensorMode(), torch.no_grad(), contextlib.ExitStack() as undo:
        undo.callback(torch.set_autocast_enabled, "cuda", False)
        torch.set_autocast_enabled("cuda", True)
        norm, x = build(device="cuda", dtype=torch.float8_e4m3fn), torch.empty(2, 8, 16, device="cuda").half()
        assert norm(x).dtype == apply_low_precision_norm(norm)(x).dtype == torch.float32


def test_a_subclass_that_intercepts_the_call_sees_torchs_own_function():
    model = randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.LayerNorm(16)))
    x, found = torch.randn(4, 8, 16, device=DEVICE), []
    for _ in ("stock", "swapped"):
        call_for_per_sample_grads(model, batch_size=4)(x).square().sum().backward()
        found.append([vars(parameter).pop("grad_sample") for parameter in model.parameters()])
        apply_low_precision_norm(model)
    assert found[0][0].shape == (4, 8)
    assert_identical(*found)


def test_a_subclass_that_does_not_intercept_keeps_our_dtypes():
    with autocast():
        y = functional.layer_norm(
            torch.randn(4, 8, device=DEVICE).as_subclass(type("Tagged", (torch.Tensor,), {})), 8
        )
    assert (type(y).__name__, y.dtype) == ("Tagged", torch.bfloat16)


@pytest.mark.parametrize(
    "part",
    [lambda x: x.chunk(2, 1)[0], lambda x: x[::2], lambda x: x[:, :, 1:, :-1]],
    ids=["channels", "batch", "crop"],
)
@pytest.mark.parametrize("shape", [(4, 8, 5, 6), (4, 8, 3, 5, 6)], ids=str)
def test_a_slice_of_channels_last_gives_channels_last(shape, part, backend):
    x = part(IMAGE.but(shape=shape, channels_last=True).random_tensors(DEVICE).x)
    y, expected = functional.group_norm(x, 2, backend=backend), nn.functional.group_norm(x.cpu(), 2)
    assert y.stride() == expected.stride() and y.stride(1) == 1
    assert_same([y.cpu()], [expected])


@pytest.mark.parametrize(
    ("dtype", "save_format", "most"), [(torch.float32, "half", 2.1), (torch.bfloat16, "int8", 1.15)], ids=str
)
def test_hooks_that_copy_get_no_more_than_is_kept(dtype, save_format, most, backend):
    workload, copies = Workload("layernorm", (32, 512), dtype=dtype, autocast=torch.bfloat16), []
    tensors = workload.random_tensors(DEVICE)._replace(weight=None, bias=None)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: copies.append(t.contiguous().clone()) or copies[-1], lambda t: t
    ):
        assert_accurate(workload, tensors, backend=backend, save_format=save_format)
        copies.clear()
        workload.ours(tensors, backend=backend, save_format=save_format)
    assert 1 < sum(copy.nbytes for copy in copies) / tensors.x.numel() <= most


@pytest.mark.each_value_once
@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize(
    "workload",
    [Workload("groupnorm", (2, 512, 64, 64), activation="silu"), Workload("layernorm", (16384, 768))],
    ids=str,
)
def test_fake_tensors_allocate_what_the_kernels_do(workload, save_format, uninterpreted):
    """But for the kernels' partial sums."""
    with FakeTensorMode(), kernels_run() as launched:
        tensors = workload.empty_tensors("cpu")
        fake = peak_bytes(lambda: run(workload, tensors, save_format=save_format))
    real = uninterpreted(compiled_work.peak_on_the_kernels, workload, save_format=save_format)
    assert 0.98 * real <= fake <= real and not launched


@pytest.mark.parametrize("frozen", ["x", "weight", "bias"])
@pytest.mark.parametrize("kind", ["groupnorm", "layernorm"])
def test_training_with_a_tensor_from_inference_mode(kind, frozen, kernels):
    """Features of a frozen encoder are such, and a stock RMSNorm or a cast under autocast accepts them."""
    workload = IMAGE.but(kind=kind)
    tensors = workload.random_tensors(DEVICE)
    trained = [leaf for leaf in tensors.leaves() if leaf is not getattr(tensors, frozen)]
    results = []
    for is_inference in (False, True):  # the second must not be taken for a repeat of the first
        with torch.inference_mode(is_inference):
            constant = getattr(tensors, frozen).detach().clone()
        y = workload.ours(tensors._replace(**{frozen: constant}), backend="triton")
        results.append([y, *torch.autograd.grad(y, trained, tensors.dy)])
    assert_identical(*results)
    assert sum(name.endswith("_backward") for name in kernels) == 2


@pytest.mark.both_stacks("torch 2.7 applies a Function in Python")
@pytest.mark.parametrize("options", [{}, {"save_format": "int8", "recompute_output": True}], ids=str)
def test_enable_grad_in_inference_mode_records_nothing_as_with_stock(options, backend):
    model = randomised(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 4)))
    x = torch.randn(4, 32, device=DEVICE)
    expected = apply_low_precision_norm(model, backend=backend, **options)(x)
    with torch.inference_mode(), torch.enable_grad():
        y = model(x)
    assert torch.equal(y, expected) and not y.requires_grad


def test_no_storage_is_resized(monkeypatch):
    """MPS refuses that."""
    monkeypatch.setattr(torch.UntypedStorage, "resize_", None)
    assert_accurate(IMAGE.but(autocast=torch.bfloat16))
