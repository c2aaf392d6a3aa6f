"""The one name of ours that a pickled model holds, and the names that pickles of formats 1 to 3 hold.

Everything is found through the two tables here, so any other module can be renamed.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from torch import nn

FORMAT = 4
_BUILDERS = {
    "options": "normsurgery.options:options_from",
    "norm": "normsurgery.surgery.swap.adapted:empty_norm",
    "called norm": "normsurgery.surgery.swap.called:CalledNorm",
    "parent": "normsurgery.surgery.swap.parents:empty_parent",
    "recomputing forward": "normsurgery.surgery.recompute:releasing_around",
    "nothing": "types:NoneType",
}


def load(format: int, kind: str, *data: Any) -> Any:
    """Build one of our objects. `data` has only plain values and what belongs to the user's model."""
    if format > FORMAT:
        raise ValueError(
            f"this model was pickled in format {format}, which needs a later version of normsurgery."
        )
    return pkgutil.resolve_name(_BUILDERS[kind])(*data)


def reduced(kind: str, *data: object) -> tuple:
    """Return the start of what `__reduce__` returns for that kind of object."""
    return load, (FORMAT, kind, *data)


def _swapped_norm() -> None:
    """Old pickles name this among the ways in which a class was derived."""


def _subclassed_parent() -> None:
    """Format 1 gave a parent a class of its own."""


def _revived(base: type, *derivations: object) -> nn.Module:
    if _subclassed_parent in derivations:
        return load(FORMAT, "parent", object.__new__, (base,))
    return load(FORMAT, "norm", base)


def _bound_forward(module: nn.Module) -> Callable:
    """Format 2 has this for a `forward` of ours that another library's wrapper holds."""
    return MethodType(type(module).forward, module)


_RELEASED_NAMES: dict[str, object] = {
    "modules:LowPrecisionGroupNorm": "normsurgery:LowPrecisionGroupNorm",
    "modules:LowPrecisionLayerNorm": "normsurgery:LowPrecisionLayerNorm",
    "modules:LowPrecisionRMSNorm": "normsurgery:LowPrecisionRMSNorm",
    "options:ComputeOptions": "normsurgery.options:ComputeOptions",
    "core.recompute:releasing": "normsurgery.surgery.recompute.release:releasing",
    "surgery.adapters:adapted": _swapped_norm,
    "surgery.classes:revive": _revived,
    "surgery.fusion:fusing": _subclassed_parent,
    "surgery.parents:Forward": _bound_forward,
    "surgery.parents:equipped": _BUILDERS["parent"],
    "surgery.recognise:stock_subclass": _swapped_norm,
    "surgery.scopes:scoped": _subclassed_parent,
}


def provide_released_names() -> None:
    """pickle looks for a module in `sys.modules`, so an empty one there stands in for each that is gone."""
    for path, target in _RELEASED_NAMES.items():
        module, _, name = f"normsurgery.{path}".partition(":")
        value = pkgutil.resolve_name(target) if isinstance(target, str) else target
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, value)
