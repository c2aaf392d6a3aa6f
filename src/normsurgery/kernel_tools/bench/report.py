"""Benchmark results as tables and a plot."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Any

from normsurgery.files import Json, write_atomically
from normsurgery.kernel_tools.bench.peers import COPY, EAGER, OURS, STOCK
from normsurgery.tables import Table
from normsurgery.tools.reports import json_text, new_figure, save_figure

FORMAT = 1
PHASES = {"total_ms": "forward + backward", "forward_ms": "forward"}
BASES = {"norms": OURS, "blocks": EAGER, "host": OURS, "sweep": "default"}  # what each section is set against
CLOCKS = (
    "Device time is that of the kernels alone, from a cold cache. Eager time is that of each call in a loop, "
    "so it shows the host where that is slower. Training steps are timed eagerly."
)


def read(path: Path) -> Json:
    try:
        results = json.loads(path.read_text())
    except ValueError:
        results = None
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not a results.json of format {FORMAT}, as `normsurgery bench` writes it."
        )
    return results


def write(results: Json, out: Path) -> str:
    out.mkdir(parents=True, exist_ok=True)
    json_text(results, out / "results.json")
    text = markdown(results)
    write_atomically(out / "results.md", text)
    try:
        save_figure(plot(results), out / "results.png")
    except ImportError as error:
        text += f"\nNo plot was drawn ({error}). `normsurgery bench --report {out / 'results.json'}` draws it later.\n"
    return text


def markdown(results: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"# Benchmark\n\nTimed: {results['timed']}, on {results['hardware']} ({versions}; {results['date']})."
    ]
    if results["device"] == "cpu":
        parts.append("No GPU was used, and no figure here is the time of a Triton kernel.")
    if _has_two_clocks(results.get("norms", [])):
        parts.append(CLOCKS)
    for section, base in BASES.items():
        for phase, title in _phases(results[section]).items() if section in results else ():
            parts.append(f"## {section.capitalize()}: {title}\n\nOther columns are time over that of {base}.")
            parts.append(str(_ratio_table(results[section], base, phase)))
    for step in results.get("steps", ()):
        parts += [f"## Training step: {step['workload']}", str(_step_table(step["methods"]))]
    notes = [f"- Skipped {name}: {reason}." for name, reason in results["skipped"].items()]
    notes += [f"- Failed on {name}: {reason}" for name, reason in results.get("failed", {}).items()]
    for case in (case for section in (*BASES, "steps") for case in results.get(section, ())):
        for name, result in _entries(case).items():
            if "skipped" in result:
                notes.append(f"- Skipped {name} on {case['workload']}: {result['skipped']}")
            elif result.get("wrong"):
                notes.append(f"- {name} is off by {result['error']:.2g} (relative L2) on {case['workload']}.")
            if "ran" in result:
                notes.append(f"- On {case['workload']}, {name} ran {result['ran']}.")
    for name, workloads in _unfused(results.get("norms", [])).items():
        notes.append(
            f"- {name} is unfused in this torch, so it is a weak baseline, on {', '.join(workloads)}."
        )
    return "\n\n".join([*parts, *(["## Notes", "\n".join(notes)] if notes else [])]) + "\n"


def _has_two_clocks(cases: list[Json]) -> bool:
    return any("eager_total_ms" in entry for case in cases for entry in _entries(case).values())


def _phases(cases: list[Json]) -> dict[str, str]:
    if not _has_two_clocks(cases):
        return PHASES
    clocks = {"": "device time", "eager_": "eager time"}
    return {
        key + phase: f"{title}, {clock}" for key, clock in clocks.items() for phase, title in PHASES.items()
    }


def _unfused(cases: list[Json]) -> dict[str, list[str]]:
    workloads: dict[str, list[str]] = {}
    for case in cases:
        for name in (name for name, entry in _entries(case).items() if entry.get("unfused")):
            workloads.setdefault(name, []).append(case["workload"])
    return workloads


def _entries(case: Json) -> dict[str, Json]:
    return case.get("methods") or case["plans"]


def _ratios(case: Json, base: str, phase: str) -> dict[str, float]:
    entries = _entries(case)
    return {name: entry[phase] / entries[base][phase] for name, entry in entries.items() if phase in entry}


def _ratio_table(cases: list[Json], base: str, phase: str) -> Table:
    ratios = [_ratios(case, base, phase) for case in cases]
    others = list(dict.fromkeys(name for ratio in ratios for name in ratio if name != base))
    rows = [
        (
            case["workload"],
            f"{_entries(case)[base][phase]:.4g}",
            *(f"{ratio[n]:.2f}" if n in ratio else "" for n in others),
        )
        for case, ratio in zip(cases, ratios)
    ]
    families = [case["workload"].split()[0] for case in cases]
    for family in dict.fromkeys(f for f in families if families.count(f) > 1):
        columns = (
            [r[name] for r, f in zip(ratios, families) if f == family and name in r] for name in others
        )
        rows.append(
            (
                f"{family}, geometric mean",
                "",
                *(f"{statistics.geometric_mean(c):.2f}" if c else "" for c in columns),
            )
        )
    return Table(("workload", f"{base}, ms", *others), rows)


def _step_table(methods: dict[str, Json]) -> Table:
    rows = [
        (
            name,
            f"{result['step_ms']:.1f}",
            f"{methods[STOCK]['step_ms'] / result['step_ms']:.2f}" if "step_ms" in methods[STOCK] else "",
            *(
                f"{result[key] / 2**20:.0f}" if key in result else ""
                for key in ("activation_bytes", "peak_bytes")
            ),
        )
        for name, result in methods.items()
        if "skipped" not in result
    ]
    return Table(
        ("method", "ms", f"speed-up over {STOCK}", "alive after forward, MiB", "GPU peak, MiB"), rows
    )


def plot(results: Json) -> Any:
    base = "default" if "sweep" in results else OURS
    rows = [(c["workload"], _ratios(c, base, "total_ms")) for s in BASES for c in results.get(s, ())]
    timed = [step for step in results.get("steps", ()) if "step_ms" in step["methods"][OURS]]
    rows += [(step["workload"], _ratios(step, OURS, "step_ms")) for step in timed]
    figure = new_figure(11, 2.6 + 0.3 * len(rows))
    axes = figure.subplots()
    names = dict.fromkeys(name for _, ratios in rows for name in ratios if name != base)
    for index, name in enumerate(names):
        points = [(ratios[name], row) for row, (_, ratios) in enumerate(rows) if name in ratios]
        style: dict[str, Any] = (
            {"marker": "|", "color": "black", "s": 120}
            if name == COPY
            else {"marker": "osD^vP<>X"[index % 9], "alpha": 0.8}
        )
        axes.scatter(*zip(*points), label=name, **style)
    axes.axvline(1, color="gray")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlim(min(0.5, axes.get_xlim()[0]), max(2, axes.get_xlim()[1]))
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel(f"forward + backward time over that of {base} (right of the line is slower)")
    axes.set_title(f"Timed: {results['timed']}, on {results['hardware']}")
    if names:
        figure.legend(loc="outside lower center", ncols=4, fontsize="small")
    return figure
