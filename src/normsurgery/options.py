"""The options, defined once for the function, the Composer Algorithm and YAML."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import functools
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import torch

from normsurgery import pickles
from normsurgery._compat import constant_while_compiling
from normsurgery.record import Record
from normsurgery.spec.formats import EIGHT_BIT

SCALE_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
CHOICES = {
    "backend": ("auto", "triton", "torch"),
    "save_format": ("half", *EIGHT_BIT),
    "scale_rounding": ("up", "down", "none"),
    "scale_dtype": tuple(SCALE_DTYPES),
    "output_dtype": ("auto", "autocast"),
    "apply_at": ("init", "before_load", "after_load"),
}
SWITCHES = (
    "enabled",
    "groupnorm",
    "layernorm",
    "rmsnorm",
    "instancenorm",
    "fuse_activation",
    "recompute_output",
)
PATTERNS = ("include", "exclude")

OptionValues = dict[str, Any]  # some of the options by name, which can be passed as keywords


_identities: dict[tuple, int] = {}


class OptionError(ValueError):
    """An option has an unknown name, or a value that it cannot take."""


@dataclass(frozen=True)
class ComputeOptions:
    """How one norm runs. Each swapped module holds one."""

    backend: str = "auto"
    save_format: str = "half"
    scale_rounding: str = "up"
    scale_dtype: str = "bfloat16"
    recompute_output: bool = False
    fuse_activation: bool = True  # and every other step: sums, scales, shifts and casts
    output_dtype: str = "autocast"  # whoever calls our functions or builds our classes has asked for it

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            object.__setattr__(self, name, _checked(name, getattr(self, name)))

    def __reduce__(self) -> tuple:
        return pickles.reduced("options", dataclasses.asdict(self))

    def unusual(self, usual: ComputeOptions) -> str:
        """Return those that differ, as keywords."""
        changed = [
            name
            for name in ComputeOptions.__dataclass_fields__
            if getattr(self, name) != getattr(usual, name)
        ]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)

    @functools.cached_property
    def identity(self) -> int:
        """Equal options have the same, and it is quicker to hash than they are."""
        return _identities.setdefault(dataclasses.astuple(self), len(_identities))

    @functools.cached_property
    def record(self) -> Record:
        """Surgery gives each norm options of its own, and a copy of them starts without a record."""
        return Record()


@dataclass(frozen=True)
class Options(ComputeOptions):
    """Which norms to take, and how they run."""

    output_dtype: str = "auto"
    enabled: bool = True
    groupnorm: bool = True
    layernorm: bool = True
    rmsnorm: bool = True
    attribute: str | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    apply_at: str = "init"  # read by the Composer Algorithm alone, but any recipe may hold it
    instancenorm: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        _check_names(given, NAMES)
        return cls(**given)

    def compute(self) -> ComputeOptions:
        return ComputeOptions(**{f.name: getattr(self, f.name) for f in dataclasses.fields(ComputeOptions)})

    def changed(self) -> OptionValues:
        """Return the options that differ from their defaults, as plain Python values."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value != getattr(Options, name)
        }


def options_from(fields: OptionValues) -> ComputeOptions:
    return Options(**fields) if "enabled" in fields else ComputeOptions(**fields)


NAMES = tuple(field.name for field in dataclasses.fields(Options))


class ComputeKeywords(TypedDict, total=False):
    """The options that the functions and the modules take."""

    backend: Literal["auto", "triton", "torch"]
    save_format: Literal["half", "int8", "fp8"]
    scale_rounding: Literal["up", "down", "none"]
    scale_dtype: Literal["bfloat16", "float16", "float32"] | torch.dtype
    recompute_output: bool


class AlgorithmKeywords(ComputeKeywords, total=False):
    """Every option but `apply_at`, for which the Composer Algorithm also takes an `Event`."""

    enabled: bool
    groupnorm: bool
    layernorm: bool
    rmsnorm: bool
    instancenorm: bool
    attribute: str | None
    include: str | Collection[str] | None
    exclude: str | Collection[str] | None
    fuse_activation: bool
    output_dtype: Literal["auto", "autocast"]


class SurgeryKeywords(AlgorithmKeywords, total=False):
    """The fields of `Options`, as editors and type checkers see them."""

    apply_at: Literal["init", "before_load", "after_load"]


KEYWORDS = tuple(ComputeKeywords.__annotations__)
_parsed: dict[tuple, ComputeOptions] = {}


def compute_options(keywords: Mapping[str, object]) -> ComputeOptions:
    """Validate the options once for each distinct call, since the functions are on the hot path."""
    return _compute_options(*keywords, *keywords.values()) if keywords else _DEFAULTS


@constant_while_compiling
def _compute_options(*flat: Any) -> ComputeOptions:
    """`flat` is the names, then the values."""
    try:
        return _parsed[flat]
    except (KeyError, TypeError):
        given = dict(zip(flat, flat[len(flat) // 2 :]))
    _check_names(given, KEYWORDS)
    return _parsed.setdefault(flat, ComputeOptions(**given))


def _check_names(given: Iterable[str], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise OptionError(f"unknown option {name!r}. {suggest(name, known)}")


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or else all of them."""
    known = list(known)
    nearest = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def _checked(name: str, value: object) -> Any:
    if name in SWITCHES:
        if not isinstance(value, bool):
            raise OptionError(f"{name} must be true or false, not {reprlib.repr(value)}.")
    elif name in CHOICES:
        if isinstance(value, torch.dtype | enum.Enum | str):
            # Also takes torch.float16, and Composer's Event.INIT.
            value = str(value).lower().removeprefix("torch.").removeprefix("event.")
        if value not in CHOICES[name]:
            raise OptionError(f"{name} cannot be {reprlib.repr(value)}. {suggest(value, CHOICES[name])}")
    elif name in PATTERNS:
        return _patterns(name, value)
    elif not (value is None or isinstance(value, str)):
        raise OptionError(f"{name} must be a dotted path such as 'unet', not {reprlib.repr(value)}.")
    return value


def _patterns(name: str, value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str):
        return (value,)
    # Hydra's ListConfig is a Sequence but not a list.
    if not isinstance(value, Sequence | set | frozenset) or not all(isinstance(p, str) for p in value):
        raise OptionError(
            f"{name} must be a glob or a list of globs such as ['*.norm1'], not {reprlib.repr(value)}."
        )
    return tuple(value if isinstance(value, Sequence) else sorted(value))


_DEFAULTS = ComputeOptions()
