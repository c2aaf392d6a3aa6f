"""What fits: as objects, a table, a verdict, JSON and a plot."""

from __future__ import annotations

import numbers
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from normsurgery.files import Json
from normsurgery.options import OptionValues
from normsurgery.tables import Table, size_text
from normsurgery.tools.estimating.methods import (
    APPROXIMATE,
    STOCK,
    added_options,
    as_keywords,
    conditions,
    is_approximate,
    preference,
)
from normsurgery.tools.fitting.fixed import FixedBytes, Job
from normsurgery.tools.reports import Report, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class SizeCount:
    """One training step at one size."""

    size: Any
    total_bytes: int  # the most that is alive at once, with the weights and the optimizer
    peak_bytes: int  # of forward and backward alone, with the gradients
    outside_bytes: int  # tensors that the loss reads but that are not the model's, such as a teacher
    kept_by_layer: dict[str, int]  # alive after forward, by kind of layer, the largest first
    expandable_bytes: int  # the total with cuDNN's workspaces
    needed_bytes: int  # that, with what the allocator loses between blocks
    failure: str  # why a GPU would refuse this size, whatever its memory


@dataclass(frozen=True, repr=False)
class FitReport(Report):
    """The dicts are by method, as those of `estimate` are."""

    autocast_dtype: str | None
    torch_version: str
    given_options: OptionValues
    optimizer: str | None
    budget_bytes: int
    margin_bytes: int
    fixed_bytes: FixedBytes
    largest: dict[str, Any]  # the largest size that fits, or None
    counts: dict[str, list[SizeCount]]  # of each size that the search tried, the smallest first
    notes: list[str]  # the warnings that surgery would give
    assumptions: list[str]  # made where the step needed a tensor's values
    card: str | None
    job: Job
    trains: bool  # or else the step is inference

    @property
    def usable_bytes(self) -> int:
        return self.budget_bytes - self.margin_bytes

    @property
    def size(self) -> Any:
        """Return the largest size that fits with any method, or None."""
        return max((size for size in self.largest.values() if size is not None), default=None)

    @property
    def stock_size(self) -> Any:
        return self.largest[STOCK]

    @property
    def method(self) -> str | None:
        """Of the methods with which `size` fits, return the one with exact gradients and the fewest options."""
        if self.size is None:
            return None
        return min((method for method, size in self.largest.items() if size == self.size), key=preference)

    @property
    def options(self) -> OptionValues:
        """Return the keywords for `apply_low_precision_norm` with which `size` fits. Raise if nothing does."""
        if self.method is None:
            raise ValueError(self.verdict)
        return self.given_options | added_options(self.method)

    @property
    def verdict(self) -> str:
        if self.method is None:
            return " ".join(["Nothing fits.", self._obstacle(), *self._hint_on_segments()])
        call = f"apply_low_precision_norm({', '.join(['model', *as_keywords(self.options)])})"
        with_stock = "nothing fits" if self.stock_size is None else f"size {self.stock_size} fits"
        sentences = [f"Size {self.size} fits after {call}.", f"With stock, {with_stock}."]
        if (larger := self._first_too_large(self.method)) is None:
            sentences.append("No larger size was given.")
        elif larger.failure:
            sentences.append(f"At size {larger.size}, {larger.failure}.")
        sentences += self._hint_on_segments()
        if is_approximate(self.options):
            sentences.append(APPROXIMATE)
        return " ".join(sentences)

    def _hint_on_segments(self) -> list[str]:
        counts = [count for each in self.counts.values() for count in each if not count.failure]
        size = max(
            (count.size for count in counts if count.expandable_bytes <= self.usable_bytes), default=None
        )
        if size is None or (self.size is not None and size <= self.size):
            return []
        return [
            f"With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, size {size} fits too, and perhaps more."
        ]

    def _set_up(self) -> str:
        job = self.job
        parts = [self.optimizer or "no optimizer", f"{job.micro_batches} micro-batches"][
            : 1 + (job.micro_batches > 1)
        ]
        parts = parts if self.trains else ["no gradients and no optimizer"]
        parts += [f"{job.weight_copies} more of the trained weights"] * (job.weight_copies > 0)
        return ", ".join([*parts, f"FSDP over {job.shards} devices" if job.shards > 1 else "one device"])

    def _obstacle(self) -> str:
        fixed, usable = self.fixed_bytes, size_text(self.usable_bytes)
        smallest = min((counts[0] for counts in self.counts.values()), key=lambda count: count.needed_bytes)
        if smallest.failure:
            return f"At size {smallest.size}, {smallest.failure}."
        without_batch = fixed.resident + fixed.in_optimizer_step
        if without_batch > self.usable_bytes:
            return (
                f"The weights, their gradients and the optimizer need {size_text(without_batch)} of the {usable} at "
                "any size, which no norm can change. Train fewer weights, shard them, or use a leaner optimizer."
            )
        start = f"Size {smallest.size} needs at least {size_text(smallest.needed_bytes)} of the {usable}."
        if smallest.outside_bytes > smallest.peak_bytes or not smallest.kept_by_layer:
            return f"{start} Tensors from outside the model take {size_text(smallest.outside_bytes)} of that."
        kind, kept = next(iter(smallest.kept_by_layer.items()))
        return (
            f"{start} Forward and backward take {size_text(smallest.peak_bytes)} of that, and the most is kept by "
            f"{kind} ({size_text(kept)}). Try a smaller size, or activation checkpointing."
        )

    def _last_that_fits(self, method: str) -> SizeCount | None:
        return next((count for count in self.counts[method] if count.size == self.largest[method]), None)

    def _first_too_large(self, method: str) -> SizeCount | None:
        counts = self.counts[method]
        return next(
            (count for count in counts if count.failure or count.needed_bytes > self.usable_bytes), None
        )

    def sections(self) -> list[Table | str]:
        fixed = self.fixed_bytes
        heading = (
            f"One eager {'training' if self.trains else 'inference'} step on {self.card or 'a CUDA GPU'}, "
            f"{conditions(self.autocast_dtype, self.given_options)}.\nThe set-up: {self._set_up()}.\n"
            f"This is a count, not a run. It may use {size_text(self.usable_bytes)} of {size_text(self.budget_bytes)}, "
            f"with cuDNN's workspaces and the allocator's losses, and leaves {size_text(self.margin_bytes)} free."
        )
        rows = [
            (method, *_cells(self._last_that_fits(method)), *_cells(self._first_too_large(method)))
            for method in self.largest
        ]
        parts = {"weights": fixed.weights, "gradients": fixed.gradients}
        if self.optimizer:
            parts[f"{self.optimizer}'s state"] = fixed.optimizer_state
            parts["its temporary tensors"] = fixed.optimizer_temporary
        more = {"copies of weights": fixed.weight_copies, "gathered by FSDP": fixed.gathered}
        parts |= {name: count for name, count in more.items() if count}
        if outside := self.counts[STOCK][0].outside_bytes:
            parts[f"other tensors, at size {self.counts[STOCK][0].size}"] = outside
        return [
            heading,
            Table(("method", "largest size that fits", "needs", "next size", "needs"), rows),
            Table(list(parts), [[size_text(count) for count in parts.values()]]),
            *self.notes,
            *self.assumptions,
            self.verdict,
        ]

    def content(self) -> Json:
        answers = {"size": self.size, "options": None if self.size is None else self.options}
        return {**answers, "stock_size": self.stock_size, "verdict": self.verdict, **asdict(self)}

    def figure(self) -> Figure:
        """Plot memory against size, with a point for each count."""
        figure = new_figure(7.5, 4.2)
        axes = figure.subplots()
        sizes = sorted({count.size for counts in self.counts.values() for count in counts})
        are_numbers = all(isinstance(size, numbers.Real) for size in sizes)
        places = {size: size if are_numbers else place for place, size in enumerate(sizes)}
        if not are_numbers:
            axes.set_xticks(range(len(sizes)), list(map(str, sizes)))
        for method, counts in self.counts.items():
            gibibytes = [count.needed_bytes / 2**30 for count in counts]
            color = "tab:gray" if method == STOCK else None
            axes.plot([places[count.size] for count in counts], gibibytes, "o-", color=color, label=method)
        axes.axhline(
            self.usable_bytes / 2**30, color="black", linestyle="--", label="the budget less the margin"
        )
        axes.set(xlabel="size", ylabel="GiB", ylim=(0, 1.5 * self.budget_bytes / 2**30))
        axes.set_title("Memory of a training step. This is a count, not a run.", size="medium")
        axes.legend(loc="lower right", fontsize="small")
        return figure


def _cells(count: SizeCount | None) -> tuple[object, str]:
    return ("none", "") if count is None else (count.size, size_text(count.needed_bytes))
