"""A tensor subclass that only carries metadata runs on our kernels, and one that intercepts still gets to."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers.launches import fused_in_kernels, kernels_run
from helpers.models import DEVICE, autocast, randomised, small_images, small_net, step
from helpers.results import assert_same
from normsurgery import NormSurgeryWarning, apply_low_precision_norm, estimate, summary
from normsurgery.tools.memory import live_bytes


class Tracked(torch.Tensor):
    """Its metadata is the names of the functions that made it."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Tracked) and function.__name__ in (
            "group_norm",
            "layer_norm",
            "silu",
            "conv2d",
        ):
            result.made_by = [*getattr(args[0], "made_by", []), function.__name__]
        return result


class Tagged(torch.Tensor):
    pass


@pytest.mark.both_stacks("it leans on how torch hands a function to a subclass")
@pytest.mark.parametrize("cls", [Tracked, Tagged])
@pytest.mark.parametrize("options", [{}, {"save_format": "int8", "recompute_output": True}], ids=str)
def test_it_gets_stocks_type_and_metadata_and_keeps_what_a_plain_tensor_does(cls, options):
    stock, x = small_net()[:4], small_images().as_subclass(cls)
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton", **options)
    assert type(model(x)) is cls and vars(model(x)) == vars(stock(x))
    assert fused_in_kernels(model, x) == ["silu"]
    assert_same(step(model, x), step(stock, x), 0.02 if options else 2e-5)
    with autocast():
        model(x), model(small_images())  # autocast keeps its copies of the weights
        assert live_bytes(lambda: model(x))[1] == live_bytes(lambda: model(small_images()))[1]


def intercepting(target, how):
    class Intercepting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            def hand_on(*changed):
                return super(Intercepting, cls).__torch_function__(function, types, changed or args, kwargs)

            return how(hand_on, args) if function is target else hand_on()

    return Intercepting


@pytest.mark.parametrize("target", [functional.group_norm, functional.silu])
@pytest.mark.parametrize(
    "how",
    [
        lambda hand_on, args: args[0].tanh(),
        lambda hand_on, args: hand_on() + 1,
        lambda hand_on, args: hand_on().mul_(-2),
        lambda hand_on, args: hand_on(args[0].cos(), *args[1:]),
    ],
    ids=["replaces", "changes the result", "changes it in place", "changes the input"],
)
def test_one_that_intercepts_a_step_still_does(target, how):
    stock, x = small_net()[:4], small_images().as_subclass(intercepting(target, how))
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
    assert not torch.allclose(stock(x), stock(small_images()), atol=0.01)
    with pytest.warns(NormSurgeryWarning, match="subclass that computes in its own way"):
        for _ in range(2):
            assert_same(step(model, x), step(stock, x))


def test_a_subclass_that_returns_plain_tensors_is_activated_once():
    class Plain(torch.Tensor):
        __torch_function__ = nn.Parameter.__torch_function__

    stock, x = randomised(nn.Sequential(nn.LayerNorm(6), nn.SiLU())), small_images().as_subclass(Plain)
    assert_same(step(apply_low_precision_norm(copy.deepcopy(stock)), x), step(stock, x))


def test_estimate_counts_what_would_run():
    def kept(cls):
        x = small_images().as_subclass(cls)
        report = estimate(small_net(), lambda model: model(x).sum(), progress=False)
        return report.kept_bytes["normsurgery"] / report.kept_bytes["stock"], report.notes

    assert kept(Tracked) == kept(torch.Tensor) and kept(Tracked)[0] < 1
    share, (note,) = kept(intercepting(functional.layer_norm, lambda hand_on, args: hand_on() + 1))
    assert share == 1 and "Intercepting" in note


@pytest.mark.slow
def test_a_monai_network_trains_through_its_own_loader():
    pytest.importorskip("monai")
    from monai.data import DataLoader, Dataset, MetaTensor
    from monai.networks.nets import DynUNet

    images = [MetaTensor(torch.randn(1, 8, 8), meta={"patient": str(index)}) for index in range(2)]
    (batch,) = DataLoader(Dataset(images), batch_size=2)
    batch, stock = batch.to(DEVICE), randomised(DynUNet(2, 1, 2, [3] * 3, [1, 2, 1], [2, 1], [4, 4, 4]))
    model = apply_low_precision_norm(
        copy.deepcopy(stock), instancenorm=True, backend="triton", recompute_output=True
    )
    losses = []
    with kernels_run() as launched:
        for each in (model, stock):
            optimizer = torch.optim.SGD(each.parameters(), 0.05)
            for _ in range(2):
                y = each(batch)
                assert type(y) is MetaTensor and y.is_batch and y.meta["patient"] == ["0", "1"]
                losses.append(y.square().mean())
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(
        [loss.item() for loss in losses[:2]], [loss.item() for loss in losses[2:]], rtol=1e-4, atol=0
    )
    assert launched.count("group_backward") == 2 * len(summary(model)) == 2 * summary(model).counts["fused"]
    apply_low_precision_norm(model, instancenorm=True, recompute_output=True)
    large = MetaTensor(torch.randn(2, 1, 128, 128, device=DEVICE))
    kept = [live_bytes(lambda x=x: model(x))[1] for x in (large, large.as_tensor())]
    assert 0 <= kept[0] - kept[1] < 4096  # each tensor's metadata has an affine matrix
