"""The choice between the Triton backend and the torch backend."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import cast

import torch

from normsurgery.backends import settings
from normsurgery.backends.contract import GroupStages, KernelError
from normsurgery.backends.guard import Guard, note_fallback
from normsurgery.backends.on_torch import native
from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.backends.variants import Variant
from normsurgery.spec import Spec


def choose(name: str, spec: Spec, device: torch.device) -> GroupStages:
    """Equal calls share one backend. Only a GroupNorm is sure of the stages beyond `contract.Backend`."""
    return _chosen(name, spec, device, settings.current)


@functools.lru_cache(maxsize=4096)
def _chosen(name: str, spec: Spec, device: torch.device, current: settings.Settings) -> GroupStages:
    if not is_triton(name, device):
        is_native = device.type == "cpu" and native.takes(spec)
        return (native.OnNativeNorms if is_native else OnOperators)(spec, device)
    try:
        plan = _import_triton().planner_for(spec, device)
    except KernelError as error:
        if name == "triton":
            raise
        note_fallback(spec, "forward", error, [Variant("any kernel", error.without_traceback())])
        return OnOperators(spec, device)
    return cast(GroupStages, Guard(spec, plan, device, falls_back=name == "auto"))


def is_triton(name: str, device: torch.device) -> bool:
    return name == "triton" or (name == "auto" and is_gpu(device))


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _import_triton() -> ModuleType:
    try:
        return importlib.import_module("normsurgery.backends.on_triton.choice")
    except Exception as error:  # a broken Triton fails in more ways than a missing one
        raise KernelError(
            f"the Triton backend needs Triton 3.3 or newer, and importing it failed: {error}",
            "Builds of torch for a GPU bring their own. If yours has none, run `pip install triton`.",
        ) from error
