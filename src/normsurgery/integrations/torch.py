"""Descriptions of torch's InstanceNorms, and of any subclass of its norms that has a `forward` of its own.

Such a subclass is taken only if the probe sees it do nothing but cast or permute around torch's norm.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from normsurgery.surgery.adapters import INSTANCE_NORMS, Describe, NormSpec


def descriptions(cls: type) -> tuple[Describe, ...]:
    if issubclass(cls, INSTANCE_NORMS):
        return (_instance_norm,)
    if issubclass(cls, nn.GroupNorm):
        return (_group_norm,)
    return (_rows, _rows_along_channels) if issubclass(cls, nn.LayerNorm | nn.RMSNorm) else ()


def _instance_norm(module: Any) -> NormSpec:
    return NormSpec("groupnorm", module.eps, module.weight, module.bias, module.num_features)


def _group_norm(module: Any) -> NormSpec:
    return NormSpec("groupnorm", module.eps, module.weight, module.bias, module.num_groups)


def _rows(module: Any, channels_first: bool = False) -> NormSpec:
    kind, bias = ("layernorm", module.bias) if isinstance(module, nn.LayerNorm) else ("rmsnorm", None)
    shape = module.normalized_shape
    return NormSpec(
        kind, module.eps, module.weight, bias, normalized_shape=shape, channels_first=channels_first
    )


def _rows_along_channels(module: Any) -> NormSpec:
    return _rows(module, channels_first=True)
