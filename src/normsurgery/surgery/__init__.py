"""Walking a model, swapping its norms, and putting them back."""

from normsurgery.surgery.adapters import NormSpec, register_norm
from normsurgery.surgery.report import NormEntry, Summary, summary
from normsurgery.surgery.swap import apply_low_precision_norm, restore_torch_norms

__all__ = [
    "NormEntry",
    "NormSpec",
    "Summary",
    "apply_low_precision_norm",
    "register_norm",
    "restore_torch_norms",
    "summary",
]
