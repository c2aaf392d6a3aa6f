"""Low-precision Triton GroupNorm, LayerNorm and RMSNorm for any PyTorch model."""

import pkgutil
from typing import TYPE_CHECKING, Any

from normsurgery import functional, pickles
from normsurgery._version import __version__ as __version__
from normsurgery.core.compiled import compile_options
from normsurgery.modules import LowPrecisionGroupNorm, LowPrecisionLayerNorm, LowPrecisionRMSNorm
from normsurgery.notices import NormSurgeryWarning
from normsurgery.options import OptionError
from normsurgery.surgery import apply_low_precision_norm, restore_torch_norms
from normsurgery.surgery.recognition.description import NormSpec
from normsurgery.surgery.recognition.registry import register_norm
from normsurgery.surgery.recompute.release import recomputing
from normsurgery.surgery.report import summary

if TYPE_CHECKING:
    from normsurgery.integrations.composer import LowPrecisionNorm as LowPrecisionNorm
    from normsurgery.recipe import RecipeError, load_recipe
    from normsurgery.tools.auditing import audit
    from normsurgery.tools.estimating import estimate
    from normsurgery.tools.fitting import what_fits

# LowPrecisionNorm is left out, so that `import *` works without Composer.
__all__ = [
    "LowPrecisionGroupNorm",
    "LowPrecisionLayerNorm",
    "LowPrecisionRMSNorm",
    "NormSpec",
    "NormSurgeryWarning",
    "OptionError",
    "RecipeError",
    "apply_low_precision_norm",
    "audit",
    "compile_options",
    "estimate",
    "functional",
    "load_recipe",
    "recomputing",
    "register_norm",
    "restore_torch_norms",
    "summary",
    "what_fits",
]

# Imported on first use, so that the source tree runs with torch alone.
_LAZY = {
    "LowPrecisionNorm": "integrations.composer",
    "load_recipe": "recipe",
    "RecipeError": "recipe",
    "audit": "tools.auditing",
    "estimate": "tools.estimating",
    "what_fits": "tools.fitting",
}

pickles.provide_released_names()


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return pkgutil.resolve_name(f"normsurgery.{_LAZY[name]}:{name}")
    raise AttributeError(f"module 'normsurgery' has no attribute {name!r}")
