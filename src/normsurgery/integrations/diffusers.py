"""Descriptions of diffusers' norm classes. Its adaptive layers hold these or torch's as children."""

from __future__ import annotations

from typing import Any

from normsurgery.surgery.adapters import Describe, NormSpec


def descriptions(cls: type) -> tuple[Describe, ...]:
    if cls.__name__.endswith(("RMS_norm", "VAERMSNorm")):
        return (_unit_length,)
    if cls.__name__ in ("PerChannelRMSNorm", "LTX2AudioPixelNorm"):
        return (_pixel_norm,)
    return (_rms_norm,) if cls.__name__ in ("RMSNorm", "MochiRMSNorm") else ()


def _unit_length(module: Any) -> NormSpec:
    """`F.normalize` times √C. It divides by no less than 1e-12, which this eps stands for."""
    eps, first = 1e-24 / module.scale**2, getattr(module, "channel_first", True)
    return NormSpec("rmsnorm", eps, module.gamma, getattr(module, "bias", None), channels_first=first)


def _pixel_norm(module: Any) -> NormSpec:
    return NormSpec("rmsnorm", module.eps, channels_first=True)


def _rms_norm(module: Any) -> NormSpec:
    return NormSpec("rmsnorm", module.eps, module.weight, getattr(module, "bias", None))
