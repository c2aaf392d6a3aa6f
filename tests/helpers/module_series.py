"""A series of calls of one swapped model. Each differs from the last in one thing, and must match a fresh model."""

import contextlib
import copy
import dataclasses
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import ptx_machine
from helpers.launches import forget_plans
from helpers.models import DEVICE, randomised
from helpers.series_work import BF16, FP16, FP32, laid_out
from normsurgery import apply_low_precision_norm, notices
from normsurgery.backends.plans import Tuning
from normsurgery.backends.settings import override
from normsurgery.core import kept
from normsurgery.tools.baselines import CudaNorms


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(16)), 1e-5

    def forward(self, x):
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight).to(
            x.dtype
        )


class Net(nn.Module):
    """The same input goes to a fused norm, an unfused one, a hand-written one and torch's function."""

    def __init__(self):
        super().__init__()
        self.fused, self.act, self.drop = nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(0.0)
        self.conv, self.alone, self.own = nn.Conv2d(8, 8, 1), nn.LayerNorm(16), OwnNorm()

    def forward(self, x, added):
        fused = self.conv(self.drop(self.act(self.fused(x + added))))
        return fused, self.alone(x), self.own(x), F.rms_norm(x, (16,), self.own.weight, self.own.eps)


def _doubling(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


PATCHES = {
    None: contextlib.nullcontext,
    "function": lambda: mock.patch.object(F, "layer_norm", _doubling(F.layer_norm)),
    "operator": lambda: mock.patch.object(torch, "group_norm", _doubling(torch.group_norm)),
    "class": lambda: mock.patch.object(nn.LayerNorm, "forward", _doubling(nn.LayerNorm.forward)),
    "activation": lambda: mock.patch.object(F, "silu", _doubling(F.silu)),
    "own function": lambda: mock.patch.object(F, "rms_norm", _doubling(F.rms_norm)),
    "CUDA's rules": CudaNorms,
    "plan": lambda: override(tuning=Tuning(tile_elements=512)),
}
# The first value of each is where a series starts, and where it returns after each change.
CHOICES = {
    "dtype": (FP32, BF16),
    "layout": ("dense", "misaligned", "sliced", "permuted", "negated"),
    "shape": ((2, 8, 4, 16), (1, 8, 8, 16)),
    "is trained": (True, False),
    "added dtype": (FP32, BF16),
    "added layout": ("dense", "misaligned"),
    "gradient layout": ("dense", "misaligned", "permuted", "negated"),
    "saved layout": (None, "dense", "misaligned", "sliced", "negated"),
    "weight layout": ("dense", "misaligned"),
    "weight is trained": (True, False),
    "has bias": (True, False),
    "eps": (1e-5, 0.5),
    "groups": (2, 4),
    "activation": (nn.SiLU, nn.ReLU),
    "hook": (None, "fused", "act", "conv"),
    "patch": tuple(PATCHES),
    "training": (True, False),
    "grad": (torch.enable_grad, torch.no_grad, torch.inference_mode),
    "autocast": (BF16, FP16, None),
    "save_format": ("half", "int8"),
}
START = {name: values[0] for name, values in CHOICES.items()}
CHANGES = [{name: value} for name, values in CHOICES.items() for value in values[1:]]


def _set_up(model, now):
    """Each call gets new parameter objects."""
    generator = torch.Generator().manual_seed(0)
    for norm, width in ((model.fused, 8), (model.alone, 16), (model.own, 16)):
        weight, bias = (
            laid_out(row.to(DEVICE), now["weight layout"])
            for row in torch.randn(2, width, generator=generator)
        )
        norm.weight, norm.eps = nn.Parameter(weight, now["weight is trained"]), now["eps"]
        if norm is not model.own:
            norm.bias = nn.Parameter(bias) if now["has bias"] else None
        if norm.low_precision.save_format != now["save_format"]:
            norm.low_precision = dataclasses.replace(norm.low_precision, save_format=now["save_format"])
    model.fused.num_groups, model.act = now["groups"], now["activation"]()
    model.train(now["training"]).zero_grad()
    x, added = (
        torch.randn(now["shape"], generator=generator),
        torch.randn(now["shape"][0], 8, 1, 1, generator=generator),
    )
    x = laid_out(x.to(DEVICE, now["dtype"]), now["layout"]).requires_grad_(now["is trained"])
    return x, laid_out(added.to(DEVICE, now["added dtype"]), now["added layout"])


def _handing_back(layout):
    """Backward gets each saved tensor in that layout."""
    if layout is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        torch.Tensor.detach, lambda tensor: laid_out(tensor, layout)
    )


def _results(model, now):
    x, added = _set_up(model, now)
    hooked = model.get_submodule(now["hook"]) if now["hook"] else nn.Identity()
    with (
        hooked.register_forward_pre_hook(lambda module, args: args[0] * 1.001),
        torch.autocast(DEVICE, now["autocast"] or BF16, enabled=now["autocast"] is not None),
        now["grad"](),
        PATCHES[now["patch"]](),
        _handing_back(now["saved layout"]),
        notices.silenced(),
    ):
        outputs = model(x, added)
    plans = [getattr(getattr(y.grad_fn, "backend", None), "spec", None) for y in outputs]
    if trained := [y for y in outputs if y.requires_grad]:
        for y in trained:
            y.register_hook(lambda gradient: laid_out(gradient.contiguous(), now["gradient layout"]))
        sum((y.float() * torch.arange(16, device=DEVICE).cos()).square().sum() for y in trained).backward()
    tensors = [*outputs, x.grad, *(parameter.grad for parameter in model.parameters())]
    return [t if t is None else (t.dtype, t.stride(), t.requires_grad, t.tolist()) for t in tensors], plans


def mismatches(backend, changes=CHANGES, damage=contextlib.nullcontext):
    """Return the changes after which a model that has run before differs from a fresh one in any bit, or raises."""
    torch.manual_seed(0)
    stock, found = randomised(Net()), []
    used = apply_low_precision_norm(copy.deepcopy(stock), backend=backend)
    for change in changes:
        forget_plans()
        expected = _results(apply_low_precision_norm(copy.deepcopy(stock), backend=backend), START | change)
        forget_plans()
        try:
            with damage():
                _results(used, START), _results(used, START)
                if _results(used, START | change) != expected:
                    found.append(change)
        except (RuntimeError, TypeError, AttributeError):
            found.append(change)
    forget_plans()
    return found


def mismatches_as_ptx(changes, alignment=kept.ALIGNMENT):
    with ptx_machine.executing() as runs:
        return mismatches("triton", changes, lambda: mock.patch.object(kept, "ALIGNMENT", alignment)), len(
            runs
        )
