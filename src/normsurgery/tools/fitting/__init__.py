"""`what_fits`: the largest batch, side or clip whose training step fits in a GPU's memory, counted on any machine."""

from normsurgery.tools.fitting.report import FitReport, SizeCount
from normsurgery.tools.fitting.run import what_fits

__all__ = ["FitReport", "SizeCount", "what_fits"]
