"""`estimate` on steps that read their own values: masks, routers and dropped layers."""

import functools

import pytest
import torch
from torch import nn

from normsurgery import estimate as with_progress
from normsurgery.tools.estimating.values import COIN, ROUTER

estimate = functools.partial(with_progress, progress=False)


def block():
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16))


def loss_on(*inputs):
    return lambda model: model(*inputs).float().sum()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = block()

    def forward(self, x, lengths):
        return self.block(x[torch.arange(x.shape[1]) < lengths[:, None]])


def test_a_mask_that_comes_from_the_batch_is_worked_out():
    model, x = Masked(), torch.randn(2, 32, 16)
    report = estimate(model, loss_on(x, torch.tensor([5, 20])))
    selected = estimate(model.block, lambda block: block(torch.randn(25, 16)).float().sum())
    assert report.kept_bytes == selected.kept_bytes
    assert report.assumptions == []


def test_a_mask_that_vmap_makes_counts_as_a_plain_one():
    def kept_bytes(mask_of):
        def loss_fn(model):
            return model(torch.randn(2, 32, 16)[mask_of(torch.tensor([5, 20]))]).float().sum()

        return estimate(block(), loss_fn).kept_bytes

    mapped = kept_bytes(torch.vmap(lambda length: torch.arange(32) < length))
    assert mapped == kept_bytes(lambda lengths: torch.arange(32) < lengths[:, None])


class Dropping(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.blocks, self.skips = nn.ModuleList(block() for _ in range(4)), skips

    def forward(self, x):
        for layer in self.blocks:
            if not self.skips(torch.rand([])):
                x = layer(x)
        return x


@pytest.mark.parametrize("skips", [lambda draw: draw < 0.9, lambda draw: draw.item() > 0.1])
def test_layers_that_a_random_number_may_skip_all_count(skips):
    model, x = Dropping(skips), torch.randn(64, 16)
    report = estimate(model, loss_on(x))
    assert report.kept_bytes == estimate(nn.Sequential(*model.blocks), loss_on(x)).kept_bytes
    assert report.assumptions == [COIN] and COIN in str(report)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.ModuleList(block() for _ in range(4))

    def forward(self, x):
        chosen, total = self.router(x).topk(2).indices, 0
        for index, expert in enumerate(self.experts):
            tokens, _ = torch.where(chosen == index)
            assert len(tokens) == 32
            total = total + expert(x[tokens]).sum()
        return total


def test_a_router_is_taken_to_spread_its_tokens_evenly():
    report = estimate(Experts(), loss_on(torch.randn(64, 16)))
    assert report.assumptions == [ROUTER] and [norm.on_kernels for norm in report.norms] == [1] * 4


@pytest.mark.long
@pytest.mark.slow
def test_transformers_grouped_experts_with_fp32_weights_under_autocast():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    tokens = torch.randint(100, (2, 16))
    report = estimate(
        transformers.MixtralForCausalLM(config), lambda model: model(tokens, labels=tokens).loss
    )
    assert [norm.on_kernels for norm in report.norms] == [1] * 3
    assert 0 < report.kept_bytes["normsurgery"] < report.kept_bytes["stock"]
