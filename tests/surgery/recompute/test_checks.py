"""A rebuild is checked against the tensor that it replaces, once for each norm."""

import copy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.models import DEVICE, randomised, step
from helpers.results import assert_identical, assert_same
from normsurgery import NormSurgeryWarning, apply_low_precision_norm

pytestmark = pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.norm, self.conv, self.between = nn.LayerNorm(32), nn.Conv1d(32, 4, 3), between

    def forward(self, x):
        h = self.between(self.norm(x))
        self.storage = StorageWeakRef(h.untyped_storage())
        return self.conv(h)


def both(between, **options):
    stock = randomised(Net(between))
    return [
        apply_low_precision_norm(copy.deepcopy(stock), recompute_output=recomputes, **options)
        for recomputes in (True, False)
    ]


def rows(seed=0):
    return torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def straight_through(y):
    signs = y.clone()
    signs.data = signs.data.sign()
    return signs


def masked_without_grad(y):
    masked = y.transpose(1, 2).contiguous()
    with torch.no_grad():
        masked[:, :, :4] = 0
    return functional.pad(masked, (2, 0))


def output_changed_through_data(y):
    y.data[0, 0, 0] += 1
    return y


@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize("between", [straight_through, masked_without_grad, output_changed_through_data])
def test_a_tensor_changed_behind_autograds_back_is_kept_with_one_warning(between, save_format):
    recomputed, plain = both(between, save_format=save_format)
    with pytest.warns(NormSurgeryWarning, match="rebuilt tensor differs") as caught:
        for seed in range(3):
            assert_identical(step(recomputed, rows(seed)), step(plain, rows(seed)))
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["Squeeze", "Transpose", "View", "Clone"])
def test_a_users_function_is_not_taken_for_torchs_by_its_name(name):
    passes = {"forward": lambda ctx, x: x.flip(1), "backward": lambda ctx, gradient: gradient.flip(1)}
    function = type(name, (torch.autograd.Function,), {key: staticmethod(f) for key, f in passes.items()})
    recomputed, plain = both(function.apply)
    assert_identical(step(recomputed, rows()), step(plain, rows()))


class Reads(TorchDispatchMode):
    """Counts the operators that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.count += isinstance(result, bool | int | float)
        return result


@pytest.mark.parametrize("save_format", ["half", "int8"])
def test_only_the_first_step_reads_a_value(save_format, kernels):
    recomputed, plain = both(lambda y: functional.pad(y, (2, 0)), save_format=save_format, backend="triton")
    counts = []
    for seed in range(3):
        with Reads() as reads:
            result = recomputed(rows(seed))
        counts.append(reads.count)
        assert recomputed.storage.expired() and result.requires_grad
    assert counts[0] > 0 and counts[1:] == [0, 0]
    assert_same(step(recomputed, rows()), step(plain, rows()), 0 if save_format == "half" else 0.02)
