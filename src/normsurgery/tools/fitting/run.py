"""The search itself: stock first, and then our methods from the plainest to the leanest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from normsurgery.options import Options, OptionValues, SurgeryKeywords
from normsurgery.tools.arguments import check_arguments, dtype_name
from normsurgery.tools.estimating.counting import StepCounter, counting
from normsurgery.tools.estimating.methods import (
    OURS,
    STOCK,
    WITH_INSTANCENORM,
    added_options,
    with_memory_options,
)
from normsurgery.tools.estimating.optimizers import OptimizerBytes, OptimizerFactory
from normsurgery.tools.estimating.tally import StepCount
from normsurgery.tools.fitting import allocator
from normsurgery.tools.fitting.amounts import as_bytes, ascending, margin_bytes
from normsurgery.tools.fitting.cards import card_named
from normsurgery.tools.fitting.fixed import FixedBytes, Job, fixed_bytes
from normsurgery.tools.fitting.report import FitReport, SizeCount
from normsurgery.tools.fitting.search import last_that_fits
from normsurgery.tools.memory import Event
from normsurgery.tools.progress import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack

SizedLoss = Callable[[Any, Any], object]


def what_fits(
    model: nn.Module,
    loss_fn: SizedLoss,
    sizes: Iterable[object],
    budget: float | str,
    *,
    autocast_dtype: torch.dtype | None = torch.bfloat16,
    optimizer: OptimizerFactory | None = torch.optim.AdamW,
    micro_batches: int = 1,
    weight_copies: int = 0,
    shards: int = 1,
    margin: float | str = 0.05,
    progress: bool = True,
    **options: Unpack[SurgeryKeywords],
) -> FitReport:
    """Find the largest of the ascending `sizes` that trains within `budget` on a CUDA GPU. It needs no GPU.

    `loss_fn(model, size)` makes a batch of that size and returns its scalar loss, or for inference any tensors that
    need no gradient. `budget` is a card's name, "cuda", or an amount such as "24 GiB". `margin` is the share or the
    amount of it that is left free. `optimizer(parameters)` makes one optimizer or several. Gradients are accumulated
    over `micro_batches`, the card holds `weight_copies` further copies of the trained weights, and FSDP divides them
    all into `shards`. `options` are those of `apply_low_precision_norm`, and the search chooses the memory options
    that they leave out. It counts in another process, and so changes nothing in this one.
    """
    parsed, job = Options.parse(options), Job(micro_batches, weight_copies, shards)
    given = {name: getattr(parsed, name) for name in options}
    check_arguments(model, loss_fn, autocast_dtype, may_be_none=True)
    if not (optimizer is None or callable(optimizer)):
        raise TypeError(
            "optimizer must be a class such as torch.optim.AdamW, a function from parameters to an optimizer, "
            f"or None, not an instance of {type(optimizer).__name__}."
        )
    card, budget_bytes = card_named(budget) or (None, as_bytes(budget, "budget"))
    sizes, usable = ascending(sizes), budget_bytes - margin_bytes(margin, budget_bytes)

    with counting(model, loss_fn, autocast_dtype, optimizer, job.keeps_gradients) as counter:
        methods, search = [STOCK, *_ladder(counter, given)], _Search(counter, sizes, given, job, usable)
        trains = search.step(STOCK, 0).trains
        of_optimizer = counter.optimizer_bytes() if trains else OptimizerBytes(None, 0, 0)
        fixed = fixed_bytes(model, job, of_optimizer, trains)
        with Progress(len(methods), progress) as shown:
            largest = search.run(methods, fixed, shown)
        notes, assumptions = counter.remarks()
    return FitReport(
        autocast_dtype=dtype_name(autocast_dtype),
        torch_version=str(torch.__version__),
        given_options=parsed.changed(),
        optimizer=of_optimizer.name,
        budget_bytes=budget_bytes,
        margin_bytes=budget_bytes - usable,
        fixed_bytes=fixed,
        largest=largest,
        counts={method: [counts[i] for i in sorted(counts)] for method, counts in search.counts.items()},
        notes=notes,
        assumptions=assumptions,
        card=card,
        job=job,
        trains=trains,
    )


def _ladder(counter: StepCounter, given: OptionValues) -> list[str]:
    """Each method adds to the one before it, so int8 comes alone only where recompute is not ours to choose."""
    base = WITH_INSTANCENORM if counter.has_more_with_instancenorm(given) else OURS
    methods = with_memory_options(base, given)
    if f"{base} int8 recompute" in methods:
        methods.remove(f"{base} int8")
    return methods if base == OURS else [OURS, *methods]


class _Search:
    def __init__(
        self, counter: StepCounter, sizes: Sequence[Any], given: OptionValues, job: Job, usable: int
    ) -> None:
        self.counter, self.sizes, self.given, self.job, self.usable = counter, sizes, given, job, usable
        self.counts: dict[str, dict[int, SizeCount]] = {}  # by method, and then by index in `sizes`
        self._steps: dict[tuple[str, int], StepCount] = {}

    def run(self, methods: list[str], fixed: FixedBytes, shown: Progress) -> dict[str, Any]:
        """Return the largest size that fits with each method, or None."""

        def bytes_beyond_resident(method: str, index: int) -> int:
            shown.show(f"{method}, size {self.sizes[index]}")
            count = self.counts.setdefault(method, {})[index] = self._on_the_card(method, index, fixed)
            return max(count.needed_bytes, self.usable + 1 if count.failure else 0) - fixed.resident

        largest, index = {}, -1
        for method in methods:
            shown.step(method)
            bytes_at = functools.partial(bytes_beyond_resident, method)
            # A leaner method should reach the first size that the one before it did not.
            index = last_that_fits(bytes_at, self.usable - fixed.resident, len(self.sizes), start=index + 1)
            largest[method] = self.sizes[index] if index >= 0 else None
            if method != STOCK and index == len(self.sizes) - 1:
                break
        return largest

    def step(self, method: str, index: int) -> StepCount:
        size, options = self.sizes[index], self.given | added_options(method)
        if (method, index) not in self._steps:
            try:
                step = self.counter.stock((size,)) if method == STOCK else self.counter.ours((size,), options)
            except Exception as error:
                raise ValueError(
                    f"loss_fn(model, {size!r}) failed with {type(error).__name__}: {error}"
                ) from error
            self._steps[method, index] = step
        return self._steps[method, index]

    def _on_the_card(self, method: str, index: int, fixed: FixedBytes) -> SizeCount:
        step = self.step(method, index)
        kept_gradients = fixed.gradients * self.job.keeps_gradients
        held = fixed.resident + kept_gradients + step.outside_bytes
        # The activations are gone when the optimizer runs, so its step and the model's do not add up.
        total = held + max(step.largest_peak, fixed.in_optimizer_step - kept_gradients)
        steps = step.first_events, step.events, step.events
        events = [event for each in steps for event in _with_optimizer(each, fixed.optimizer_temporary)]
        expandable = max(total, held + allocator.most_alive(events))
        needed = (
            expandable
            if allocator.is_expandable()
            else held + allocator.bytes_needed(events, self.usable - held)
        )
        return SizeCount(
            size=self.sizes[index],
            total_bytes=total,
            peak_bytes=step.largest_peak + kept_gradients,
            outside_bytes=step.outside_bytes,
            kept_by_layer=step.kept_by_layer,
            expandable_bytes=expandable,
            needed_bytes=max(needed, expandable),
            failure=step.failure,
        )


def _with_optimizer(events: list[Event], temporary: int) -> list[Event]:
    """Add its temporary tensors to a step's events, and then free what is left, such as the gradients."""
    events = [*events, (0, temporary)] if temporary else events
    return [*events, *((number, 0) for number, size in dict(events).items() if size)]
