"""A norm that trains on torch's operators says so once, with the cause and the remedy."""

import warnings

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.models import DEVICE, randomised
from normsurgery import NormSurgeryWarning, apply_low_precision_norm


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.power = nn.Parameter(torch.ones(8)), 2

    def forward(self, x, unused=None):
        return x * (x.pow(self.power).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight


def changed(norm):
    norm.power = 4
    return norm


@pytest.mark.parametrize(
    ("build", "call", "message"),
    [
        (lambda: nn.LayerNorm(8), lambda norm, x: norm.double()(x.double()), "float64; use bfloat16"),
        (lambda: nn.LayerNorm(8), lambda norm, x: torch.func.vmap(norm)(x[None]), "torch.func"),
        (Rms, lambda norm, x: norm(x, 1), "arguments that the probe did not try"),
        (Rms, lambda norm, x: changed(norm)(x), "changed after surgery; apply surgery again"),
    ],
)
def test_one_warning_in_training_and_none_without_gradients(build, call, message):
    norm, x = apply_low_precision_norm(randomised(build())), torch.randn(4, 8, device=DEVICE)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error", NormSurgeryWarning)
        call(norm, x)
    with pytest.warns(NormSurgeryWarning, match=message) as caught:
        for _ in range(2):
            call(norm, x)
    assert len(caught) == 1


@pytest.mark.parametrize("build", [lambda: nn.LayerNorm(8), Rms])
@pytest.mark.parametrize(
    "record",
    [
        torch.jit.trace,
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: make_fx(model)(x),
    ],
)
@pytest.mark.filterwarnings("error::normsurgery.NormSurgeryWarning")
def test_export_and_tracing_stay_quiet(build, record):
    model, x = apply_low_precision_norm(randomised(nn.Sequential(build()))), torch.randn(4, 8, device=DEVICE)
    torch.testing.assert_close(record(model, x)(x), model(x))
