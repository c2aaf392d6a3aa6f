"""Descriptions of timm's norm classes. Those that ask for fp32 have none."""

from __future__ import annotations

from typing import Any

from normsurgery.surgery.adapters import Describe, NormSpec


def descriptions(cls: type) -> tuple[Describe, ...]:
    return (_DESCRIPTIONS[cls.__name__],) if cls.__name__ in _DESCRIPTIONS else ()


def _group_norm(module: Any) -> NormSpec:
    return NormSpec("groupnorm", module.eps, module.weight, module.bias, module.num_groups)


def _group_norm_act(module: Any) -> NormSpec:
    return NormSpec(
        "groupnorm", module.eps, module.weight, module.bias, module.num_groups, then=(module.drop, module.act)
    )


def _layer_norm(module: Any, channels_first: bool = False) -> NormSpec:
    shape = module.normalized_shape
    return NormSpec(
        "layernorm",
        module.eps,
        module.weight,
        module.bias,
        normalized_shape=shape,
        channels_first=channels_first,
    )


def _layer_norm_2d(module: Any) -> NormSpec:
    return _layer_norm(module, channels_first=True)


def _layer_norm_act_2d(module: Any) -> NormSpec:
    return NormSpec(*_layer_norm_2d(module)[:8], then=(module.drop, module.act))


def _rms_norm(module: Any) -> NormSpec:
    return NormSpec("rmsnorm", module.eps, module.weight, normalized_shape=module.normalized_shape)


_DESCRIPTIONS: dict[str, Describe] = {
    "GroupNorm": _group_norm,
    "GroupNorm1": _group_norm,
    "GroupNormAct": _group_norm_act,
    "GroupNorm1Act": _group_norm_act,
    "LayerNorm": _layer_norm,
    "LayerNorm2d": _layer_norm_2d,
    "LayerNormAct2d": _layer_norm_act_2d,
    "RmsNorm": _rms_norm,
}
