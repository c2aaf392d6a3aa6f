"""Norm classes other than torch's: how to describe one, find its description, and run it."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery.core.arguments import DTYPES, autocast_dtype
from normsurgery.core.routes import is_exporting
from normsurgery.dispatch import dispatch
from normsurgery.modules import LowPrecision, ready_to_script
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.patches import is_forward_of
from normsurgery.spec import Call, Operands
from normsurgery.surgery.activations import activation_name, is_observed, why_unfusible
from normsurgery.surgery.classes import derivations_of, scripting_as, subclass

LIBRARIES = ("diffusers", "timm", "transformers")
# Each MPT checkpoint on the hub brings a copy of these, so their module has no fixed name.
FOUNDRY_CLASSES = ("LPLayerNorm", "LPRMSNorm")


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
    casts_back: bool = False  # under autocast too, the result has the input's dtype


Describe = Callable[[Any], NormSpec]
Methods = tuple[tuple[type, str, Callable], ...]
_registered: dict[type, tuple[Describe, ...]] = {}
_classes: dict[tuple, type] = {}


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
    library = "llmfoundry" if owner.__name__ in FOUNDRY_CLASSES else owner.__module__.partition(".")[0]
    if library not in (*LIBRARIES, "llmfoundry"):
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
    if spec.casts_back:
        y = y.to(x.dtype)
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
    acting = [module for module in spec.then if not _is_identity(module)]
    if spec.kind != "groupnorm" or len(acting) != 1:
        return None, "its output does not go straight to an activation"
    reason = why_unfusible(acting[0], options)
    return None if reason else activation_name(acting[0]), reason


def _is_identity(module: nn.Module) -> bool:
    return (
        type(module) is nn.Identity
        and is_forward_of(nn.Identity.forward, nn.Identity)
        and not is_observed(module)
    )


def spec_of(module: Any) -> NormSpec | None:
    """Of a module that surgery has adapted."""
    if adapted not in derivations_of(module):
        return None
    return module.low_precision_descriptions[module.low_precision_description](module)


def adapted(base: type, is_probed: bool = False) -> type:
    """The derivation for a norm that has a description. Unpickling calls it without a probe."""
    known, methods = descriptions(base), _methods_of(base)
    if not known:
        warn_once(f"{base.__qualname__} runs its own forward: call register_norm before loading the model.")
        return base
    if (base, methods, known) not in _classes:
        if not (is_probed or is_forward_of(base.forward, forward_owner(base))):  # type: ignore[attr-defined]
            warn_once(f"{base.__qualname__} runs its own forward, which is patched: apply surgery again.")
            return base
        _classes[base, methods, known] = _adapted(base, methods, known)
    return _classes[base, methods, known]


def _methods_of(cls: type) -> Methods:
    """`forward`, and the methods that it may call, in this class and those above it."""
    found, names = [], ["forward"]
    for name in names:
        for owner in cls.__mro__:
            if (owner is cls or name in vars(owner)) and owner not in nn.Module.__mro__:
                if inspect.isfunction(function := getattr(owner, name, None)):
                    found.append((owner, name, function))
                    names += [
                        used for used in inspect.unwrap(function).__code__.co_names if used not in names
                    ]
    return tuple(found)


def is_patched(norm: Any) -> bool:
    """Whether one of the methods that were probed has been replaced since."""
    for owner, name, function in norm.low_precision_methods:
        if getattr(owner, name) is not function:
            return True
    return False


def _adapted(base: Any, methods: Methods, known: tuple[Describe, ...]) -> type:
    input_name, run = list(inspect.signature(base.forward).parameters)[1], _run_adapted

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        y = run(self, args, kwargs, input_name)
        return base.forward(self, *args, **kwargs) if y is None else y

    members = {"low_precision_methods": methods, "low_precision_descriptions": known}
    return subclass(base, adapted, _Adapted, forward=scripting_as(base.forward, forward), **members)


class _Adapted(LowPrecision):
    def __prepare_scriptable__(self) -> Any:
        return ready_to_script(self, is_patched(self))


def _run_adapted(norm: Any, args: tuple, kwargs: dict[str, Any], input_name: str) -> Tensor | None:
    """None for a call that the class's own `forward` has to take."""
    x = args[0] if args else kwargs.get(input_name)
    # A wrapper may still hold our `forward` after the class was restored.
    if not isinstance(norm, _Adapted) or len(args) + len(kwargs) != 1 or not isinstance(x, Tensor):
        return None
    if is_exporting(x) or is_patched(norm):
        return None
    spec = norm.low_precision_descriptions[norm.low_precision_description](norm)  # type: ignore[attr-defined]
    return run_spec(spec, x, norm.low_precision) if _is_as_probed(spec, x) else None


def _is_as_probed(spec: NormSpec, x: Tensor) -> bool:
    if (spec.channels_first and x.dim() != 4) or x.dtype not in DTYPES:
        return False
    # Each class has its own rule for the output's dtype when input and weight differ, and later layers
    # rely on it. Under autocast they do not.
    weight = spec.weight
    return (
        weight is None
        or weight.dtype == x.dtype
        or (weight.dtype in DTYPES and autocast_dtype(x) is not None)
    )
