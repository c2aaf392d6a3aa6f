"""Telling a function or a method from one that other code has put in its place."""

from __future__ import annotations

import re
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.nn import functional

from normsurgery._compat import constant_while_compiling, count_function_modes, function_modes

FUNCTION_IS_PATCHED = "torch's own function is patched, or a TorchFunctionMode is active; undo that"
FUNCTION_NAMES = {"groupnorm": "group_norm", "layernorm": "layer_norm", "rmsnorm": "rms_norm"}

# Composer's own low-precision classes: the stock norm after a cast.
COMPOSER_NORMS = re.compile(r"composer\.algorithms\..*\.LP(Group|Layer)Norm")


# Saves time on every call. It has only torch's classes and ours, which live as long as the process.
_own_forwards: dict[type, object] = {}


def _origin(function: object) -> str:
    """Return where it was written. Nothing for a wrapper, which has copied its names from what it wraps."""
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__qualname__}"


@constant_while_compiling
def is_forward_of(function: object, cls: type) -> bool:
    """Return whether it is the `forward` in the source of `cls`. A patch may be older than this module's import."""
    if _own_forwards.get(cls) is function:
        return True
    is_own = _origin(function) == f"{cls.__module__}.{cls.__qualname__}.forward"
    if is_own and cls.__module__.startswith(("torch.", "normsurgery.")):
        _own_forwards[cls] = function
    return is_own


@constant_while_compiling
def computes_as(function: object, stock: type) -> bool:
    """Return whether a norm with this `forward` computes what torch's class does."""
    return is_forward_of(function, stock) or bool(
        COMPOSER_NORMS.fullmatch(_origin(function).removesuffix(".forward"))
    )


@constant_while_compiling
def is_unedited(function: Any, code: object, defaults: object) -> bool:
    """A notebook's autoreload gives a function other code, and leaves it the same object."""
    return function.__code__ is code and function.__defaults__ == defaults


@constant_while_compiling
def is_torchs(function: object) -> bool:
    """Return whether it is one of torch's own functions, and not a wrapper that has copied its name."""
    if isinstance(function, BuiltinFunctionType):
        return str(function.__module__).partition(".")[0] == "torch"
    return isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(
        "torch."
    )


def is_function_patched(kind: str) -> bool:
    """Return whether other code is waiting for torch's function for that kind of norm, or for any function."""
    name = FUNCTION_NAMES[kind]
    if not (is_torchs(getattr(functional, name)) and is_torchs(getattr(torch, name))):
        return True
    return count_function_modes() > 0 and not all([_only_looks(type(mode)) for mode in function_modes()])


@constant_while_compiling
def _only_looks(mode: type) -> bool:
    return mode.__module__.startswith(("torch.", "normsurgery."))


def computes_only(mode: type) -> bool:
    """Return whether that function mode records nothing: it is torch's for a default device, or one of ours."""
    return mode.__module__.startswith(("torch.utils._device", "normsurgery."))
