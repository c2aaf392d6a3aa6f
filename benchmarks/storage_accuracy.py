"""The error of dx and dW against float64, for each 8-bit format and way to round its scales."""

import torch

from normsurgery.tables import Table
from normsurgery.tools.accuracy import reference, relative_error
from normsurgery.tools.workloads import Workload, with_gradients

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
    found = {(kept, rounding): [] for kept in ("int8", "fp8") for rounding in ("up", "none", "down")}
    for workload, change in CASES.values():
        tensors = workload.random_tensors("cpu", mean=0)
        with torch.no_grad():
            tensors.weight.mul_(0.2).add_(1)
            tensors.bias.mul_(0.2)
            change(tensors)
        exact = reference(workload, tensors, torch.float64)
        for (kept, rounding), row in found.items():
            results = with_gradients(
                workload.ours(tensors, save_format=kept, scale_rounding=rounding), tensors
            )
            row.append((relative_error(results[1], exact[1]), relative_error(results[2], exact[2])))
    return found


if __name__ == "__main__":
    rows = [(*key, *(f"{dx:.2%} / {dw:.2%}" for dx, dw in row)) for key, row in errors().items()]
    print(Table(("format", "rounding", *CASES), rows))
