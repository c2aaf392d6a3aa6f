"""It runs after the snippets of docs/recipes.md that make `song`, in a process that can import PhysicsNeMo."""

import copy

import torch

from helpers.launches import kernels_run
from helpers.models import DEVICE, randomised
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm, restore_torch_norms, summary


def check(song):
    stock = randomised(restore_torch_norms(copy.deepcopy(song)))
    for parameter in stock.parameters():  # some convolutions start at zero
        parameter.data += 0.05 * torch.randn_like(parameter)
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton", recompute_output=True)
    inputs = torch.randn(1, 3, 16, 16, device=DEVICE), torch.ones(1, device=DEVICE), None

    def results(each):
        torch.manual_seed(0)
        y = each(*inputs)
        return [y, *torch.autograd.grad(y.square().sum(), [*each.parameters()], materialize_grads=True)]

    with kernels_run() as launched:
        assert_same(results(model), results(stock), 1e-3)
    norms = sum(type(module).__name__ == "GroupNorm" for module in stock.modules())
    assert launched.count("group_forward") == launched.count("group_backward") == len(summary(model)) == norms
    with torch.no_grad():
        assert torch.equal(model.eval()(*inputs), stock.eval()(*inputs))
    print(f"All {norms} norms ran on the kernels.")
