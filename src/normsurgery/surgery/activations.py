"""Which activation modules a kernel can stand in for, and when."""

from __future__ import annotations

from torch import nn

from normsurgery._compat import has_hooks
from normsurgery.options import ComputeOptions
from normsurgery.patches import has_own_call, is_forward_of
from normsurgery.spec.activations import ACTIVATIONS


def activation_name(module: object) -> str | None:
    """By exact class: a subclass, or a patched class, may compute anything."""
    for name, row in ACTIVATIONS.items():
        if type(module) is row.module and all(getattr(module, key) == value for key, value in row.settings):
            return name if is_forward_of(row.module.forward, row.module) else None
    return None


def why_unfusible(module: object, options: ComputeOptions) -> str:
    """Why a norm with these options cannot run the activation in its kernel, or nothing."""
    name = activation_name(module)
    if not options.fuse_activation:
        return "fuse_activation is off"
    if name is None:
        return "what follows is not a plain SiLU, ReLU or exact GELU"
    if not ACTIVATIONS[name].is_smooth and options.save_format != "half":
        return "a ReLU's mask cannot be rebuilt exactly from 8 bits"
    return "its activation has hooks or is wrapped" if is_observed(module) else ""  # type: ignore[arg-type]


def is_observed(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's `forward`."""
    return has_hooks(module) or "forward" in module.__dict__ or has_own_call(module)
