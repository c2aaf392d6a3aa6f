"""A model may change a norm's input in place wherever stock allows it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from helpers.models import DEVICE, randomised, step
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm
from normsurgery.backends.on_triton.launch import recording
from normsurgery.tools.memory import live_bytes


class Rms(nn.Module):
    """As Llama's. Backward keeps a cast of the input, and of the gate."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x, gate=None):
        wide = x.float()
        y = wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight
        return (y if gate is None else y * F.silu(gate.float())).to(x.dtype)


class Net(nn.Module):
    def __init__(self, change, settings=None):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(16, 16), Rms(), nn.Linear(16, 16)
        self.change, self.settings = change, settings

    def block(self, x):
        h, gate = self.first(x), self.first(x).flip(0)
        y = self.last(self.norm(h, gate) if self.change == "gate" else self.norm(h))
        if self.change == "sum":
            h += y
        elif self.change:
            (gate if self.change == "gate" else h).relu_()
        return self.last(h + gate + y)

    def forward(self, x):
        return checkpoint(self.block, x, **self.settings) if self.settings else self.block(x)


def batch():
    return torch.randn(4, 16, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.filterwarnings("ignore:recompute_output does not apply")
@pytest.mark.parametrize("options", [{}, {"recompute_output": True}], ids=str)
@pytest.mark.parametrize("settings", [None, {"use_reentrant": True}, {"use_reentrant": False}], ids=str)
@pytest.mark.parametrize("change", ["sum", "shortcut", "gate"])
def test_it_trains_as_stock_from_the_first_step(change, settings, options, backend):
    stock, x = randomised(Net(change, settings)).bfloat16(), batch()
    model = apply_low_precision_norm(copy.deepcopy(stock), backend=backend, **options)
    for _ in range(3):
        assert_same(step(model, x), step(stock, x), 0.015)


def test_a_change_outside_the_model_after_two_calls():
    stock, x = randomised(nn.Sequential(Rms(), nn.Linear(16, 16))).bfloat16(), batch()

    def gradient(block):
        h = x * 1
        h += block(h) + block(h)
        return torch.autograd.grad(h.float().square().sum(), x)

    model = apply_low_precision_norm(copy.deepcopy(stock))
    for _ in range(3):
        assert_same(gradient(model), gradient(stock), 0.015)


def test_an_input_that_stays_as_it_is_is_copied_only_in_the_first_step(kernels):
    norm, x = apply_low_precision_norm(randomised(Rms()).bfloat16(), backend="triton"), batch()
    with recording() as launches:
        step(norm, x)
    assert launches.pop(0).operands["x_ptr"] is not x
    launches.clear()  # which frees the copy, as backward has
    with recording() as launches:
        step(norm, x)
    assert launches[0].operands["x_ptr"] is x


class Shortcut(Net):
    def forward(self, x):
        h = self.first(x)
        return self.norm(self.first(self.norm(h)) + (self.last(h) if self.change else h))


@pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")
@pytest.mark.parametrize("is_saved", [False, True])
def test_the_first_step_keeps_no_copy_of_an_input_that_another_layer_saves(is_saved):
    stock, x = randomised(Shortcut(is_saved)).bfloat16(), batch()
    model, kept = apply_low_precision_norm(copy.deepcopy(stock)), []
    for _ in range(2):
        y, size = live_bytes(lambda: model(x))
        y.sum().backward()
        kept.append(size)
    assert kept[0] == kept[1]
    assert_same(step(apply_low_precision_norm(model), x), step(stock, x), 0.015)
