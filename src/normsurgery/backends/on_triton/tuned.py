"""Tuning files: what `normsurgery tune` found best on one GPU and Triton version. Nothing here times anything."""

from __future__ import annotations

import functools
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import filelock

from normsurgery.backends.contract import cache_folder
from normsurgery.backends.on_triton.building import TRITON_VERSION
from normsurgery.backends.plans import ALTERNATIVES, Chip, Tuning
from normsurgery.files import Json, write_atomically
from normsurgery.notices import warn_once
from normsurgery.spec import Spec

FORMAT = 1
SWITCH = "NORMSURGERY_TUNING"
DROPPED = (
    "packed_bytes",
    "interleaved_bytes",
)  # files of 0.3 may turn off these plans, which no longer exist
SHIPPED = Path(__file__).parent / "tunings"  # a file here serves users who have not tuned that GPU


class Case(NamedTuple):
    """What a plan depends on. The storage format is no part of it, since that must not change the output."""

    kind: str
    channels: int  # 0 for the row norms, like `groups`
    groups: int
    length: int  # of a row, or positions in a channel
    channels_last: bool
    itemsize: int
    batch: int  # samples, or rows


def case_of(spec: Spec) -> Case:
    shape = spec.geometry
    if spec.kind == "groupnorm":
        return Case(
            spec.kind, shape.lines, spec.size, shape.length, shape.interleaved, spec.itemsize, shape.samples
        )
    return Case(spec.kind, 0, 0, shape.length, shape.interleaved, spec.itemsize, spec.statistics)


def tuning_for(spec: Spec, chip: Chip) -> Tuning:
    """Return the tuning of the same case at the nearest batch within a factor of two, and otherwise the default."""
    case, known = case_of(spec), _loaded(chip.name)

    def distance(other: Case) -> float:
        return max(other.batch / case.batch, case.batch / other.batch)

    near = [other for other in known if other._replace(batch=case.batch) == case and distance(other) <= 2]
    return known[min(near, key=distance)] if near else Tuning()


def chosen_file() -> Path | None:
    choice = os.environ.get(SWITCH, "")
    return None if not choice or _is_off() else Path(os.path.expanduser(choice))


def default_file(gpu: str) -> Path | None:
    cache = cache_folder()
    return None if cache is None else cache / _file_name(gpu)


def _file_name(gpu: str) -> str:
    version = ".".join(map(str, TRITON_VERSION))
    return f"{re.sub('[^a-z0-9]+', '-', gpu.lower()).strip('-')}-triton-{version}.json"


def read(path: Path) -> dict[Case, Tuning]:
    """Raises `OSError`, or a `ValueError` that says what is wrong."""
    content = json.loads(path.read_bytes())
    if (
        not isinstance(content, dict)
        or content.get("format") != FORMAT
        or not isinstance(content.get("plans"), list)
    ):
        raise ValueError(f"it is not a tuning file of format {FORMAT}")
    return dict(map(_entry, content["plans"]))


def write(path: Path, gpu: str, tunings: dict[Case, Tuning]) -> None:
    plans = [{**case._asdict(), "tuning": changes(tuning)} for case, tuning in sorted(tunings.items())]
    content = {"format": FORMAT, "gpu": gpu, "triton": ".".join(map(str, TRITON_VERSION)), "plans": plans}
    write_atomically(path, json.dumps(content, indent=1) + "\n")


def update(path: Path, gpu: str, tunings: dict[Case, Tuning]) -> None:
    """Add these to the file, and keep what other processes have added meanwhile."""
    with filelock.FileLock(f"{path}.lock"):
        write(path, gpu, (read(path) if path.exists() else {}) | tunings)


def changes(tuning: Tuning) -> dict[str, int]:
    return {name: value for name, value in tuning._asdict().items() if value != getattr(Tuning(), name)}


def _is_off() -> bool:
    return os.environ.get(SWITCH, "").lower() in ("0", "off")


@functools.cache
def _loaded(gpu: str) -> dict[Case, Tuning]:
    """Read once, so that a process never changes its plans."""
    path = chosen_file()
    if path is None and gpu and not _is_off():
        choices = (default_file(gpu), SHIPPED / _file_name(gpu))
        path = next((file for file in choices if file is not None and os.path.exists(file)), None)
    try:
        return {} if path is None else read(path)
    except (OSError, ValueError) as error:
        warn_once(f"Using the default launch plans, because the tuning file {path} cannot be read: {error}")
        return {}


def _entry(plan: Json) -> tuple[Case, Tuning]:
    try:
        case, tuning = (
            Case(*(plan[name] for name in Case._fields)),
            Tuning(**{name: value for name, value in plan["tuning"].items() if name not in DROPPED}),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a plan has a missing or unknown field: {error}") from None
    if list(map(type, case)) != [str, int, int, int, bool, int, int] or case.batch < 1:
        raise ValueError(f"a plan is for no possible norm: {case}")
    for name, value in tuning._asdict().items():
        allowed = (getattr(Tuning(), name), *ALTERNATIVES[name])
        if type(value) is not int or value not in allowed:
            raise ValueError(f"{name} must be one of {allowed}, not {value!r}")
    return case, tuning
