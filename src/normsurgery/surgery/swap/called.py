"""Norms that a module calls as functions, as in `F.layer_norm(x, ...)`.

The module gets a `CalledNorm` for each kind, which holds the options. The fusing pass then replaces those calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor, nn
from torch.nn import functional

from normsurgery import pickles
from normsurgery.modules import SWAPS, LowPrecision
from normsurgery.options import ComputeOptions
from normsurgery.patches import FUNCTION_NAMES
from normsurgery.spec import Call, Parameters

# This attribute holds a dict, so that they are not the module's children.
CALLED_NORMS = "low_precision_calls"


class CalledNorm(LowPrecision, nn.Module):
    """It stands for all the calls of one of torch's three functions that one module makes."""

    def __init__(self, kind: str, options: ComputeOptions) -> None:
        super().__init__()
        self.kind, self.low_precision = kind, options
        self.low_precision_stock = next(cls for cls in SWAPS if cls.__name__.lower() == kind)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        return pickles.reduced("called norm", self.kind, self.low_precision)


def called_norms(module: nn.Module) -> dict[str, CalledNorm]:
    return module.__dict__.get(CALLED_NORMS) or {}


def taken_norms(model: nn.Module) -> Iterator[LowPrecision]:
    """Yield the swapped modules, and what stands for each module's calls."""
    for module in model.modules():
        yield from [module] if isinstance(module, LowPrecision) else called_norms(module).values()


def kind_of_function(callee: object) -> str | None:
    for kind, name in FUNCTION_NAMES.items():
        if callee is getattr(functional, name) or callee is getattr(torch, name):
            return kind
    return None


def bound_arguments(
    kind: str, args: tuple, kwargs: dict[str, object]
) -> tuple[object, Call, Parameters] | None:
    """Return the input and the rest. None if the arguments are not those of the function in `torch.nn.functional`."""
    try:
        return _BINDERS[kind](*args, **kwargs)
    except TypeError:
        return None


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple:
    return input, Call("groupnorm", num_groups, eps), Parameters(weight, bias)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple:
    return input, Call("layernorm", tuple(normalized_shape), eps), Parameters(weight, bias)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> tuple:
    return input, Call("rmsnorm", tuple(normalized_shape), eps), Parameters(weight)


_BINDERS: dict[str, Callable] = {"groupnorm": _group_norm, "layernorm": _layer_norm, "rmsnorm": _rms_norm}
