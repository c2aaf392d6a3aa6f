"""The descriptions that are written down: a user's, and ours for the few classes that inference cannot describe."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from normsurgery.surgery.recognition.description import INSTANCE_NORMS, Describe, NormSpec

# Weak, so that a class that was defined in a function can be freed.
_registered: weakref.WeakKeyDictionary[type, Describe] = weakref.WeakKeyDictionary()


def register_norm(cls: type[nn.Module], describe: Describe) -> None:
    """Let surgery take modules of a `cls` that it cannot recognise. `describe(module)` returns their `NormSpec`.

    Surgery checks the description against each module's own `forward`, and skips it on a mismatch.
    `describe` runs on every call, so it should only read attributes.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_norm needs a subclass of torch.nn.Module, not {cls!r}.")
    if not callable(describe):
        raise TypeError(f"describe must be a function from a module to a NormSpec, not {describe!r}.")
    _registered[cls] = describe


def registered() -> dict[type, Describe]:
    return dict(_registered)


def forward_owner(cls: type) -> type:
    return next(base for base in cls.__mro__ if "forward" in vars(base))


def written_description(cls: type) -> Describe | None:
    """It is a claim, which the probe has to confirm."""
    owner = forward_owner(cls)
    for base in cls.__mro__[: cls.__mro__.index(owner) + 1]:
        if base in _registered:
            return _registered[base]
    if issubclass(cls, INSTANCE_NORMS) and owner.__module__.startswith("torch."):
        return _instance_norm
    by_name = _WITH_ACTIVATIONS if owner.__module__.startswith(("timm.", "transformers.")) else _FOUNDRYS
    return by_name.get(owner.__name__)


def is_registered(describe: Describe) -> bool:
    return describe in _registered.values()


def _instance_norm(module: Any) -> NormSpec:
    return NormSpec("groupnorm", module.eps, module.weight, module.bias, module.num_features)


def _group_norm_act(module: Any) -> NormSpec:
    then = module.drop, module.act
    return NormSpec("groupnorm", module.eps, module.weight, module.bias, module.num_groups, then=then)


def _group_norm_activation(module: Any) -> NormSpec:
    then = (module.activation,)
    return NormSpec("groupnorm", module.eps, module.weight, module.bias, module.num_groups, then=then)


def _layer_norm_act_2d(module: Any) -> NormSpec:
    shape, then = module.normalized_shape, (module.drop, module.act)
    return NormSpec(
        "layernorm", module.eps, module.weight, module.bias, 1, shape, channels_first=True, then=then
    )


def _foundry_layer_norm(module: Any) -> NormSpec:
    shape = module.normalized_shape
    return NormSpec("layernorm", module.eps, module.weight, module.bias, normalized_shape=shape)


def _foundry_rms_norm(module: Any) -> NormSpec:
    shape = getattr(module, "normalized_shape", None)  # older versions do not subclass torch's
    return NormSpec("rmsnorm", module.eps, module.weight, normalized_shape=shape, casts_back=True)


# These hold the modules that follow the norm.
_WITH_ACTIVATIONS = {
    "BitGroupNormActivation": _group_norm_activation,
    "GroupNormAct": _group_norm_act,
    "GroupNorm1Act": _group_norm_act,
    "LayerNormAct2d": _layer_norm_act_2d,
}
# llm-foundry's have their own rules under autocast. Each MPT checkpoint brings a copy, so their module has any name.
_FOUNDRYS = {"LPLayerNorm": _foundry_layer_norm, "LPRMSNorm": _foundry_rms_norm}
