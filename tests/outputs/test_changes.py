"""A call depends on that call alone: whatever has changed since the last one, it matches stock with the same seed."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from helpers.models import DEVICE, autocast, randomised
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm
from normsurgery.tools.baselines import CudaNorms

LAST = torch.channels_last


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.conv = nn.GroupNorm(2, 8), nn.Dropout(0.0), nn.Conv2d(8, 8, 3, padding=1)
        self.tail = nn.Sequential(
            nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(0.0), nn.Conv2d(8, 8, 3, padding=1)
        )

    def forward(self, x, branch):
        # A checkpoint's replay has to be under CUDA's rules too.
        with CudaNorms():
            return self.block(x, branch)

    def block(self, x, branch):
        h = self.drop(F.silu(self.norm(x)))
        if branch == "features":
            return h
        if branch == "gathered":
            return self.conv(h[[0, 1] * 64])
        return self.tail(self.conv(h))


class Masks(TorchDispatchMode):
    """On CUDA, a dropout's mask depends on the dtype and the strides of what it gets."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.__name__.startswith(("bernoulli_", "native_dropout.")):
            self.seen.append((args[0].dtype, args[0].stride()))
        return operator(*args, **(kwargs or {}))


def checkpointed(function, is_reentrant):
    return lambda *args: checkpoint(function, *args, use_reentrant=is_reentrant)


CHECKPOINTS = {
    "none": lambda model: model,
    "reentrant": lambda model: checkpointed(model, True),
    "non-reentrant": lambda model: checkpointed(model, False),
    "nested": lambda model: checkpointed(checkpointed(model, True), True),
    "one of each": lambda model: checkpointed(checkpointed(model, False), True),
}
# The first value of each is where a series starts.
CHOICES = {
    "branch": ("tail", "features", "gathered"),
    "hook": (None, "norm", "drop", "conv", "tail.1", "tail.3"),
    "child": (None, nn.Tanh, nn.Identity),
    "rate": (0.0, 0.3),
    "training": (True, False),
    "autocast": (torch.bfloat16, None),
    "layout": (LAST, torch.contiguous_format),
    "forward in a thread": (False, True),
    "backward in a thread": (False, True),
    "checkpoint": tuple(CHECKPOINTS),
}
changes = st.sampled_from([(name, value) for name, values in CHOICES.items() for value in values])


def called(function, in_thread):
    if not in_thread:
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def observed(model, convolution, now):
    """The output and the gradients, and the dtype and strides of the output and of what hooks and dropouts get."""
    model.conv = convolution if now["child"] is None else now["child"]()
    model.drop.p = model.tail[2].p = now["rate"]
    model.to(memory_format=now["layout"]).train(now["training"]).zero_grad()
    x = torch.randn(2, 8, 4, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE, memory_format=LAST)
    masks, hooked = Masks(), model.get_submodule(now["hook"]) if now["hook"] else nn.Identity()

    def note(module, args, y):
        masks.seen.append([(tensor.dtype, tensor.stride()) for tensor in (*args, y)])

    def forward():
        torch.manual_seed(0)
        with autocast(now["autocast"]), masks:
            return CHECKPOINTS[now["checkpoint"]](model)(x.requires_grad_(), now["branch"])

    def backward():
        with masks:
            (y.float() * torch.arange(y.numel(), device=DEVICE).view(y.shape).cos()).sum().backward()

    with hooked.register_forward_hook(note):
        y = called(forward, now["forward in a thread"])
        called(backward, now["backward in a thread"])
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [y, x.grad, *gradients], [y.dtype, y.stride(), *masks.seen]


@pytest.mark.both_stacks("each torch repeats a forward pass in its own way")
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=20)
@given(st.lists(changes, min_size=12, max_size=12))
def test_any_series_of_single_changes(series):
    torch.manual_seed(0)
    stock = randomised(Net())
    model = apply_low_precision_norm(copy.deepcopy(stock))
    pairs, now = [(model, model.conv), (stock, stock.conv)], {name: each[0] for name, each in CHOICES.items()}
    for name, value in [("branch", "tail"), *series]:
        now[name] = value
        (found, seen), (expected, seen_by_stock) = (observed(*pair, now) for pair in pairs)
        assert seen == seen_by_stock
        assert_same(found, expected, 8e-3 if now["autocast"] else 2e-5)
        has_dropout = now["training"] and now["rate"] > 0
        assert any(isinstance(entry, tuple) for entry in seen[2:]) == has_dropout
