"""A patch on a class counts, whether it is older than surgery or newer."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

from helpers.launches import fused_in_kernels, kernels_run
from helpers.models import randomised, small_images, step
from helpers.processes import python
from helpers.results import assert_same
from normsurgery import NormSpec, NormSurgeryWarning, apply_low_precision_norm, register_norm, summary


class Subclass(nn.LayerNorm):
    pass


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6))

    def normalise(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def forward(self, x):
        return self.normalise(x) * self.weight


register_norm(Adapted, lambda module: NormSpec("rmsnorm", 1e-6, module.weight))


def net():
    norms = nn.LayerNorm(6), nn.Tanh(), Subclass(6), nn.Tanh(), nn.RMSNorm(6), nn.Tanh(), Adapted()
    return randomised(nn.Sequential(nn.GroupNorm(1, 3), nn.SiLU(), *norms))


def shift(monkeypatch, cls, name):
    old = getattr(cls, name)
    monkeypatch.setattr(
        cls, name, functools.wraps(old)(lambda self, x: old(self, x).roll(1, -1) + 0.5), False
    )


# The statuses of the five norms, by their first letters.
PATCHES = [
    (nn.GroupNorm, "forward", "stttt"),
    (nn.LayerNorm, "forward", "fsstt"),
    (Subclass, "forward", "ftstt"),
    (nn.RMSNorm, "forward", "fttst"),
    (Adapted, "forward", "fttts"),
    (Adapted, "normalise", "fttts"),
    (nn.SiLU, "forward", "ttttt"),
    (nn.Sequential, "forward", "ttttt"),
    (nn.GroupNorm, "__call__", "ttttt"),
    (nn.SiLU, "__call__", "ttttt"),
]


@pytest.mark.parametrize(("cls", "name", "statuses"), PATCHES)
@pytest.mark.parametrize("surgery_first", [True, False])
def test_the_patched_function_runs(cls, name, statuses, surgery_first, monkeypatch):
    stock = net()
    model, unpatched = apply_low_precision_norm(copy.deepcopy(stock), backend="triton"), stock(small_images())
    shift(monkeypatch, cls, name)
    if not surgery_first:
        apply_low_precision_norm(model, backend="triton")
    assert not torch.allclose(stock(small_images()), unpatched, atol=0.01)
    assert_same(step(model, small_images()), step(stock, small_images()))
    assert "".join(entry.status[0] for entry in summary(model)) == statuses
    with kernels_run() as launched:
        assert ("silu" in fused_in_kernels(model, small_images())) == (statuses[0] == "f")
    assert len(launched) == 5 - statuses.count("s")
    monkeypatch.undo()
    assert_same([model(small_images())], [unpatched])
    assert not surgery_first or summary(model).counts == {"fused": 1, "taken": 4}


@pytest.mark.long_if("LayerNorm|RMSNorm")
@pytest.mark.parametrize(("cls", "name"), [row[:2] for row in PATCHES[:8]])
@pytest.mark.slow
def test_a_patch_under_torch_compile(cls, name, monkeypatch):
    torch.compiler.reset()
    stock = net()
    compiled = torch.compile(apply_low_precision_norm(copy.deepcopy(stock)), backend="eager", fullgraph=True)
    shift(monkeypatch, cls, name)
    assert_same([compiled(small_images())], [stock(small_images())])


def test_a_diffusers_block_that_is_patched_afterwards(monkeypatch):
    cls = pytest.importorskip("diffusers.models.resnet").ResnetBlock2D
    model = apply_low_precision_norm(randomised(cls(in_channels=3, temb_channels=None, groups=1)))
    monkeypatch.setattr(cls, "forward", lambda self, x, *, offset: x + offset)
    assert torch.equal(model(small_images(), offset=1), small_images() + 1)
    assert summary(model).counts == {"taken": 2}


class Doubled(nn.GroupNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_subclass_with_its_own_call():
    stock = randomised(nn.Sequential(Doubled(1, 3), nn.SiLU()))
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
    assert fused_in_kernels(model, small_images()) == ["none"]
    assert_same(step(model, small_images()), step(stock, small_images()))


def test_a_pickle_that_is_loaded_after_a_patch(monkeypatch):
    stock = net()
    stored = pickle.dumps(apply_low_precision_norm(copy.deepcopy(stock)))
    shift(monkeypatch, Adapted, "forward")
    with pytest.warns(NormSurgeryWarning, match="is patched"):
        assert_same([pickle.loads(stored)(small_images())], [stock(small_images())])


@pytest.mark.parametrize("cls", [nn.GroupNorm, Adapted])
def test_scripting_does_not_drop_a_newer_patch_in_silence(cls, monkeypatch):
    model = apply_low_precision_norm(net())
    shift(monkeypatch, cls, "forward")
    with pytest.raises(RuntimeError, match="patched after surgery"):
        torch.jit.script(model)


def test_a_patch_that_is_older_than_the_import():
    script = """
import torch
from torch import nn
nn.GroupNorm.forward = lambda self, x: x + 1
nn.SiLU.forward = nn.ReLU.forward
from normsurgery import apply_low_precision_norm, summary
model, x = nn.Sequential(nn.GroupNorm(1, 2), nn.SiLU(), nn.LayerNorm(4)), torch.randn(3, 2, 4)
expected = model(x)
torch.testing.assert_close(apply_low_precision_norm(model)(x), expected)
print(summary(model)[0].reason)
"""
    assert "GroupNorm.forward is patched" in python("-c", script)


def halving(function):
    return lambda *args, **kwargs: function(*args, **kwargs) / 2


class HalvingNorms(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_norm = getattr(function, "__name__", "") in ("layer_norm", "group_norm", "rms_norm")
        return (halving(function) if is_norm else function)(*args, **(kwargs or {}))


@pytest.mark.both_stacks("each torch keeps its function modes in its own way")
@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "rms_norm", "a mode"])
def test_whoever_intercepts_torchs_functions_still_runs(name):
    stock, x = net(), small_images()
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
    plain = step(model, x)
    function = getattr(nn.functional, name, None)
    with mock.patch.object(nn.functional, name, halving(function)) if function else HalvingNorms():
        assert_same(step(model, x), step(stock, x))
        assert not torch.allclose(model(x), plain[0])
    with kernels_run() as launched:
        assert_same(step(model, x), plain)
    assert launched.count("row_forward") == 4


@pytest.mark.parametrize("index", [0, 1])
def test_a_child_that_is_compiled_on_its_own_runs_compiled(index):
    stock, x = net(), small_images()
    model = apply_low_precision_norm(copy.deepcopy(stock))
    model[index].compile(backend="eager")
    with mock.patch.object(
        model[index], "_compiled_call_impl", wraps=model[index]._compiled_call_impl
    ) as call:
        assert_same(step(model, x), step(stock, x))
    assert call.call_count == 1
