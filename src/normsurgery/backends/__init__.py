"""The choice between the Triton backend and the torch backend."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import torch

from normsurgery.backends import settings
from normsurgery.backends.contract import GroupStages, KernelBuildError
from normsurgery.backends.on_cpu import norms as on_cpu
from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.notices import warn_once
from normsurgery.spec import Spec


def choose(name: str, spec: Spec, device: torch.device) -> GroupStages:
    """Equal calls share one backend. Only a GroupNorm is sure of the stages beyond `contract.Backend`."""
    return _chosen(name, spec, device, settings.current)


@functools.lru_cache(maxsize=4096)
def _chosen(name: str, spec: Spec, device: torch.device, current: settings.Settings) -> GroupStages:
    if not is_triton(name, device):
        kernel = on_cpu.find_kernel(spec) if device.type == "cpu" else None
        return OnOperators(spec, device) if kernel is None else on_cpu.OnCpu(spec, device, kernel)
    try:
        on_triton = _import_triton().backend_for(spec, device)
    except KernelBuildError as error:
        if name == "triton":
            raise
        warn_once(f"Using the torch backend: {error}")
        return OnOperators(spec, device)
    return (
        on_triton if name == "triton" else cast(GroupStages, _Fallback(on_triton, OnOperators(spec, device)))
    )


def is_triton(name: str, device: torch.device) -> bool:
    return name == "triton" or (name == "auto" and is_gpu(device))


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _import_triton() -> ModuleType:
    try:
        return importlib.import_module("normsurgery.backends.on_triton.choice")
    except Exception as error:  # a broken Triton fails in more ways than a missing one
        raise KernelBuildError(
            f"the Triton backend needs Triton 3.3 or newer, and importing it failed: {error}. Builds of torch "
            "for a GPU bring their own. If yours has none, run `pip install triton`."
        ) from error


class _Fallback:
    """Triton, and torch for any stage whose kernel cannot be built. Both read the same saved tensors."""

    takes_any_backward = False

    def __init__(self, first: GroupStages, second: GroupStages) -> None:
        self.spec, self._first, self._second = first.spec, first, second

    def __getattr__(self, stage: str) -> Callable[..., Any]:
        first, second = getattr(self._first, stage), getattr(self._second, stage)

        def run(*arguments: Any) -> Any:
            try:
                return first(*arguments)
            except KernelBuildError as error:
                warn_once(f"Using the torch backend: {error}")
            return second(*arguments)

        setattr(self, stage, run)
        return run
