"""What exists only so that programs and pickles from earlier releases keep working. Nothing else may use it."""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any

from normsurgery.surgery import fusion, parents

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


def fusing(base: Any) -> Any:
    """Format 1 names this for a parent that 0.1.0 had subclassed. It now keeps its class, and gets our `forward`."""
    return functools.partial(parents.equipped, object.__new__, (base,)) if isinstance(base, type) else base


def _bound_forward(module: Any) -> Any:
    """Format 2 has this for a `forward` of ours that another library's wrapper holds."""
    return MethodType(type(module).forward, module)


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
scoped = vars(fusion)["fusing"] = fusing
vars(parents)["Forward"] = _bound_forward
