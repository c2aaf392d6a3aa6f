"""The guard around the Triton backend, which checks each new kernel and stands in for one that cannot be used."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from normsurgery.backends import self_check
from normsurgery.backends.contract import GroupStages, KernelError
from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.backends.settings import checks_results, is_capturing
from normsurgery.backends.variants import Variant, launched
from normsurgery.notices import warn_once
from normsurgery.spec import Spec

# The variants that each stage of a call needed when it last ran on torch.
_fallen_back: dict[tuple[Spec, str], list[Variant]] = {}


def note_fallback(spec: Spec, stage: str, error: KernelError, variants: list[Variant]) -> None:
    _fallen_back[spec, stage] = variants
    warn_once(f"Using the torch backend: {error}", error.cause)


def fallbacks() -> list[tuple[Spec, str, str]]:
    """Return each call that has fallen back and still would, with the stage and the cause."""
    return [
        (spec, stage, variant.error.cause)
        for (spec, stage), variants in list(_fallen_back.items())
        for variant in variants
        if variant.error is not None
    ]


class Guard:
    """It has the stages of `backend`. Both backends read the same saved tensors, so each stage can fall back alone."""

    takes_any_backward = False

    def __init__(self, backend: GroupStages, device: torch.device, falls_back: bool) -> None:
        self.spec, self._on_triton, self.device, self._falls_back = backend.spec, backend, device, falls_back

    def __getattr__(self, stage: str) -> Callable[..., Any]:
        on_triton = getattr(self._on_triton, stage)

        def run(*arguments: object) -> Any:
            try:
                result = on_triton(*arguments)
                if launched.unproven:
                    self._prove(launched.unproven, stage, arguments, result)
                    launched.unproven = []
                return result
            except BaseException as error:
                variants, launched.unproven = launched.unproven, []
                if not (self._falls_back and isinstance(error, KernelError)):
                    # Whoever calls again after an error has probably dealt with its cause.
                    for variant in variants:
                        variant.hasten()
                    raise
                note_fallback(self.spec, stage, error, variants)
            result = None  # so that a wrong one is freed first
            return getattr(self._on_torch, stage)(*arguments)

        setattr(self, stage, run)
        return run

    @functools.cached_property
    def _on_torch(self) -> OnOperators:
        return OnOperators(self.spec, self.device)

    def _prove(self, variants: list[Variant], stage: str, arguments: tuple, result: object) -> None:
        """Raise unless the result may be handed on."""
        if not checks_results():
            return
        if is_capturing(self.device):
            if self._falls_back:
                raise KernelError(
                    "a kernel was first met while a CUDA graph was captured, where it cannot be checked",
                    "Run one step before the capture.",
                )
            return
        if not any([variant.is_due_for_check() for variant in variants]):
            return
        verdict = self_check.compare(self.spec, self.device, stage, arguments, result)
        if verdict.faults:
            kernels = "; ".join(variant.description for variant in variants)
            error = KernelError(
                "a Triton kernel gave a wrong result at its first use",
                f"Please report this. In {stage}, {verdict.faults}. Stack: {self_check.stack(self.device)}. "
                f"Call: {self.spec}. Kernels: {kernels}.",
            )
            for variant in variants:
                variant.error = error.without_traceback()
            raise error
        for variant in variants:
            variant.is_proven = verdict.is_conclusive
