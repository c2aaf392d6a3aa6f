"""A remembered route serves only the calls that it is right for."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from helpers.models import DEVICE, autocast
from helpers.results import assert_accurate, assert_identical, run
from normsurgery import LowPrecisionLayerNorm, functional
from normsurgery.backends.on_triton.launch import Launcher
from normsurgery.core import routes
from normsurgery.kernel_tools.workloads import Workload

IMAGE = Workload("groupnorm", (2, 8, 4, 4), 2, dtype=torch.float32)


def seen_once(workload=IMAGE):
    """x, weight, bias and dy of a call whose plans are now cached."""
    tensors = workload.random_tensors(DEVICE)
    run(workload, tensors)
    return tensors


def stock(x, weight, bias):
    return torch.nn.functional.group_norm(x, 2, weight, bias)


def ours(x, weight, bias):
    return functional.group_norm(x, 2, weight, bias)


CHANGES = [
    {},
    {"kind": "layernorm"},
    {"shape": (2, 8, 2, 8)},
    {"groups": 4},
    {"activation": "silu"},
    {"channels_last": True},
    {"dtype": torch.bfloat16},
    {"weight_dtype": torch.bfloat16},
    {"autocast": torch.bfloat16},
    {"autocast": torch.float16},
    {"eps": 0.5},
]


def test_calls_that_differ_in_one_thing_share_no_plan():
    for change in 2 * CHANGES:
        assert_accurate(IMAGE.but(**change))


def test_what_needs_a_gradient_may_change_between_calls():
    tensors = IMAGE.random_tensors(DEVICE)
    with torch.inference_mode():
        assert not ours(*tensors[:3]).requires_grad
    for wanted in 2 * list(itertools.product((False, True), repeat=3)):
        for tensor, want in zip(tensors, wanted):
            tensor.requires_grad_(want)
        assert ours(*tensors[:3]).requires_grad == any(wanted)
        if any(wanted):
            assert_accurate(IMAGE, tensors)


def test_new_options_take_effect_on_a_module_that_has_run():
    x, kept = torch.randn(4, 32, device=DEVICE), []
    for save_format in 3 * ("half", "int8"):  # each module's options may get the address of the last one's
        norm = LowPrecisionLayerNorm(32, device=DEVICE)
        norm.low_precision = type(norm.low_precision)(save_format=save_format)
        y = norm(x)
        kept.append(y.grad_fn.saved_tensors[0].dtype)
    assert kept == 3 * [torch.float32, torch.int8]


def test_an_eps_tensor_is_read_each_time():
    x, eps = torch.randn(4, 8, device=DEVICE), torch.tensor(1e-5)
    functional.layer_norm(x, [8], eps=eps)
    torch.testing.assert_close(
        functional.layer_norm(x, [8], eps=eps.fill_(2)), torch.layer_norm(x, [8], eps=2)
    )


def test_bad_arguments_are_refused_after_good_ones():
    x, weight, bias, _ = seen_once()
    for arguments, error, cause in [
        ((x, 2.0, weight, bias), ValueError, "num_groups"),
        ((x, 2, weight[:4], bias), ValueError, "weight must have shape"),
        ((x, 2, weight, bias.to("meta")), ValueError, "bias is on meta"),
        ((x, 2, weight.tolist(), bias), TypeError, "not list"),
        ((None, 2, weight, bias), TypeError, "not NoneType"),
        ((x, 2, weight, bias, None), ValueError, "eps"),
        ((x, [[2]], weight, bias), ValueError, "num_groups"),
    ]:
        with pytest.raises(error, match=cause):
            functional.group_norm(*arguments)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_sees_a_repeat(pre_dispatch):
    tensors = seen_once()
    graph, others = (
        make_fx(ours, pre_dispatch=pre_dispatch)(*tensors[:3]),
        IMAGE.random_tensors(DEVICE, seed=1),
    )
    torch.testing.assert_close(graph(*others[:3]), stock(*others[:3]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracers_and_transforms_see_a_repeat():
    x, weight, bias, dy = seen_once()
    assert "aten::group_norm" in str(torch.jit.trace(ours, (x, weight, bias)).graph)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert type(ours(x, weight, bias)) is FakeTensor
    found = []
    for norm in (ours, stock):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(norm(forward_ad.make_dual(x, dy), weight, bias)).tangent
        found.append((tangent, torch.func.grad(lambda k, f=norm: (k * f(x, weight, bias)).sum())(dy)))
    torch.testing.assert_close(*found)


def test_a_route_keeps_no_activation_alive():
    x = torch.randn(4, 8, device=DEVICE, requires_grad=True)
    with autocast():
        y = functional.layer_norm(x.bfloat16(), 8)
    storages = [StorageWeakRef(t.untyped_storage()) for t in (y, *y.grad_fn.saved_tensors) if t is not None]
    del y
    assert all(storage.expired() for storage in storages)


def test_a_repeated_call_plans_nothing(monkeypatch, kernels):
    workload = Workload("layernorm", (2, 3, 32), activation="silu", modulated=True, residual=True)
    tensors = workload.random_tensors(DEVICE)
    expected = run(workload, tensors, backend="triton")
    monkeypatch.setattr(routes, "choose", None)
    monkeypatch.setattr(Launcher, "__init__", None)
    assert_identical(run(workload, tensors, backend="triton"), expected)
