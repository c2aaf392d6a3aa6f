"""The pieces of an ordinary training loop. Hugging Face's Trainer is run by the examples' tests."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader

from helpers.launches import checking_every_launch
from helpers.models import DEVICE, autocast, randomised, small_images, small_net, step
from helpers.results import assert_identical, assert_same
from normsurgery import apply_low_precision_norm

BF16 = torch.bfloat16


def save_matrix_products():
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in operator.__name__ else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": save_matrix_products},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_activation_checkpointing(settings, save_format, backend):
    model = apply_low_precision_norm(small_net(), backend=backend, save_format=save_format)
    x = small_images().requires_grad_()
    expected, forward = step(model, x, dtype=BF16), model.forward
    model.forward = lambda x: checkpoint(forward, x, **settings)
    assert_identical(step(model, x, dtype=BF16), expected)


@pytest.mark.parametrize("save_format", ["half", "int8"])
def test_a_selective_checkpoint_may_keep_every_operator(save_format, backend):
    """The backends fill in what they allocate, and change their casts in place."""
    keeping = functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    )
    model = apply_low_precision_norm(small_net(), backend=backend, save_format=save_format)
    model.forward = functools.partial(checkpoint, model.forward, use_reentrant=False, context_fn=keeping)
    with torch.autocast(DEVICE, BF16, cache_enabled=False), checking_every_launch():
        y = model(small_images())
    found = torch.autograd.grad(y.float().square().sum(), list(model.parameters()))
    del model.forward
    with autocast(BF16):
        y = apply_low_precision_norm(model, backend=backend, save_format=save_format)(small_images())
    assert_identical(found, torch.autograd.grad(y.float().square().sum(), list(model.parameters())))


def test_grad_scaler_with_fp16_follows_fp32(backend):
    def train(model, dtype):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.02), torch.amp.GradScaler(DEVICE, 1024)
        for _ in range(3):
            with autocast(dtype):
                loss = model(small_images()).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return [loss, *(after - before for after, before in zip(model.parameters(), start.parameters()))]

    start = small_net()
    swapped = apply_low_precision_norm(copy.deepcopy(start), backend=backend)
    assert_same(train(swapped, torch.float16), train(copy.deepcopy(start), None), 0.01)


def test_inference_mode_then_training(backend):
    model = apply_low_precision_norm(small_net(), backend=backend, save_format="int8", recompute_output=True)
    with torch.inference_mode(), autocast():
        inferred = model(small_images())
    assert torch.equal(inferred, step(model, small_images(), dtype=BF16)[0])


def test_surgery_inside_autocast_fixes_no_dtype(backend):
    stock = small_net()
    with autocast(torch.float16):
        inside = apply_low_precision_norm(copy.deepcopy(stock), backend=backend)
    outside = apply_low_precision_norm(stock, backend=backend)
    for dtype in (None, BF16):
        assert_identical(
            step(inside, small_images(), dtype=dtype), step(outside, small_images(), dtype=dtype)
        )


@pytest.mark.long
@pytest.mark.slow
def test_lightning_needs_only_the_one_call(backend, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = small_net(), []

        def training_step(self, batch):
            loss = self.net(batch).float().square().mean()
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    stock = Task()
    swapped = apply_low_precision_norm(copy.deepcopy(stock), backend=backend, recompute_output=True)
    for task in (stock, swapped):
        trainer = lightning.Trainer(
            max_epochs=3, precision="bf16-mixed", devices=1, default_root_dir=tmp_path, logger=False
        )
        trainer.fit(task, DataLoader(small_images().cpu(), 4))
    assert swapped.losses == pytest.approx(stock.losses, rel=0.05) and swapped.losses[-1] < swapped.losses[0]


class PreNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.out = nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, x):
        h = x + self.mix(x)
        return h + self.out(self.norm(h))


@pytest.mark.both_stacks("torch 2.7 splits backward in its own way")
def test_the_split_backward_of_a_zero_bubble_pipeline(kernels):
    """torch 2.7 refuses any operator with weights and two results, so there the sum must stay unfused."""
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    block, x = randomised(PreNorm()), torch.randn(2, 4, 32, device=DEVICE, requires_grad=True)
    expected = torch.autograd.grad(block(x), list(block.parameters()), x.detach().cos())
    apply_low_precision_norm(block, backend="triton", fuse_activation=torch.__version__ >= "2.14")
    _, groups = stage_backward_input([block(x)], [x.detach().cos()], [x], block.parameters())
    stage_backward_weight(block.parameters(), groups)
    assert_same([p.grad for p in block.parameters()], expected)
