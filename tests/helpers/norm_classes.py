"""Norm classes that are written as a line or two of `forward`."""

import contextvars
import copy
import math
import os
import random
import textwrap
import types

import torch
from torch import nn
from torch.nn import functional

from helpers.models import randomised
from normsurgery import apply_low_precision_norm

ROWS, IMAGES = (2, 5, 16), (2, 16, 3, 16)
LOG, TOTAL, VARIABLE = [], torch.zeros(()), contextvars.ContextVar("gain", default=1.0)


def module_of(body, arguments="x", name="Norm"):
    """An instance of a new class with that `forward`. It has `w`, `b`, `eps` and `groups`."""
    names = {
        "__name__": "research",
        "torch": torch,
        "F": functional,
        "math": math,
        "random": random,
        "LOG": LOG,
        "TOTAL": TOTAL,
        "VARIABLE": VARIABLE,
        "os": os,
        "config": types.SimpleNamespace(gain=1.0),
        "SETTINGS": {"gain": 1.0},
        "GAIN": 1.0,
    }
    exec("def rms(x, eps=1e-6):\n    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()", names)
    exec(f"def forward(self, {arguments}):\n{textwrap.indent(body, '    ')}", names)
    module = type(name, (nn.Module,), {"forward": names["forward"]})()
    module.w, module.b = (nn.Parameter(torch.ones(16)) for _ in range(2))
    module.eps, module.groups, module.history = 1e-3, 4, []
    return randomised(module)


def swapped(stock, **options):
    return apply_low_precision_norm(copy.deepcopy(stock), backend="triton", **options)


def globals_of(module):
    return type(module).forward.__globals__
