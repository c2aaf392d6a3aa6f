"""Walking a model, swapping its norms, and putting them back."""

from normsurgery.surgery.registry import register_norm
from normsurgery.surgery.report import NormEntry, Summary, summary
from normsurgery.surgery.specs import NormSpec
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
