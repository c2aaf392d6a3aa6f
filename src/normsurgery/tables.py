"""Tables for terminals and notebooks."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        """Aligned columns that are also valid Markdown."""
        cells = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*cells)]
        cells.insert(1, ["-" * width for width in widths])
        return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)

    def html(self) -> str:
        def line(row: Sequence[object], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in row) + "</tr>"

        return (
            "<table>" + line(self.header, "th") + "".join(line(row, "td") for row in self.rows) + "</table>"
        )


class Printed:
    """A report that prints its `sections` in a terminal and in a notebook."""

    def sections(self) -> list[Table | str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.sections()))

    def _repr_html_(self) -> str:
        return "".join(
            s.html() if isinstance(s, Table) else f"<pre>{html.escape(s)}</pre>" for s in self.sections()
        )


def group_name(names: Sequence[str]) -> str:
    """The name of a row that stands for several things."""
    first = names[0] or "(root)"
    return f"{first} and {len(names) - 1} more" if len(names) > 1 else first


def size_text(count: float) -> str:
    if abs(count) >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.1f} MiB" if abs(count) >= 2**20 else f"{count / 2**10:.1f} KiB"
