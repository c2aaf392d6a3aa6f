"""Autograd beyond one plain backward pass: second derivatives, transforms and tracing."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.models import DEVICE
from normsurgery import functional
from normsurgery.kernel_tools.accuracy import reference, relative_error
from normsurgery.kernel_tools.workloads import Workload

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GROUP = Workload("groupnorm", (4, 16, 6, 6), 4)
LAYER, RMS = Workload("layernorm", (24, 200)), Workload("rmsnorm", (24, 200))
SMALL = [GROUP, LAYER, RMS]
small = pytest.mark.parametrize("workload", SMALL, ids=str)


def penalty_gradients(norm, tensors):
    x = tensors.x.tanh() * tensors.weight.mean()  # the input depends on the weight, as with a shared norm
    y = norm(tensors._replace(x=x))
    first = torch.autograd.grad((y.float().sin() * tensors.dy).sum(), tensors.leaves(), create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), tensors.leaves())


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-4), ({"autocast": FP16}, 0.01), ({"save_format": "int8"}, 0.08)],
    ids=["fp32", "autocast", "int8"],
)
@pytest.mark.parametrize("workload", [*SMALL, GROUP.but(activation="silu", channels_last=True)], ids=str)
def test_second_derivative(workload, options, tolerance, backend):
    options = dict(options)
    workload = workload.but(dtype=FP32, autocast=options.pop("autocast", None))
    tensors = workload.random_tensors(DEVICE)
    tensors = tensors._replace(dy=tensors.dy.float() / 64)
    tensors.weight.detach().add_(1)
    found = penalty_gradients(lambda t: workload.ours(t, backend=backend, **options), tensors)
    expected = penalty_gradients(
        lambda t: workload.stock(t._replace(x=t.x.contiguous())), tensors.to(torch.float64)
    )
    assert max(map(relative_error, found, expected)) < tolerance


@pytest.mark.parametrize("name", ["triton", "torch"])
@small
def test_torch_func_and_forward_mode(workload, name):
    tensors = workload.but(dtype=FP32).random_tensors(DEVICE)
    batch = torch.stack([tensors.x, tensors.x.cos()]).detach()

    def transformed(norm):
        def loss(weight, x):
            return (norm(tensors._replace(x=x, weight=weight)) * tensors.dy).sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(
                norm(tensors._replace(x=forward_ad.make_dual(tensors.x, tensors.dy)))
            ).tangent
        return tangent, *torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(tensors.weight, batch)

    assert (
        max(
            map(
                relative_error,
                transformed(lambda t: workload.ours(t, backend=name)),
                transformed(workload.stock),
            )
        )
        < 1e-5
    )


@pytest.mark.parametrize("autocast", [None, FP16])
def test_batched_gradients(autocast, backend):
    workload = GROUP.but(dtype=FP32, autocast=autocast)
    tensors = workload.random_tensors(DEVICE)
    y = workload.ours(tensors, backend=backend)
    (batched,) = torch.autograd.grad(
        y, tensors.x, torch.stack([tensors.dy, -tensors.dy]), is_grads_batched=True
    )
    assert relative_error(batched[1], -reference(workload, tensors, torch.float64)[1]) < 1e-3


@small
def test_tracing_or_differentiating_backward_alone(workload, backend):
    tensors = workload.but(dtype=FP32).random_tensors(DEVICE)
    y, other = workload.ours(tensors, backend=backend), tensors.dy.cos()

    def backward(dy):
        return torch.autograd.grad(y, tensors.x, dy, retain_graph=True)[0]

    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(backward(forward_ad.make_dual(tensors.dy, other))).tangent
    traced = make_fx(backward)(tensors.dy)(other)
    assert max(relative_error(found, backward(other)) for found in (tangent, traced)) < 1e-5


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_sees_every_operator(pre_dispatch):
    x = torch.randn(2, 8, device=DEVICE)
    traced = make_fx(lambda x: functional.layer_norm(x, 8), pre_dispatch=pre_dispatch)(x)
    torch.testing.assert_close(traced(x.cos()), torch.layer_norm(x.cos(), [8]))
