"""How every report is printed, stored and plotted. matplotlib is optional."""

from __future__ import annotations

import html
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from normsurgery.files import FilePath, Json, write_atomically
from normsurgery.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1  # of the JSON


class Report:
    """A subclass gives the `sections` to print, the `content` to store and the `figure` to plot."""

    def sections(self) -> list[Table | str]:
        raise NotImplementedError

    def content(self) -> Json:
        raise NotImplementedError

    def figure(self) -> Figure:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.sections()))

    def _repr_html_(self) -> str:
        parts = [
            s.html() if isinstance(s, Table) else f"<pre>{html.escape(s)}</pre>" for s in self.sections()
        ]
        return "".join(parts)

    def to_json(self, path: FilePath | None = None) -> str:
        """Return the report as JSON, and write it to `path` if there is one. A value that is not finite is null."""
        loose = json.dumps({"format": FORMAT, **self.content()}, default=str)
        return json_text(json.loads(loose, parse_constant=lambda name: None), path)

    def plot(self, path: FilePath | None = None) -> Figure:
        """Return a matplotlib figure, and write it to `path` if there is one."""
        figure = self.figure()
        if path is not None:
            save_figure(figure, path)
        return figure


def json_text(content: Mapping[str, object], path: FilePath | None) -> str:
    text = json.dumps(content, indent=1)
    if path is not None:
        write_atomically(path, text + "\n")
    return text


def new_figure(width: float, height: float) -> Figure:
    """Make a figure without pyplot, which has global state."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def save_figure(figure: Figure, path: FilePath) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:] or None)
    write_atomically(path, image.getvalue())
