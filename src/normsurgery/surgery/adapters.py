"""Norm classes other than torch's: how to describe one, find its description, and run it."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery.core.arguments import autocast_dtype
from normsurgery.core.routes import is_exporting
from normsurgery.dispatch import dispatch
from normsurgery.modules import LowPrecision
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Operands
from normsurgery.surgery.activations import activation_name, is_observed, why_unfusible
from normsurgery.surgery.classes import derivations_of, original_class, scripting_as, subclass

LIBRARIES = ("diffusers", "timm", "transformers")


class NormSpec(NamedTuple):
    """What a module's `forward(x)` computes."""

    kind: str  # "groupnorm", "layernorm" or "rmsnorm"
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    num_groups: int = 1
    normalized_shape: Sequence[int] | None = None  # by default the weight's shape, or else the last dimension
    unit_offset: bool = False  # a LayerNorm or RMSNorm that scales by 1 + weight
    channels_first: bool = False  # a LayerNorm or RMSNorm over C of (N, C, H, W)
    then: tuple[nn.Module, ...] = ()  # modules that the result goes through


Describe = Callable[[Any], NormSpec]
_registered: dict[type, tuple[Describe, ...]] = {}


def register_norm(cls: type[nn.Module], describe: Describe) -> None:
    """Let surgery take modules of `cls`, where `describe(module)` returns their `NormSpec`.

    Surgery checks the description against each module's own `forward`, and skips it on a mismatch.
    `describe` runs on every call, so it should only read attributes.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_norm needs a subclass of torch.nn.Module, not {cls!r}.")
    if not callable(describe):
        raise TypeError(f"describe must be a function from a module to a NormSpec, not {describe!r}.")
    _registered[cls] = (describe,)


def forward_owner(cls: type) -> type:
    return next(base for base in cls.__mro__ if "forward" in vars(base))


def descriptions(cls: type) -> tuple[Describe, ...]:
    """What a class may compute; a probe decides which. Pickles hold the position of the one chosen."""
    owner = forward_owner(cls)
    for base in cls.__mro__[: cls.__mro__.index(owner) + 1]:
        if base in _registered:
            return _registered[base]
    library = owner.__module__.partition(".")[0]
    if library not in LIBRARIES:
        return ()
    return importlib.import_module(f"normsurgery.integrations.{library}").descriptions(owner)


def run_spec(
    spec: NormSpec, x: Tensor, options: ComputeOptions, run: Callable[..., Tensor] = dispatch
) -> Tensor:
    activation = fused_activation(spec, options)[0] if spec.then else None
    if spec.channels_first:
        x = x.permute(0, 2, 3, 1)
    over = spec.num_groups if spec.kind == "groupnorm" else row_shape(spec) or x.shape[-1:]
    y = run(
        Call(spec.kind, over, spec.eps, activation, spec.unit_offset),
        Operands(x, spec.weight, spec.bias),
        options,
    )
    if spec.kind == "rmsnorm" and not x.is_contiguous():
        y = _laid_out_like(x, y)
    if spec.channels_first:
        y = y.permute(0, 3, 1, 2)
    for module in spec.then if activation is None else ():
        y = module(y)
    return y


def _laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """RMSNorm classes are written elementwise, so they keep a permuted layout, and a later view may need it."""
    laid_out = torch.empty_like(x, dtype=y.dtype)
    return y if laid_out.is_contiguous() else laid_out.copy_(y)


def row_shape(spec: NormSpec) -> tuple[int, ...]:
    """Empty where the module takes rows of any width."""
    if spec.normalized_shape is not None:
        return tuple(spec.normalized_shape)
    return () if spec.weight is None else tuple(spec.weight.shape)


def fused_activation(spec: NormSpec, options: ComputeOptions) -> tuple[str | None, str]:
    """The activation that `spec.then` amounts to if it can run in the norm's kernel, or else why not."""
    acting = [module for module in spec.then if type(module) is not nn.Identity or is_observed(module)]
    if spec.kind != "groupnorm" or len(acting) != 1:
        return None, "its output does not go straight to an activation"
    reason = why_unfusible(acting[0], options)
    return None if reason else activation_name(acting[0]), reason


def spec_of(module: Any) -> NormSpec | None:
    """Of a module that surgery has adapted."""
    if adapted not in derivations_of(module):
        return None
    return descriptions(original_class(module))[module.low_precision_description](module)


def adapted(base: type) -> type:
    """The derivation for a norm that has a description."""
    known = descriptions(base)
    if not known:
        warn_once(f"{base.__qualname__} runs its own forward: call register_norm before loading the model.")
        return base
    return _adapted(base, base.forward, known)  # type: ignore[attr-defined]


@functools.cache
def _adapted(base: type, own_forward: Callable, known: tuple[Describe, ...]) -> type:
    input_name = list(inspect.signature(own_forward).parameters)[1]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get(input_name)
        is_taken = isinstance(self, LowPrecision)  # not so if a wrapper holds this `forward` after restoring
        if is_taken and len(args) + len(kwargs) == 1 and isinstance(x, Tensor) and not is_exporting(x):
            spec = known[self.low_precision_description](self)
            if _is_as_probed(spec, x):
                return run_spec(spec, x, self.low_precision)
        return own_forward(self, *args, **kwargs)

    return subclass(base, adapted, LowPrecision, forward=scripting_as(own_forward, forward))


def _is_as_probed(spec: NormSpec, x: Tensor) -> bool:
    if spec.channels_first and x.dim() != 4:
        return False
    # Each class has its own rule for the output's dtype when input and weight differ, and later layers
    # rely on it. Under autocast they do not.
    return spec.weight is None or spec.weight.dtype == x.dtype or autocast_dtype(x) is not None
