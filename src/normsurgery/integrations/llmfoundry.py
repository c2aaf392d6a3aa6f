"""Descriptions of llm-foundry's low-precision norms, which cast input and weights down before they compute."""

from __future__ import annotations

from typing import Any

from normsurgery.surgery.adapters import Describe, NormSpec


def descriptions(cls: type) -> tuple[Describe, ...]:
    return (_layer_norm,) if cls.__name__ == "LPLayerNorm" else (_rms_norm,)


def _layer_norm(module: Any) -> NormSpec:
    return NormSpec(
        "layernorm", module.eps, module.weight, module.bias, normalized_shape=module.normalized_shape
    )


def _rms_norm(module: Any) -> NormSpec:
    shape = getattr(module, "normalized_shape", None)  # older versions do not subclass torch's
    return NormSpec("rmsnorm", module.eps, module.weight, normalized_shape=shape, casts_back=True)
