"""An estimate's findings: as objects, a table, a verdict, JSON and a plot."""

from __future__ import annotations

import collections
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from normsurgery.files import Json
from normsurgery.options import OptionValues
from normsurgery.tables import Table, group_name, size_text
from normsurgery.tools.estimating.methods import (
    APPROXIMATE,
    OURS,
    STOCK,
    added_options,
    as_keywords,
    conditions,
    is_approximate,
    preference,
)
from normsurgery.tools.reports import Report, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A saving is worth a dependency from this share of the weights and the peak together, or of the step's traffic.
WORTHWHILE = 0.05
_MOST_KINDS = 8  # of layers in the table


@dataclass(frozen=True)
class NormCalls:
    """The calls of one norm in one forward pass."""

    name: str
    type: str
    on_kernels: int
    fused: int  # of those on our kernels
    fell_back: int
    reason: str  # why it fell back; or else what `summary` says about its fusion


@dataclass(frozen=True)
class FunctionalCalls:
    """Calls of one of torch's norm functions outside any norm module, which surgery cannot reach."""

    function: str
    line: str  # file:number
    calls: int


@dataclass(frozen=True, repr=False)
class EstimateReport(Report):
    """The dicts are by method: "stock", "normsurgery", and "normsurgery" with each further memory option."""

    autocast_dtype: str | None
    torch_version: str
    options: OptionValues
    weight_bytes: int  # parameters and buffers, which no other figure includes
    kept_bytes: dict[str, int]  # alive after forward
    # The peak is over forward and backward, with the weights' gradients, of the first step or a later one.
    peak_bytes: dict[str, int]
    moved_bytes: dict[str, int]  # read and written by the norms and their neighbours
    other_moved_bytes: int  # by the rest of the step, under any method
    norms: list[NormCalls]
    functional_calls: list[FunctionalCalls]
    notes: list[str]  # the warnings that surgery would give
    # This splits `kept_bytes` by kind of layer, the largest first.
    kept_by_layer: dict[str, dict[str, int]] = field(default_factory=dict)
    later_peak_bytes: dict[str, int] = field(default_factory=dict)  # once the first step's copies are gone
    assumptions: list[str] = field(default_factory=list)  # made where the step needed a tensor's values
    # The "peak" and the "moved" bytes with `output_dtype="autocast"`. That changes the numbers, so it is no method.
    autocast_outputs: dict[str, int] = field(default_factory=dict)

    @property
    def best_method(self) -> str:
        return min(self.peak_bytes, key=lambda method: (self.peak_bytes[method], preference(method)))

    @property
    def best_options(self) -> OptionValues:
        """Return the keywords with the lowest peak, with those that were given. Between equal peaks, the exact ones."""
        return self.options | added_options(self.best_method)

    def memory_saving(self, method: str = OURS) -> float:
        """Return it as a share of the weights and stock's peak together."""
        return _share(
            self.peak_bytes[STOCK] - self.peak_bytes[method], self.weight_bytes + self.peak_bytes[STOCK]
        )

    def traffic_saving(self, method: str = OURS) -> float:
        """Return it as a share of all the bytes that stock's step moves."""
        stock = self.moved_bytes[STOCK]
        return _share(stock - self.moved_bytes[method], stock + self.other_moved_bytes)

    @property
    def is_worthwhile(self) -> bool:
        return max(self.memory_saving(), self.traffic_saving()) >= WORTHWHILE

    @property
    def verdict(self) -> str:
        sentences = [self._verdict_on_given_options()]
        if self._gains_from_more_options():
            *others, last = as_keywords(added_options(self.best_method))
            keywords = f"{', '.join(others)} and {last}" if others else last
            saving = _less(self.memory_saving(self.best_method), "less")
            sentences.append(f"With {keywords}, it needs {saving} memory.")
        elif "int8" in self.best_method:
            sentences.append("The best options, with int8, save little more.")
        sentences += [APPROXIMATE] if is_approximate(self.best_options) else []
        return " ".join(filter(None, [*sentences, self._verdict_on_outputs()]))

    def _verdict_on_outputs(self) -> str:
        if not self.autocast_outputs:
            return ""
        peak, moved = self.peak_bytes[STOCK], self.moved_bytes[STOCK]
        memory = _share(peak - self.autocast_outputs["peak"], self.weight_bytes + peak)
        traffic = _share(moved - self.autocast_outputs["moved"], moved + self.other_moved_bytes)
        if max(memory - self.memory_saving(), traffic - self.traffic_saving()) < WORTHWHILE:
            return ""
        return (
            f'With output_dtype="autocast" alone, it needs {_less(memory, "less")} memory and moves '
            f"{_less(traffic, 'fewer')} bytes. That changes its numbers, so check it with normsurgery.audit."
        )

    def _gains_from_more_options(self) -> bool:
        gain = self.memory_saving(self.best_method) - self.memory_saving()
        return self.best_method != STOCK and gain >= WORTHWHILE

    def _verdict_on_given_options(self) -> str:
        if not any(norm.on_kernels for norm in self.norms):
            start = (
                "Worth it with other options: with these,"
                if self._gains_from_more_options()
                else "Not worth it here:"
            )
            return f"{start} no call of a norm would run on normsurgery's kernels."
        return (
            f"{'Worth it' if self.is_worthwhile else 'Not worth it here with these options'}: the step needs "
            f"{_less(self.memory_saving(), 'less')} memory, weights included, and moves "
            f"{_less(self.traffic_saving(), 'fewer')} bytes."
        )

    def content(self) -> Json:
        answers = {"verdict": self.verdict, "best_options": self.best_options}
        return {**asdict(self), **answers}

    def figure(self) -> Figure:
        """Plot the table's three columns."""
        figure = new_figure(11, 3.2)
        for axes, (title, sizes) in zip(figure.subplots(1, 3, sharey=True), self._columns().items()):
            colors = ["tab:gray" if method == STOCK else "tab:blue" for method in sizes]
            bars = axes.barh(list(sizes), list(sizes.values()), color=colors)
            axes.bar_label(bars, list(map(size_text, sizes.values())), padding=3, fontsize="small")
            axes.set(title=title, xticks=[], xlim=(0, 1.35 * max(1, *sizes.values())))
        axes.invert_yaxis()
        figure.suptitle(
            f"Counted, not timed. The weights take {size_text(self.weight_bytes)} more.", size="medium"
        )
        return figure

    def _columns(self) -> dict[str, dict[str, int]]:
        return {
            "kept after forward": self.kept_bytes,
            "peak": self.peak_bytes,
            "moved by norms and neighbours": self.moved_bytes,
        }

    def sections(self) -> list[Table | str]:
        columns, weights = self._columns(), size_text(self.weight_bytes)
        rows = [
            (m, *(_beside_stock(sizes, m) for sizes in columns.values()), weights) for m in self.kept_bytes
        ]
        sections: list[Table | str] = [
            f"One eager step on a CUDA GPU, {conditions(self.autocast_dtype, self.options)}. Counted, not timed.",
            Table(("method", *columns, "weights"), rows),
        ]
        if self.kept_by_layer:
            sections.append(self._layer_table())
        if self.norms:
            sections.append(self._norm_table())
        if self.functional_calls:
            sites = [(site.function, site.calls, site.line) for site in self.functional_calls]
            sections.append(Table(("function that surgery cannot reach", "calls", "at"), sites))
        return [*sections, *self.notes, *self.assumptions, self.verdict]

    def _layer_table(self) -> Table:
        """The largest kinds have a row each, and the others share one."""
        columns = {method: self.kept_by_layer[method] for method in (STOCK, OURS, self.best_method)}
        totals = sum(map(collections.Counter, columns.values()), collections.Counter[str]())
        kinds = [kind for kind, _ in totals.most_common()]
        groups = [[kind] for kind in kinds[:_MOST_KINDS]] + [kinds[_MOST_KINDS:]]
        rows = [
            (
                group_name(group),
                *(size_text(sum(sizes.get(k, 0) for k in group)) for sizes in columns.values()),
            )
            for group in groups
            if group
        ]
        return Table(("kept after forward, by", *columns), rows)

    def _norm_table(self) -> Table:
        """Norms that fare alike share a row."""
        alike = collections.defaultdict(list)
        for norm in self.norms:
            is_called = norm.on_kernels or norm.fell_back
            alike[norm.type, norm.reason if is_called else "loss_fn never calls it"].append(norm)
        rows = [
            (
                group_name([norm.name for norm in norms]),
                cls,
                *(
                    sum(getattr(norm, count) for norm in norms)
                    for count in ("on_kernels", "fused", "fell_back")
                ),
                reason,
            )
            for (cls, reason), norms in alike.items()
        ]
        return Table(("norms", "class", "calls on our kernels", "fused", "fell back", "note"), rows)


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _less(saving: float, word: str) -> str:
    return f"{abs(saving):.1%} {word if saving > -0.0005 else 'more'}"


def _beside_stock(sizes: dict[str, int], method: str) -> str:
    change = round(100 * _share(sizes[method] - sizes[STOCK], sizes[STOCK]))
    return size_text(sizes[method]) + ("" if method == STOCK else f" ({change:+}%)")
