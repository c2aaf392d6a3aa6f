"""The guard around the Triton backend, which checks each new kernel and stands in for one that cannot be used."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from normsurgery.backends import made_up, self_check
from normsurgery.backends.contract import KernelError
from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.backends.settings import checks_results, is_capturing
from normsurgery.backends.variants import Variant
from normsurgery.notices import warn_once
from normsurgery.spec import Gradients, Outputs, Saved, Spec

_BACKWARD_STAGES = ("backward", "backward_of_output", "backward_of_both")
_STAGES = ("forward", *_BACKWARD_STAGES, "rebuild", "moments", "apply", "sums", "input_gradient")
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
    """It has the stages of `contract.GroupStages`, and `plan(spec, stage)` gives the program of each.

    Both backends read the same saved tensors, so each stage can fall back alone. Once a stage's kernels have
    proved themselves, its program is called directly.
    """

    takes_any_backward = False
    backward_of_output: Callable[..., Gradients]
    backward_of_both: Callable[..., Gradients]

    def __init__(
        self, spec: Spec, plan: Callable[[Spec, str], Any], device: torch.device, falls_back: bool
    ) -> None:
        self.spec, self.device, self._falls_back = spec, device, falls_back
        self._plan = functools.cache(plan)
        self.ready_operands: dict = {}
        for stage in _STAGES:
            setattr(self, stage, functools.partial(self._run_with_care, stage))
        if spec.has_residual:
            self.backward = self._backward_of_either

    def _backward_of_either(self, saved: Saved, arriving: Outputs) -> Gradients:
        """A residual sum that nothing has read has no gradient, which takes another kernel."""
        return (self.backward_of_output if arriving.total is None else self.backward_of_both)(saved, arriving)

    def _run_with_care(self, stage: str, *arguments: object) -> Any:
        program, of_torch = self._plan(self.spec, stage), stage.partition("_of_")[0]
        variants = [variant for variant in program.variants if not variant.is_proven]
        try:
            is_checked = bool(variants) and checks_results() and self._can_check()
            program.compile_in_background()
            if stage == "forward" and self.spec.wanted:
                self._plan(
                    self.spec, "backward_of_both" if self.spec.has_residual else "backward"
                ).compile_in_background()
            program.build()
            result = program.run(*arguments)
            if is_checked:
                self._prove(variants, stage, arguments, result)
            if not checks_results() or all(variant.is_proven for variant in variants):
                setattr(self, stage, program.run)
            return result
        except BaseException as error:
            if not (self._falls_back and isinstance(error, KernelError)):
                # Whoever calls again after an error has probably dealt with its cause.
                for variant in variants:
                    variant.hasten()
                raise
            note_fallback(self.spec, of_torch, error, variants)
        result = None  # so that a wrong one is freed first
        return getattr(OnOperators(self.spec, self.device), of_torch)(*arguments)

    def _can_check(self) -> bool:
        if not is_capturing(self.device):
            return True
        if self._falls_back:
            raise KernelError(
                "a kernel was first met while a CUDA graph was captured, where it cannot be checked",
                "Run one step before the capture.",
            )
        return False

    def _prove(self, variants: list[Variant], stage: str, arguments: tuple, result: object) -> None:
        """Raise unless the result may be handed on."""
        of_torch = stage.partition("_of_")[0]
        verdict = self_check.compare(self.spec, self.device, of_torch, arguments, result)
        if not (verdict.faults or verdict.is_conclusive):
            small = made_up.one_sample(self.spec)
            program = self._plan(small, stage)
            program.build()
            with self_check.unseen():
                arguments = made_up.arguments(small, self.device, stage)
                verdict = self_check.compare(small, self.device, of_torch, arguments, program.run(*arguments))
        if verdict.faults:
            kernels = "; ".join(variant.description for variant in variants)
            error = KernelError(
                "a Triton kernel gave a wrong result at its first use",
                f"Please report this. In {of_torch}, {verdict.faults}. Stack: {self_check.stack(self.device)}. "
                f"Call: {self.spec}. Kernels: {kernels}.",
            )
            for variant in variants:
                variant.error = error.without_traceback()
            raise error
        for variant in variants:
            variant.is_proven = True
