"""A rebuild from rounded values goes only to the layers whose gradients can bear that."""

import math

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

from helpers.models import DEVICE, randomised, step, with_and_without_recompute
from helpers.results import assert_identical, assert_same
from helpers.selection import long
from normsurgery import NormSurgeryWarning, compile_options

BF16 = torch.bfloat16


class Peak(torch.autograd.Function):
    """It compares its input with its result in backward, as a fused attention or loss does."""

    @staticmethod
    def forward(ctx, x):
        peak = x.amax(1, keepdim=True)
        ctx.save_for_backward(x, peak)
        return peak

    @staticmethod
    def backward(ctx, gradient):
        x, peak = ctx.saved_tensors
        return gradient * (x == peak)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


class Block(nn.Module):
    """Its norm gets fp32 under autocast, so that even 16 bits of storage are rounded."""

    def __init__(self, use):
        super().__init__()
        self.first, self.norm, self.last, self.use = (
            nn.Linear(64, 64),
            nn.LayerNorm(64),
            nn.Linear(64, 64),
            use,
        )
        self.frozen = nn.Parameter(torch.ones(64), requires_grad=False)

    def forward(self, x):
        y = self.norm(x + self.first(x))
        if not torch.compiler.is_compiling():
            self.output = StorageWeakRef(y.untyped_storage())
        return self.use(self, y)


def attention(block, y):
    return functional.scaled_dot_product_attention(y[None, :, :8], y[None, :, 8:], y[None, :, 8:], scale=1.0)


NEED_EXACT_VALUES = {
    "amax": lambda block, y: y.amax(1),
    "attention": attention,
    "max": lambda block, y: y.max()[None],
    "median": lambda block, y: y.median()[None],
    "largest magnitude": lambda block, y: torch.linalg.vector_norm(y, math.inf, -1),
    "logsumexp": lambda block, y: y.logsumexp(1),
    "divisor": lambda block, y: torch.div(block.last.bias, y),
    "custom function": lambda block, y: Peak.apply(y),
}
TOLERATE_ROUNDING = {
    "linear": lambda block, y: block.last(y),
    "product": lambda block, y: y @ y.mT,
    "gain": lambda block, y: y * block.last.bias[None, None] + y.mean(),
    "activation": lambda block, y: functional.elu(y),
    "pooling": lambda block, y: functional.max_pool1d(y, 2),
    "custom function": lambda block, y: Scaled.apply(y, block.last.bias),
    "custom function with a frozen weight": lambda block, y: Scaled.apply(y, block.frozen),
}


def pair(use, **options):
    """The same block with and without recompute, and its input."""
    recomputed, plain = with_and_without_recompute(randomised(Block(use)), **options)
    return recomputed, plain, torch.randn(2, 16, 64, device=DEVICE)


@pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")
@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize("name", NEED_EXACT_VALUES)
def test_a_layer_that_needs_exact_values_keeps_the_output(name, save_format):
    recomputed, plain, x = pair(NEED_EXACT_VALUES[name], save_format=save_format)
    with pytest.warns(NormSurgeryWarning, match="needs the output's exact values"):
        for _ in ("the first step", "a later step"):
            assert_identical(step(recomputed, x, dtype=BF16), step(plain, x, dtype=BF16))


@pytest.mark.parametrize("name", NEED_EXACT_VALUES)
def test_an_exact_rebuild_serves_any_layer(name):
    recomputed, plain, x = pair(NEED_EXACT_VALUES[name])
    result = recomputed(x)
    assert recomputed.output.expired() and result.requires_grad
    assert_identical(step(recomputed, x), step(plain, x))


@pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")
@pytest.mark.parametrize("name", TOLERATE_ROUNDING)
def test_a_layer_that_tolerates_rounding_lets_the_output_go(name):
    recomputed, plain, x = pair(TOLERATE_ROUNDING[name], save_format="int8")
    result = recomputed(x)
    assert recomputed.output.expired() and result.requires_grad
    assert_same(step(recomputed, x), step(plain, x), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "save_format"),
    [("attention", "int8"), *long(("divisor", "int8"), ("amax", "int8"), ("amax", "half"))],
)
def test_a_compiled_layer_that_needs_exact_values_gets_them(name, save_format):
    torch.compiler.reset()
    *models, x = pair(NEED_EXACT_VALUES[name], save_format=save_format)
    recomputed, plain = (torch.compile(m, fullgraph=True, options=compile_options()) for m in models)
    assert_same(step(recomputed, x, dtype=BF16), step(plain, x, dtype=BF16), 0.01)
