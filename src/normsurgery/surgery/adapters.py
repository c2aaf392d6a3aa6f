"""Norm classes other than torch's: how to describe one, find its description, and run it."""

from __future__ import annotations

import importlib
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery.core.arguments import DTYPES, autocast_dtype
from normsurgery.core.routes import is_exporting
from normsurgery.dispatch import dispatch
from normsurgery.listeners import LISTENERS
from normsurgery.modules import LowPrecision, ready_to_script
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.patches import is_forward_of, is_unedited
from normsurgery.spec import Call, Inputs, Parameters, changed
from normsurgery.surgery.activations import Activation, activation_of, is_identity, is_observed, why_unfusible
from normsurgery.surgery.classes import scripting_as, subclass

LIBRARIES = ("diffusers", "timm", "transformers")
# Each MPT checkpoint on the hub brings a copy of these, so their module has no fixed name.
FOUNDRY_CLASSES = ("LPLayerNorm", "LPRMSNorm")
INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class NormSpec(NamedTuple):
    """What a module's `forward(x)` computes."""

    kind: str  # "groupnorm", "layernorm" or "rmsnorm"
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    num_groups: int = 1
    normalized_shape: Sequence[int] | None = None  # by default the weight's shape, or else the last dimension
    unit_offset: bool = False  # a LayerNorm or RMSNorm that scales by 1 + weight
    channels_first: bool = False  # a LayerNorm or RMSNorm over dimension 1; its weight may be (C, 1, ...)
    then: tuple[nn.Module, ...] = ()  # modules that the result goes through
    casts_back: bool = False  # under autocast too, the result has the input's dtype


class Probed(NamedTuple):
    """What the probe found out about one module, which holds it as a plain tuple."""

    ranks: tuple[int, ...] = ()  # of the inputs that the description holds for; empty for 0.1.0's rule
    output: str = ""  # "input" or "float32" for a class that computes in fp32, and returns that dtype
    keeps_layout: bool = False  # a channels-first norm returns contiguous output for contiguous input


class Prepared(NamedTuple):
    call: Call
    x: Tensor
    parameters: Parameters
    dims: tuple[int, ...] | None = None  # that the result is permuted by


Describe = Callable[[Any], NormSpec]
Methods = tuple[tuple[type, str, Any, Any, Any], ...]  # owner, name, function, its code and its defaults
# Both are weak, so that a class that was defined in a function can be freed.
_registered: weakref.WeakKeyDictionary[type, tuple[Describe, ...]] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[tuple, type] = weakref.WeakValueDictionary()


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
    if library in (*LIBRARIES, "llmfoundry"):
        if known := importlib.import_module(f"normsurgery.integrations.{library}").descriptions(owner):
            return known
    return importlib.import_module("normsurgery.integrations.torch").descriptions(cls)


def is_registered(description: Describe) -> bool:
    return (description,) in _registered.values()


def prepare(spec: NormSpec, x: Tensor, probed: Probed) -> Prepared:
    """The call in our terms, without what follows the norm."""
    weight, bias, dims, rank = (
        spec.weight,
        spec.bias if isinstance(spec.bias, Tensor) else None,
        None,
        x.dim(),
    )
    if spec.channels_first or spec.kind == "groupnorm":
        weight, bias = (p if p is None or p.dim() == 1 else p.flatten() for p in (weight, bias))
    planar = spec.channels_first and probed.keeps_layout
    over: Any = row_shape(spec) or (x.shape[1:2] if spec.channels_first else x.shape[-1:])
    if spec.channels_first and not planar:
        x, dims = x.movedim(1, -1), (0, rank - 1, *range(1, rank - 1))
    elif spec.kind == "rmsnorm" and not planar and len(over) == 1 and rank > 2 and not _is_in_order(x):
        # RMSNorm classes are written elementwise, so they keep the layout that a `movedim` has left.
        if _is_in_order(x.movedim(-1, 1)):
            x, dims, planar = x.movedim(-1, 1), (0, *range(2, rank), 1), True
    call = Call(
        spec.kind,
        spec.num_groups if spec.kind == "groupnorm" else over,
        spec.eps,
        unit_offset=spec.unit_offset,
        channels_first=planar,
        out_dtype=torch.float32 if probed.output == "float32" else None,
        in_fp32=bool(probed.output),
    )
    return Prepared(call, x, Parameters(weight, bias), dims)


def run_spec(
    spec: NormSpec, x: Tensor, probed: Probed, options: ComputeOptions, run: Any = dispatch
) -> Tensor:
    """`run` stands in for the backends."""
    call, rows, parameters, dims = prepare(spec, x, probed)
    activation = fused_activation(spec, options)[0] if spec.then else None
    if activation is not None:
        call = changed(call, activation=activation[0], negative_slope=activation[1])
    y = run(call, Inputs(rows), parameters, options).y
    if _needs_laying_out(call, rows):
        laid_out = torch.empty_like(rows, dtype=y.dtype)
        y = y if laid_out.is_contiguous() else laid_out.copy_(y)
    y = y if dims is None else y.permute(dims)
    if spec.casts_back:
        y = y.to(x.dtype)
    for module in spec.then if activation is None else ():
        y = module(y)
    return y


def _needs_laying_out(call: Call, x: Tensor) -> bool:
    """An RMSNorm class keeps any other permuted layout too, and a later view may need it."""
    return call.kind == "rmsnorm" and not call.channels_first and not _is_in_order(x)


def _is_in_order(x: Tensor) -> bool:
    """Whether it is contiguous, or a slice of something that is."""
    if x.is_contiguous():
        return True
    strides = [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
    return all(strides[index] >= strides[index + 1] > 0 for index in range(len(strides) - 1))


def row_shape(spec: NormSpec) -> tuple[int, ...]:
    """Empty where the module takes rows of any width."""
    if spec.normalized_shape is not None:
        return tuple(spec.normalized_shape)
    if spec.weight is None:
        return ()
    return (spec.weight.numel(),) if spec.channels_first else tuple(spec.weight.shape)


def fused_activation(spec: NormSpec, options: ComputeOptions) -> tuple[Activation | None, str]:
    """The activation that `spec.then` amounts to if it can run in the norm's kernel, or else why not."""
    acting = [module for module in spec.then if not is_identity(module) or is_observed(module)]
    if len(acting) != 1:
        return None, "its output does not go straight to an activation"
    activation = activation_of(acting[0])
    reason = why_unfusible(acting[0], activation, options)
    return None if reason else activation, reason


def is_adapted(module: Any) -> bool:
    return isinstance(module, _Adapted)


def kind_of_taken(norm: Any) -> str:
    spec = spec_of(norm)
    return norm.low_precision_stock.__name__.lower() if spec is None else spec.kind


def spec_of(module: Any) -> NormSpec | None:
    """Of a module that surgery has adapted."""
    if not is_adapted(module):
        return None
    return module.low_precision_descriptions[module.low_precision_description](module)


def adapted(base: type, is_probed: bool = False) -> type:
    """The derivation for a norm that has a description. Unpickling calls it without a probe."""
    known, methods = descriptions(base), _methods_of(base)
    if not known:
        warn_once(f"{base.__qualname__} runs its own forward: call register_norm before loading the model.")
        return base
    # The key has ids, so that it keeps no class alive. The derived class holds each of these objects.
    key = (id(base), known, *((id(function), id(code)) for _, _, function, code, _ in methods))
    if (derived := _classes.get(key)) is not None:
        return derived
    if not (is_probed or is_forward_of(base.forward, forward_owner(base))):  # type: ignore[attr-defined]
        warn_once(f"{base.__qualname__} runs its own forward, which is patched: apply surgery again.")
        return base
    return _classes.setdefault(key, _adapted(base, methods, known))


def _methods_of(cls: type) -> Methods:
    """`forward`, and the methods that it may call, in this class and those above it."""
    methods, names = [], ["forward"]
    for name in names:
        for owner in cls.__mro__:
            if (owner is cls or name in vars(owner)) and owner not in nn.Module.__mro__:
                if inspect.isfunction(function := getattr(owner, name, None)):
                    methods.append((owner, name, function, function.__code__, function.__defaults__))
                    names += [
                        used for used in inspect.unwrap(function).__code__.co_names if used not in names
                    ]
    return tuple(methods)


def is_patched(norm: Any) -> bool:
    """Whether one of the methods that were probed has been replaced or edited since."""
    for owner, name, function, code, defaults in norm.low_precision_methods:
        if getattr(owner, name) is not function or not is_unedited(function, code, defaults):
            return True
    return False


def _adapted(base: Any, methods: Methods, known: tuple[Describe, ...]) -> type:
    input_name, run = list(inspect.signature(base.forward).parameters)[1], _run_adapted

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        y = run(self, args, kwargs, input_name)
        return base.forward(self, *args, **kwargs) if y is None else y

    ours = scripting_as(base.forward, forward)
    members = {
        "low_precision_methods": methods,
        "low_precision_descriptions": known,
        "low_precision_forward": (ours,),
    }
    return subclass(base, adapted, _Adapted, forward=ours, **members)


class _Adapted(LowPrecision):
    low_precision_probed: tuple = ((), "", False)

    def __prepare_scriptable__(self) -> Any:
        return ready_to_script(self, is_patched(self))


def _run_adapted(norm: Any, args: tuple, kwargs: dict[str, Any], input_name: str) -> Tensor | None:
    """None for a call that the class's own `forward` has to take."""
    x: Any = args[0] if args else kwargs.get(input_name)
    # A wrapper may still hold our `forward` after the class was restored.
    if not is_adapted(norm):
        return None
    is_plain_call = len(args) + len(kwargs) == 1 and isinstance(x, Tensor)
    spec = (
        _spec_for(norm, x, x.dtype) if is_plain_call else "it is called with other arguments than one tensor"
    )
    if not isinstance(spec, str):
        return run_spec(spec, x, Probed(*norm.low_precision_probed), norm.low_precision)
    for listener in LISTENERS:
        listener.called(norm.low_precision, spec)
    return None


def prepared_for_fusion(norm: Any, x: Tensor, dtype: torch.dtype) -> Prepared | None:
    """For an input like `x`, of that dtype. None unless the norm is one call, and a permutation."""
    spec = _spec_for(norm, x, dtype)
    if isinstance(spec, str) or spec.then or (spec.casts_back and autocast_dtype(x) not in (None, dtype)):
        return None
    prepared = prepare(spec, x, Probed(*norm.low_precision_probed))
    return None if _needs_laying_out(prepared.call, prepared.x) else prepared


def _spec_for(norm: Any, x: Tensor, dtype: torch.dtype) -> NormSpec | str:
    """If the probe has covered such an input; or else why the class's own `forward` has to run."""
    if is_exporting(x):
        return "the model is being exported"
    if is_patched(norm) or getattr(norm, "track_running_stats", False):
        return "it was changed after surgery"
    spec = norm.low_precision_descriptions[norm.low_precision_description](norm)
    ranks, output, _ = norm.low_precision_probed
    if dtype not in DTYPES or (output and dtype is torch.float64):
        return "no kernel takes its input's dtype"
    if ranks:
        is_probed = x.dim() in ranks or (x.dim() > 5 and 5 in ranks and 4 in ranks)
    else:
        is_probed = not spec.channels_first or x.dim() == 4
    if not is_probed:
        return "its class was not confirmed for input with this many dimensions"
    if isinstance(norm, INSTANCE_NORMS) and (x.shape[1] != norm.num_features or math.prod(x.shape[2:]) < 2):
        return "torch's InstanceNorm has its own answer to other channel counts, and to a single position"
    # Each class has its own rule for the output's dtype when input and weight differ, and later layers
    # rely on it. Under autocast they do not.
    weight = spec.weight
    if weight is None or weight.dtype == dtype:
        return spec
    if weight.dtype not in DTYPES:
        return "no kernel takes its weight's dtype"
    return (
        spec
        if output or autocast_dtype(x) is not None
        else "its input and weight differ in dtype, outside autocast"
    )
