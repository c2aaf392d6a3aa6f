"""Which modules and functions a kernel can stand in for, and when. They are known by identity, never by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from normsurgery._compat import constant_while_compiling, has_hooks, has_hooks_or_wrapper
from normsurgery.notices import warn_of_a_costly_hook
from normsurgery.options import ComputeOptions
from normsurgery.patches import is_forward_of, is_torchs
from normsurgery.spec.activations import ACTIVATIONS

# Each function's activation, and its parameters after the input with their defaults.
_FUNCTIONS: list[tuple[Callable, str, dict[str, object]]] = [
    (functional.silu, "silu", {"inplace": False}),
    (functional.mish, "mish", {"inplace": False}),
    (functional.gelu, "gelu", {"approximate": "none"}),
    (functional.relu, "relu", {"inplace": False}),
    (functional.leaky_relu, "leaky_relu", {"negative_slope": 0.01, "inplace": False}),
    (functional.leaky_relu_, "leaky_relu_", {"negative_slope": 0.01}),
    (torch.relu, "relu", {}),
    (torch.relu_, "relu_", {}),
]
_IDENTITIES: tuple[Any, ...] = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class Activation(NamedTuple):
    name: str
    negative_slope: float
    in_place: bool


_MODULES = tuple(
    (
        row.module,
        dict(row.settings).get("approximate"),
        name.removesuffix("_tanh"),
        Activation(name, 0.01, False),
    )
    for name, row in ACTIVATIONS.items()
)


# No other class of module is a step by itself.
STEP_MODULES = (*_IDENTITIES, *(row.module for row in ACTIVATIONS.values()))


def activation_of(
    callee: object, args: tuple = (), kwargs: dict[str, object] | None = None
) -> Activation | None:
    """Return what `callee(x, *args, **kwargs)` computes. A subclass, or a patched class, may compute anything."""
    if isinstance(callee, nn.Module):
        cls = type(callee)
        for module, approximate, function, activation in _MODULES:
            if cls is module and (approximate is None or callee.approximate == approximate):
                if (
                    args
                    or kwargs
                    or not (is_forward_of(cls.forward, cls) and is_torchs(getattr(functional, function)))
                ):
                    return None
                in_place = callee.__dict__.get("inplace", False)
                if activation.name == "leaky_relu" or in_place:
                    slope = callee.negative_slope if activation.name == "leaky_relu" else 0.01
                    return _checked(activation.name, slope, in_place)
                return activation
        return None
    index = _function_index(callee)
    if index < 0:
        return None
    _, name, defaults = _FUNCTIONS[index]
    given = {**defaults, **dict(zip(defaults, args)), **(kwargs or {})}
    if len(given) != len(defaults) or len(args) + len(kwargs or ()) > len(defaults):
        return None
    if given.get("approximate", "none") != "none":
        return _checked("gelu_tanh", 0.01, False) if given["approximate"] == "tanh" else None
    in_place = name.endswith("_") or given.get("inplace", False)
    return _checked(name.rstrip("_"), given.get("negative_slope", 0.01), in_place)


def _checked(name: str, slope: object, in_place: object) -> Activation | None:
    return Activation(name, slope, bool(in_place)) if isinstance(slope, (int, float)) else None


@constant_while_compiling
def _function_index(callee: object) -> int:
    return next((index for index, row in enumerate(_FUNCTIONS) if row[0] is callee and is_torchs(callee)), -1)


def is_sigmoid(callee: object) -> bool:
    if isinstance(callee, nn.Module):
        return type(callee) is nn.Sigmoid and is_forward_of(nn.Sigmoid.forward, nn.Sigmoid)
    return _is_sigmoid_function(callee)


@constant_while_compiling
def _is_sigmoid_function(callee: object) -> bool:
    return callee is torch.sigmoid or callee is functional.sigmoid or callee is torch.special.expit


def why_unfusible(callee: object, activation: Activation | None, options: ComputeOptions) -> str:
    """Return why a norm with these options cannot run the activation in its kernel, or nothing."""
    if not options.fuse_activation:
        return "fuse_activation is off"
    if activation is None:
        return "what follows is not a plain SiLU, ReLU, LeakyReLU, GELU or Mish"
    return (
        "its activation has hooks or is wrapped"
        if isinstance(callee, nn.Module) and has_hooks_or_wrapper(callee)
        else ""
    )


def may_be_identity(callee: Any) -> bool:
    cls = type(callee)
    return cls in _IDENTITIES and is_forward_of(cls.forward, cls)


def is_identity(callee: Any) -> bool:
    return may_be_identity(callee) and (type(callee) is nn.Identity or callee.p == 0 or not callee.training)


def warn_of_hooks(module: nn.Module) -> None:
    """Call it where the module would have been fused. A hook that only collects features loses little."""
    if "forward" in module.__dict__ or (has_hooks(module) and torch.is_grad_enabled()):
        warn_of_a_costly_hook()
