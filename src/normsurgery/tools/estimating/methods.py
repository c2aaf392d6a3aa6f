"""The ways to run a model that the reports compare. A method's name says which options it adds."""

from __future__ import annotations

from collections.abc import Collection

from normsurgery.options import OptionValues

STOCK, OURS = "stock", "normsurgery"
WITH_INSTANCENORM = f"{OURS} instancenorm"
APPROXIMATE = "8-bit storage makes the gradients approximate, so check them with normsurgery.audit."
_WORDS: dict[str, OptionValues] = {
    "instancenorm": {"instancenorm": True},
    "int8": {"save_format": "int8"},
    "recompute": {"recompute_output": True},
}
_MEMORY_OPTIONS = ("", " int8", " recompute", " int8 recompute")


def added_options(method: str) -> OptionValues:
    if method == STOCK:
        return {"enabled": False}
    return {name: value for word in method.split()[1:] for name, value in _WORDS[word].items()}


def with_memory_options(method: str, fixed: Collection[str]) -> list[str]:
    """Return the method, and that with each set of memory options which changes none of the fixed options."""
    return [
        method + words for words in _MEMORY_OPTIONS if added_options(OURS + words).keys().isdisjoint(fixed)
    ]


def preference(method: str) -> tuple[bool, bool, int]:
    """Between methods that do equally well, exact gradients come first, and then fewer options."""
    return method == STOCK, "int8" in method, len(method.split())


def is_approximate(options: OptionValues) -> bool:
    return options.get("enabled", True) and options.get("save_format", "half") != "half"


def as_keywords(options: OptionValues) -> list[str]:
    return [
        f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
        for name, value in options.items()
    ]


def conditions(autocast_dtype: str | None, options: OptionValues) -> str:
    """Return how a step was counted, for a report's first line."""
    precision = f"under {autocast_dtype} autocast" if autocast_dtype else "without autocast"
    given = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"{precision}, with {given or 'the default options'}"
