"""Figures without pyplot's global state. matplotlib is optional."""

from __future__ import annotations

from typing import Any


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=110, layout="constrained")
