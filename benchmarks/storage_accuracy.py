"""The error of dx and dW against float64, for each 8-bit format and way to round its scales."""

import torch
from torch import nn

from normsurgery import apply_low_precision_norm
from normsurgery.kernel_tools.accuracy import reference, relative_error
from normsurgery.kernel_tools.workloads import Workload, with_gradients
from normsurgery.tables import Table

LAYER = Workload("layernorm", (1024, 1024))
IMAGE = Workload("groupnorm", (4, 320, 32, 32), activation="silu")


def gaussian(tensors):
    pass


def outlier_channels(tensors):
    """One column in 128 is 30 times the others, as in a language model's residual stream."""
    tensors.x[:, ::128] *= 30


def correlated(tensors):
    """Most of dy is what the norm projects out again, so errors in x̂ weigh most on dx."""
    tensors.dy.copy_(tensors.weight * tensors.x + 0.3 * tensors.dy)


CASES = {
    "Gaussian": (LAYER, gaussian),
    "outlier channels": (LAYER, outlier_channels),
    "dy correlated with x": (LAYER, correlated),
    "GroupNorm + SiLU": (IMAGE, gaussian),
    "GroupNorm + ReLU": (IMAGE.but(activation="relu"), gaussian),
}


def errors():
    """(dx, dW) for each case, by (format, rounding)."""
    by_format = {(kept, rounding): [] for kept in ("int8", "fp8") for rounding in ("up", "none", "down")}
    for workload, change in CASES.values():
        tensors = workload.random_tensors("cpu", mean=0)
        with torch.no_grad():
            tensors.weight.mul_(0.2).add_(1)
            tensors.bias.mul_(0.2)
            change(tensors)
        exact = reference(workload, tensors, torch.float64)
        for (kept, rounding), row in by_format.items():
            results = with_gradients(
                workload.ours(tensors, save_format=kept, scale_rounding=rounding), tensors
            )
            row.append((relative_error(results[1], exact[1]), relative_error(results[2], exact[2])))
    return by_format


class Shortcut(nn.Module):
    """As in a ResNet block, a convolution reads the norm's input."""

    def __init__(self, channels):
        super().__init__()
        self.norm, self.shortcut = nn.GroupNorm(32, channels), nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return self.norm(x) + self.shortcut(x)


def shared_input_error(save_format):
    """Of the shortcut's weight gradient, when it reads its input from the norm's codes."""
    torch.manual_seed(0)
    block, x, dy = Shortcut(IMAGE.shape[1]), torch.randn(IMAGE.shape), torch.randn(IMAGE.shape)

    def gradient():
        return torch.autograd.grad(block(x.requires_grad_().clone()), block.shortcut.weight, dy)[0]

    exact = gradient()
    apply_low_precision_norm(block, save_format=save_format, recompute_output=True)
    return relative_error(gradient(), exact)


if __name__ == "__main__":
    rows = [(*key, *(f"{dx:.2%} / {dw:.2%}" for dx, dw in row)) for key, row in errors().items()]
    print(Table(("format", "rounding", *CASES), rows))
    for save_format in ("int8", "fp8"):
        print(f"A shared input with {save_format}: {shared_input_error(save_format):.2%}")
