"""`estimate`: what surgery would save in one training step on a CUDA GPU, counted on any machine."""

from normsurgery.tools.estimating.passes import estimate
from normsurgery.tools.estimating.report import EstimateReport, FunctionalCalls, NormCalls

__all__ = ["EstimateReport", "FunctionalCalls", "NormCalls", "estimate"]
