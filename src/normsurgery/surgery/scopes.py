"""Opening the scope of `recompute_output` around the modules that hold such norms.

A subclass does it, not hooks: TorchScript would compile hooks, and they miss a KeyboardInterrupt.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from normsurgery.core.recompute import recomputing
from normsurgery.surgery.classes import subclass


@functools.cache
def scoped(base: type) -> type:
    """The derivation for an ancestor of a norm with `recompute_output`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return base.__call__(self, *args, **kwargs)
        with recomputing():
            return base.__call__(self, *args, **kwargs)

    return subclass(base, scoped, __call__=call)
