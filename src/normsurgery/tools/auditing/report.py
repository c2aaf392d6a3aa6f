"""An audit's findings: as objects, a table, a recipe, JSON and a plot."""

from __future__ import annotations

import glob
import json
import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from normsurgery.files import Json
from normsurgery.options import OptionValues
from normsurgery.tables import Table, size_text
from normsurgery.tools.reports import Report, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PRINTED_NORMS = 15
NOISY = 0.25  # where stock autocast's own gradient error passes this, it can hide any harm


@dataclass(frozen=True)
class Comparison:
    """One way to run the whole model, against fp32."""

    loss: float
    gradient_error: float  # relative L2
    gradient_cosine: float
    live_bytes: int  # after forward


@dataclass(frozen=True)
class NormAudit:
    name: str
    type: str
    output_error: float  # relative L2
    loss_effect: float  # of the 16-bit output: an estimate, in the loss's units
    gradient_effect: float  # likewise, relative to the model's gradient
    input_min: float
    input_max: float
    mean_over_spread: float  # the largest of any row or group
    bytes_saved: int  # of what the norm and a fused activation keep, against stock autocast
    excluded: bool


@dataclass(frozen=True, repr=False)
class AuditReport(Report):
    autocast_dtype: str
    device: str
    options: OptionValues
    comparisons: dict[str, Comparison]
    norms: list[NormAudit]
    exclude: list[str]  # qualified names of the norms to leave alone
    not_audited: dict[str, str]  # why, by name
    failures: list[str]  # errors that the model raised with surgery, and not without
    passes: int
    compared: str = "gradient"  # or for inference "output", to which the errors in `comparisons` then refer

    @property
    def recipe(self) -> str:
        """Return YAML for `load_recipe`: the audited options, with `exclude` added."""
        options = dict(self.options)
        if self.exclude:
            options["exclude"] = [*options.get("exclude", ()), *map(glob.escape, self.exclude)]
        lines = [f"\n    {name}: {json.dumps(value)}" for name, value in options.items()]
        return "algorithms:\n  low_precision_norm:" + ("".join(lines) or " {}") + "\n"

    @property
    def verdict(self) -> str:
        if not self.norms:
            return "No norm was audited: surgery takes none that loss_fn calls."
        if self.exclude:
            return f"Leave {len(self.exclude)} of {len(self.norms)} norms alone: {', '.join(self.exclude)}."
        if self.comparisons["stock autocast"].gradient_error > NOISY:
            return "Inconclusive: stock autocast is itself far from fp32 on this batch, and could hide harm."
        return (
            f"No norm needs excluding: with all {len(self.norms)} taken, "
            f"{self.compared}s stay near stock autocast's error."
        )

    def content(self) -> Json:
        return {**asdict(self), "recipe": self.recipe}

    def figure(self) -> Figure:
        """Plot each norm's estimated effect beside the model's measured errors."""
        figure = new_figure(10, 4.5)
        axes = figure.subplots()
        for excluded, label, color in ((False, "taken", "tab:blue"), (True, "to exclude", "tab:red")):
            points = [(i, n) for i, n in enumerate(self.norms) if n.excluded == excluded]
            if points:
                heights = [self._effect(n) if math.isfinite(self._effect(n)) else 1.0 for _, n in points]
                axes.bar([i for i, _ in points], heights, color=color, label=f"one norm, {label} (estimated)")
        for (name, comparison), style in zip(list(self.comparisons.items())[1:], ("--", "-", ":")):
            axes.axhline(
                comparison.gradient_error, color="black", linestyle=style, label=f"whole model, {name}"
            )
        named = [i for i, n in enumerate(self.norms) if n.excluded or i % -(-len(self.norms) // 14) == 0]
        axes.set_xticks(
            named,
            [_shortened(self.norms[i].name) for i in named],
            rotation=35,
            ha="right",
            fontsize="x-small",
        )
        axes.set(
            yscale="log",
            ylabel=f"relative {self.compared} error",
            title=f"Audit in {self.autocast_dtype} against fp32",
        )
        figure.legend(loc="outside right upper", fontsize="small")
        return figure

    def _effect(self, norm: NormAudit) -> float:
        return norm.gradient_effect if self.compared == "gradient" else norm.output_error

    def sections(self) -> list[Table | str]:
        ranked = sorted(self.norms, key=lambda n: (not n.excluded, -self._effect(n)))
        shown = ranked[: max(PRINTED_NORMS, len(self.exclude))]
        model_rows = [
            (
                name,
                f"{c.loss:.6g}",
                f"{c.gradient_error:.2%}",
                f"{c.gradient_cosine:.5f}",
                size_text(c.live_bytes),
            )
            for name, c in self.comparisons.items()
        ]
        norm_rows = [
            (
                (n.name or "(root)") + (" (exclude)" if n.excluded else ""),
                f"{n.output_error:.2%}",
                f"{n.loss_effect:.1e}",
                f"{n.gradient_effect:.2%}",
                f"{n.input_min:.3g} to {n.input_max:.3g}",
                f"{n.mean_over_spread:.2g}",
                size_text(n.bytes_saved),
            )
            for n in shown
        ]
        return [
            f"Audit in {self.autocast_dtype} autocast on {self.device}, {self.passes} passes.",
            Table(("model", "loss", f"{self.compared} error", "cosine", "alive after forward"), model_rows),
            f"The {len(shown)} of {len(self.norms)} norms where a 16-bit output has the largest estimated effect:",
            Table(
                ("norm", "output error", "on loss", "on gradient", "input range", "mean/spread", "saves"),
                norm_rows,
            ),
            *([f"Not audited: {len(self.not_audited)} (see .not_audited)."] if self.not_audited else []),
            *(f"With surgery, the model raised: {failure}" for failure in self.failures),
            self.verdict,
            self.recipe,
        ]


def _shortened(name: str) -> str:
    return name if len(name) <= 36 else f"…{name[-35:]}"
