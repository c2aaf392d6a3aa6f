"""Where a call with `recompute_output` meets the pass that serves it, which is `surgery.recompute`."""

from __future__ import annotations

import threading
from typing import Protocol

import torch

from normsurgery import _compat
from normsurgery.backends.contract import Backend
from normsurgery.core.function import differentiable
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.spec import Inputs, Outputs, Parameters


class Scope(Protocol):
    def run(
        self, backend: Backend, inputs: Inputs, parameters: Parameters, options: ComputeOptions
    ) -> Outputs:
        """Act as `differentiable`. It also notes the output, so that those who save it can let it go."""


class _State(threading.local):
    scope: Scope | None = None


state = _State()


def rebuildable(backend: Backend, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    if _compat.has_saved_tensor_hooks():
        warn_not_applied(
            "where activation checkpointing or other saved-tensor hooks decide what is kept", options
        )
    elif state.scope is None:
        warn_not_applied(
            "to a norm that is called outside its parent module and outside normsurgery.recomputing()",
            options,
        )
    elif _compat.REPLACES_SAVED_TENSORS:
        return state.scope.run(backend, inputs, parameters, options)
    return differentiable(backend, inputs, parameters, options)


def warn_not_applied(reason: str, options: ComputeOptions) -> None:
    name = "" if torch.compiler.is_compiling() else options.record.name
    example = f", as at {name!r}" if name else ""
    comfort = "Results are unaffected, and the other norms still recompute."
    warn_once(f"recompute_output does not apply {reason}{example}. {comfort}", f"recompute_output {reason}")
