"""The choice between the Triton backend and the torch backend."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from normsurgery.backends.contract import GroupStages, KernelBuildError
from normsurgery.backends.on_cpu import norms as on_cpu
from normsurgery.backends.on_torch import norms as on_operators
from normsurgery.notices import warn_once
from normsurgery.spec import Spec


def choose(name: str, spec: Spec, x: Tensor) -> GroupStages:
    """The backend for `x`. Only a GroupNorm is sure of the stages beyond `contract.Backend`."""
    if name == "triton":
        backend = _triton(spec.kind == "groupnorm")
        if not x.is_cuda:
            _require_stand_in(x)
        if not backend.supports(spec):
            raise KernelBuildError(f"there is no Triton kernel for {spec}.")
        return backend
    if name == "auto" and is_gpu(x):
        backend = _triton_or_torch(spec.kind == "groupnorm")
    else:
        backend = on_cpu if x.is_cpu else on_operators
    return backend if backend.supports(spec) else on_operators


def is_triton(name: str, x: Tensor) -> bool:
    return name == "triton" or (name == "auto" and is_gpu(x))


def is_gpu(x: Tensor) -> bool:
    return x.is_cuda


@functools.cache
def _triton(grouped: bool) -> GroupStages:
    try:
        module = importlib.import_module(f"normsurgery.backends.on_triton.{'groups' if grouped else 'rows'}")
    except Exception as error:  # a broken Triton fails in more ways than a missing one
        raise KernelBuildError(
            f"the Triton backend needs Triton 3.3 or newer (pip install triton), and importing it failed: {error}"
        ) from error
    return cast(GroupStages, module)


def _require_stand_in(x: Tensor) -> None:
    launch = sys.modules["normsurgery.backends.on_triton.launch"]  # the backend has imported it
    if not launch.runs_off_gpu(x):
        raise RuntimeError(
            f"backend='triton' needs a GPU tensor, but the input is on {x.device}. To interpret the kernels "
            "on CPU tensors, set TRITON_INTERPRET=1 before Triton is first imported."
        )


@functools.cache
def _triton_or_torch(grouped: bool) -> GroupStages:
    try:
        return cast(GroupStages, _Fallback(_triton(grouped), on_operators))
    except KernelBuildError as error:
        warn_once(f"Using the torch backend: {error}")
        return on_operators


class _Fallback:
    """Triton, and torch for any call whose kernel cannot be built. Both read the same saved tensors."""

    def __init__(self, first: GroupStages, second: GroupStages) -> None:
        self._first, self._second = first, second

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
