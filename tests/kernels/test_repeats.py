"""A call that repeats an earlier one skips the checks. No other call may."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normsurgery import LowPrecisionLayerNorm, functional
from normsurgery.accuracy import errors
from normsurgery.backends.on_cpu import build
from normsurgery.core import repeats, routes
from normsurgery.workloads import Workload
from support import DEVICE, KINDS, assert_accurate, assert_identical, autocast, run

IMAGE = Workload("groupnorm", (2, 8, 4, 4), 2, dtype=torch.float32)
on_cpu_kernels = pytest.mark.skipif(bool(build.why_not()), reason=build.why_not())


def seen_once(workload=IMAGE):
    """x, weight, bias and dy of a call that is now remembered."""
    tensors = workload.random_tensors(DEVICE)
    run(workload, tensors)
    assert len(repeats.routes) == 1
    return tensors


def stock(x, weight, bias):
    return torch.nn.functional.group_norm(x, 2, weight, bias)


def ours(x, weight, bias):
    return functional.group_norm(x, 2, weight, bias)


@pytest.mark.parametrize("kind", KINDS)
def test_a_repeat_is_checked_once_and_computes_on_its_own_tensors(kind, backend):
    layer = IMAGE.but(kind=kind)
    with mock.patch.object(routes, "describe", wraps=routes.describe) as describe:
        for seed in range(2):
            assert_accurate(layer, layer.random_tensors(DEVICE, seed=seed), backend=backend)
    assert describe.call_count == 1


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


def test_calls_that_differ_in_one_thing_each_get_their_own_route():
    for change in 2 * CHANGES:
        assert_accurate(IMAGE.but(**change))
    assert len(repeats.routes) == len(CHANGES)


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


@on_cpu_kernels
def test_a_repeat_with_a_negated_view_or_freed_storage_reaches_no_kernel():
    x, weight = torch.randn(4, 8), torch.randn(16)[8:]
    functional.layer_norm(x, 8, weight)
    found = functional.layer_norm(torch._neg_view(x), 8, weight)
    torch.testing.assert_close(found, torch.layer_norm(-x, [8], weight))
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"not allocated|out of bounds"):
        functional.layer_norm(x, 8, weight)


def test_no_more_than_so_many_routes_are_kept(monkeypatch):
    monkeypatch.setattr(repeats, "MOST_ROUTES", 3)
    for rows in range(1, 9):
        functional.layer_norm(torch.randn(rows, 8, device=DEVICE), [8])
        assert 0 < len(repeats.routes) <= 3


def test_a_route_keeps_no_activation_alive():
    x = torch.randn(4, 8, device=DEVICE, requires_grad=True)
    with autocast():
        y = functional.layer_norm(x.bfloat16(), 8)
    storages = [StorageWeakRef(t.untyped_storage()) for t in (y, *y.grad_fn.saved_tensors) if t is not None]
    del y
    assert repeats.routes and all(storage.expired() for storage in storages)


def every_second_element(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


@on_cpu_kernels
@pytest.mark.parametrize("hook", [None, every_second_element], ids=["plain", "strided"])
@pytest.mark.parametrize(
    "layer",
    [
        *(IMAGE.but(kind=kind) for kind in KINDS),
        Workload("layernorm", (1100, 8)),
        IMAGE.but(channels_last=True),
    ],
    ids=str,
)
def test_the_short_route_gives_the_bits_of_the_long_one(layer, hook):
    tensors = layer.random_tensors("cpu")
    hooks = torch.autograd.graph.saved_tensors_hooks(hook, lambda t: t) if hook else contextlib.nullcontext()
    with hooks:
        assert layer.ours(tensors).grad_fn.name() == "CpuNormFunctionBackward"
        short = run(layer, tensors)
    with mock.patch.object(repeats, "signature_of", return_value=None):
        assert layer.ours(tensors).grad_fn.name() == "NormFunctionBackward"
        long = run(layer, tensors)
    assert all(error.ok for error in errors(layer, tensors, short))
    if not (hook and layer.channels_last):  # a copy of such an input is contiguous, and sums in another order
        assert_identical(short, long)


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
