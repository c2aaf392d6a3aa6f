"""Small models, and one training step of a model."""

import copy

import torch
from torch import nn

from normsurgery import apply_low_precision_norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


KINDS = ("groupnorm", "layernorm", "rmsnorm")


def randomised(model):
    """Ones and zeros in the norms hide faults."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, 1.0 if name.endswith("weight") else 0.0, 0.3)
    return model.to(DEVICE)


def small_net():
    """Takes `small_images`. It has a fusible GroupNorm, a LayerNorm and an RMSNorm, each with a consumer."""
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1), nn.Flatten()]
    return randomised(
        nn.Sequential(*layers, nn.LayerNorm(144), nn.Linear(144, 32), nn.RMSNorm(32), nn.Linear(32, 5))
    )


def small_images(batch=4):
    return torch.randn(batch, 3, 6, 6, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def autocast(dtype=torch.bfloat16):
    return torch.autocast(DEVICE, dtype or torch.bfloat16, enabled=dtype is not None)


def with_and_without_recompute(stock, **options):
    recomputed = apply_low_precision_norm(copy.deepcopy(stock), recompute_output=True, **options)
    return recomputed, apply_low_precision_norm(stock, **options)


def step(model, *inputs, dtype=None):
    """The output, then each parameter's gradient, under a loss that weights every element differently."""
    model.zero_grad()
    with autocast(dtype):
        y = model(*inputs)
    y = y if isinstance(y, torch.Tensor) else y[0]
    (y.float() * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sum().backward()
    return [y.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]
