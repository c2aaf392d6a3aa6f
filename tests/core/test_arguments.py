"""Wrong arguments get a clear error, and reach no kernel."""

import pytest
import torch

from helpers.launches import kernels_run
from helpers.models import DEVICE
from normsurgery import functional

X = torch.zeros(2, 6, 4, device=DEVICE)


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "error", "message"),
    [
        ("group_norm", (X, 4), {}, ValueError, "6 channels are not divisible by num_groups=4"),
        ("group_norm", (X, 0), {}, ValueError, "num_groups must be a positive integer"),
        ("group_norm", (X[0, 0], 2), {}, ValueError, r"shape \(N, C, ...\)"),
        ("group_norm", (X, 2, X[0, 0]), {}, ValueError, r"weight must have shape \(6,\), not \(4,\)"),
        ("group_norm", (X.long(), 2), {}, TypeError, "not torch.int64"),
        ("group_norm", (X, 2), {"activation": "sillu"}, ValueError, "Did you mean 'silu'"),
        ("layer_norm", (X, 4, None, torch.ones(4, device="meta")), {}, ValueError, "bias is on meta"),
        ("layer_norm", (X, 4, X[0, 0].long()), {}, TypeError, "weight must be a floating-point"),
        ("layer_norm", (X, (5, 4)), {}, ValueError, "not the end of the input's shape"),
        ("layer_norm", ([1.0], 1), {}, TypeError, "not list"),
        ("rms_norm", (X, 4), {"eps": "1e-5"}, ValueError, "eps must be"),
        ("rms_norm", (X, 4), {"save_fromat": "int8"}, ValueError, "Did you mean 'save_format'"),
    ],
)
def test_wrong_arguments_are_refused_before_any_launch(function, arguments, keywords, error, message):
    with kernels_run() as launched, pytest.raises(error, match=message):
        getattr(functional, function)(*arguments, backend="triton", **keywords)
    assert not launched
