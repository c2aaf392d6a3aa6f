"""The Composer Algorithm."""

from __future__ import annotations

import dataclasses
import logging
import warnings
from typing import TYPE_CHECKING

from torch import nn

from normsurgery.integrations.composer_hooks import move_memory_checks
from normsurgery.modules import LowPrecision
from normsurgery.notices import NormSurgeryWarning
from normsurgery.options import AlgorithmKeywords, Options
from normsurgery.surgery import apply_low_precision_norm
from normsurgery.surgery.recognition import is_composers
from normsurgery.surgery.report import summary
from normsurgery.surgery.swap.selection import Selector, find_norms, resolve

try:
    import composer.algorithms
    from composer.core import Algorithm, Event, State
    from composer.loggers import Logger
except ModuleNotFoundError as error:
    raise ImportError(
        f"LowPrecisionNorm needs Composer ({error}). Install it with `pip install composer`, or install normsurgery "
        "with its `composer` extra. Without Composer, call apply_low_precision_norm(model)."
    ) from error

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger(__name__)

# Composer's own low-precision algorithms, listed or restored from a checkpoint, have run by these.
_CHECKPOINTS = (Event.AFTER_LOAD, Event.FIT_START, Event.EVAL_STANDALONE_START, Event.PREDICT_START)


class LowPrecisionNorm(Algorithm):
    """Swaps the model's norms for low-precision ones, whatever the Trainer's precision.

    Takes the options of `apply_low_precision_norm`. `apply_at` is "init", "before_load" or "after_load".
    """

    def __init__(self, *, apply_at: str | Event = "init", **options: Unpack[AlgorithmKeywords]) -> None:
        self.options = Options.parse({**options, "apply_at": apply_at})
        self.apply_at = Event(self.options.apply_at)
        self._model: nn.Module | None = None  # once it has been applied
        self._first_moved_hook: object = None
        self._is_asked_for = False  # by the job, or by the run that it resumes; and not just by some weights

    def __repr__(self) -> str:
        """Checkpoints hold this, and Composer evaluates it to rebuild the algorithm."""
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.options.changed().items())
        return f"{type(self).__name__}({arguments})"

    @staticmethod
    def required_on_load() -> bool:
        """The weights load without it, but a run resumes bit for bit only with it."""
        return True

    def load_state_dict(self, state: dict) -> None:
        """Composer calls it for a full resume, but not with `load_weights_only`."""
        self._is_asked_for = True

    def match(self, event: Event, state: State) -> bool:
        # Composer adds a checkpoint's algorithms only after BEFORE_LOAD.
        self._is_asked_for |= event == Event.BEFORE_LOAD
        if event == Event.AFTER_LOAD and not self._is_asked_for and self.options.save_format != "half":
            log.warning("Only weights were loaded, so this job does not take over their 8-bit save_format.")
            self.options, self._model = dataclasses.replace(self.options, save_format="half"), None
        if event == self.apply_at:
            return True
        if event == Event.BEFORE_FORWARD:  # since Composer adds its hooks again between two tries of a batch
            handles = state.automicrobatch_fsdp_hook_handles
            return self.options.enabled and bool(handles) and handles[0] is not self._first_moved_hook
        return event in _CHECKPOINTS and self._needs_surgery(state)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.BEFORE_FORWARD:
            move_memory_checks(state.model, state.automicrobatch_fsdp_hook_handles)
            self._first_moved_hook = state.automicrobatch_fsdp_hook_handles[0]
        else:
            self._operate(state, logger)

    def _needs_surgery(self, state: State) -> bool:
        return self._model is None or self._overwritten(state) > 0

    def _operate(self, state: State, logger: Logger) -> None:
        if overwritten := self._overwritten(state):
            warnings.warn(
                f"Composer's own low-precision algorithms replaced {overwritten} norms, which LowPrecisionNorm is "
                "taking over. To keep them out, drop them from `algorithms` and pass "
                "load_exclude_algorithms=['LowPrecisionGroupNorm', 'LowPrecisionLayerNorm'].",
                NormSurgeryWarning,
                stacklevel=2,
            )
        apply_low_precision_norm(state.model, **self.options.changed())
        self._model, report = state.model, summary(resolve(state.model, self.options.attribute))
        log.info("%r: %s", self, report.headline())
        log.debug("%s", report)
        prefix = "/".join(filter(None, ("LowPrecisionNorm", self.options.attribute)))
        fused, skipped = report.counts["fused"], report.counts["skipped"]
        counts = {"taken": len(report) - skipped, "fused": fused, "skipped": skipped}
        logger.log_hyperparameters({f"{prefix}/{name}": count for name, count in counts.items()})

    def _overwritten(self, state: State) -> int:
        """Return how many of the selected norms are Composer's."""
        target = resolve(state.model, self.options.attribute)
        selector = Selector(target, self.options)
        return sum(
            any(map(is_composers, type(norm.module).__mro__))
            and not isinstance(norm.module, LowPrecision)
            and not selector.objection(norm)
            for norm in find_norms(target)
        )


# Composer looks here for the algorithms that a checkpoint names.
composer.algorithms.LowPrecisionNorm = LowPrecisionNorm
