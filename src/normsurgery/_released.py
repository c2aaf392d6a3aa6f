"""What exists only so that programs and pickles from 0.1.0 keep working. Nothing else may use it."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# These were at the top of the package, and are now in `tools`.
MOVED = (
    "accuracy",
    "auditing",
    "baselines",
    "bench",
    "check",
    "inspection",
    "memory",
    "plots",
    "progress",
    "workloads",
)


def fusing(base: type) -> type:
    """Pickles name this, as `surgery.fusion.fusing`, for a parent that 0.1.0 had subclassed."""
    return base


def scoped(base: type) -> type:
    """Likewise `surgery.scopes.scoped`."""
    return base


def revived(module: Any, derivations: tuple) -> Any:
    """Such a parent now keeps its class, and gets our `forward` on the instance."""
    if fusing in derivations or scoped in derivations:
        importlib.import_module("normsurgery.surgery.parents").equip(module, is_empty=True)
    return module


class _MovedModules:
    """An importer that gives the old name the very module that has the new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        is_moved = package == "normsurgery" and rest.partition(".")[0] in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """A placeholder will do."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.replace(".", ".tools.", 1))


sys.meta_path.insert(0, _MovedModules())
sys.modules["normsurgery.surgery.scopes"] = sys.modules[__name__]
