"""Tables for terminals and notebooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        """Return aligned columns that are also valid Markdown."""
        return self._formatted("github")

    def html(self) -> str:
        """Return it as HTML, with each cell escaped."""
        return str(self._formatted("html"))

    def _formatted(self, style: str) -> str:
        cells = [[str(cell) for cell in row] for row in self.rows]
        return tabulate(cells, list(self.header), style, disable_numparse=True)


def group_name(names: Sequence[str]) -> str:
    """Return the name of a row that stands for several things."""
    first = names[0] or "(root)"
    return f"{first} and {len(names) - 1} more" if len(names) > 1 else first


def size_text(count: float) -> str:
    if abs(count) >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.1f} MiB" if abs(count) >= 2**20 else f"{count / 2**10:.1f} KiB"
