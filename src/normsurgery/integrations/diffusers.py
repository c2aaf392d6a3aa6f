"""Descriptions of diffusers' norm classes. Its adaptive layers hold these or torch's as children."""

from __future__ import annotations

from typing import Any

from normsurgery.surgery.adapters import Describe, NormSpec


def descriptions(cls: type) -> tuple[Describe, ...]:
    return (_rms_norm,) if cls.__name__ == "RMSNorm" else ()


def _rms_norm(module: Any) -> NormSpec:
    return NormSpec("rmsnorm", module.eps, module.weight, getattr(module, "bias", None))
