"""Reading a budget, a margin and a list of sizes as people give them."""

from __future__ import annotations

import itertools
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*|(?=\.\d))(?:\.\d*)?(?:e\+?\d+)?"
_AMOUNT = re.compile(rf"(?P<number>{_NUMBER})\s*(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?:b|bytes)?")
_PREFIXES = ("", "k", "m", "g", "t")
_SMALLEST_AMOUNT = 1000  # bytes; whoever gives fewer has left out the unit


def as_bytes(amount: object, name: str) -> int:
    """GB and its kin are powers of 1000, and GiB and its kin are powers of 1024."""
    count = math.nan
    if isinstance(amount, numbers.Real):
        count = float(amount)
    elif isinstance(amount, str) and (parts := _AMOUNT.fullmatch(amount.strip().lower())):
        unit = (1024 if parts["binary"] else 1000) ** _PREFIXES.index(parts["prefix"] or "")
        count = float(parts["number"].replace(",", "")) * unit
    if not (math.isfinite(count) and count > 0):
        raise ValueError(f'the {name} must be a number of bytes, or text such as "24 GiB", not {amount!r}.')
    if count < _SMALLEST_AMOUNT:
        raise ValueError(
            f'the {name} {amount!r} is only {count:g} bytes. Give its unit, as in "{count:g} GiB".'
        )
    return round(count)


def margin_bytes(margin: object, budget: int) -> int:
    """A margin is a share of the budget, as 0.1 or "10%", or else an amount."""
    number = re.fullmatch(r"(?P<value>\d*\.?\d+(?:e-\d+)?)\s*(?P<percent>%)?", str(margin).strip())
    if number and number["percent"]:
        count = round(float(number["value"]) / 100 * budget)
    elif number and float(number["value"]) < 1:
        count = round(float(number["value"]) * budget)
    else:
        try:
            count = as_bytes(margin, "margin")
        except ValueError:
            raise ValueError(
                f'the margin must be a share, such as 0.1 or "10%", or an amount, such as "2 GiB", not {margin!r}.'
            ) from None
    if count >= budget:
        raise ValueError(f"the margin {margin!r} leaves nothing of the budget.")
    return count


def ascending(sizes: object) -> Sequence[Any]:
    if hasattr(sizes, "tolist"):  # an array's own numbers cannot be written as JSON
        sizes = sizes.tolist()
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise TypeError(f"sizes must be a list or a range, such as range(1, 65), not {sizes!r}.")
    if not isinstance(sizes, range):
        sizes = list(sizes)
    if not sizes:
        raise ValueError("sizes is empty. Give those to choose from, such as range(1, 65).")
    # A range may be too long to walk through, and its first pair tells its direction.
    for smaller, larger in itertools.pairwise(sizes[:2] if isinstance(sizes, range) else sizes):
        if not smaller < larger:
            raise ValueError(f"sizes must ascend, but {larger!r} comes after {smaller!r}.")
    return sizes
