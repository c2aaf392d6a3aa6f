"""Descriptions of transformers' norm classes."""

from __future__ import annotations

import re
from typing import Any

from normsurgery.surgery.adapters import Describe, NormSpec

_RMS_NAMES = re.compile(r"\w*(RMSNorm|T5LayerNorm)")


def descriptions(cls: type) -> tuple[Describe, ...]:
    if _RMS_NAMES.fullmatch(cls.__name__):
        # Most Gemmas and some Qwens scale by 1 + weight, and their names do not tell which.
        return _rms_norm, _offset_rms_norm
    if cls.__name__ in ("ConvNextLayerNorm", "ConvNextV2LayerNorm"):
        return (_convnext,)
    return ()


def _rms_norm(module: Any) -> NormSpec:
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return NormSpec("rmsnorm", eps, getattr(module, "weight", None))


def _offset_rms_norm(module: Any) -> NormSpec:
    spec = _rms_norm(module)
    return NormSpec("rmsnorm", spec.eps, spec.weight, unit_offset=True)


def _convnext(module: Any) -> NormSpec:
    channels_first = module.data_format == "channels_first"
    return NormSpec("layernorm", module.eps, module.weight, module.bias, channels_first=channels_first)
