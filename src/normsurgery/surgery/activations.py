"""Which activation modules a kernel can stand in for, and when."""

from __future__ import annotations

from torch import nn
from torch.nn.modules import module as hooks

from normsurgery.options import ComputeOptions


def activation_name(module: object) -> str | None:
    """By exact class: a subclass may compute anything."""
    cls = type(module)
    if cls is nn.GELU:
        return "gelu" if module.approximate == "none" else None  # type: ignore[attr-defined]
    return "silu" if cls is nn.SiLU else "relu" if cls is nn.ReLU else None


def why_unfusible(module: object, options: ComputeOptions) -> str:
    """Why a norm with these options cannot run the activation in its kernel, or nothing."""
    name = activation_name(module)
    if not options.fuse_activation:
        return "fuse_activation is off"
    if name is None:
        return "what follows is not a plain SiLU, ReLU or exact GELU"
    if name == "relu" and options.save_format != "half":
        return "a ReLU's mask cannot be rebuilt exactly from 8 bits"
    return "its activation has hooks" if is_observed(module) else ""  # type: ignore[arg-type]


def is_observed(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
    )
