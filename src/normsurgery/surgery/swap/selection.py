"""Which norms the options select: `attribute`, the switches, `include` and `exclude`."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from normsurgery._compat import WRAPPED_NAMES, members
from normsurgery.modules import LowPrecision
from normsurgery.options import OptionError, Options, suggest
from normsurgery.surgery.recognition import recognise
from normsurgery.surgery.recognition.probe import Recognition
from normsurgery.surgery.swap.called import called_norms

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class LocatedNorm(NamedTuple):
    module: nn.Module
    recognition: Recognition
    names: list[str]  # a shared norm has several
    is_called: bool = False  # it is a function that `module` calls

    @property
    def kind(self) -> str:
        return self.recognition.kind

    @property
    def taken(self) -> Any:
        """Return what holds its options, or None if surgery has not taken it."""
        if self.is_called:
            return called_norms(self.module).get(self.kind)
        return self.module if isinstance(self.module, LowPrecision) else None


def require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}.")
    return model


def is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, _PARALLEL) or any(name in members(module, "modules") for name in WRAPPED_NAMES)


def is_distributed(module: nn.Module) -> bool:
    return isinstance(module, _PARALLEL) or "_fsdp_wrapped_module" in members(module, "modules")


def find_norms(model: nn.Module) -> list[LocatedNorm]:
    by_id: dict[int, LocatedNorm] = {}
    known: list[Recognition] = []
    for name, module in model.named_modules(remove_duplicate=False):
        if id(module) in by_id:
            by_id[id(module)].names.append(name)
        elif found := recognise(module, known):
            by_id[id(module)] = LocatedNorm(module, found, [name])
    return list(by_id.values())


def resolve(model: nn.Module, attribute: str | None) -> nn.Module:
    for part in attribute.split(".") if attribute else ():
        while is_wrapper(model) and part not in members(model, "modules"):
            model = next(model.children())
        child = getattr(model, part, None)
        if not isinstance(child, nn.Module):
            hint = suggest(part, members(model, "modules")) if members(model, "modules") else "It has none."
            raise OptionError(
                f"attribute {attribute!r}: {type(model).__name__} has no submodule {part!r}. {hint}"
            )
        model = child
    return model


class Selector:
    """For norms found under `resolve(model, options.attribute)`, which is `target`."""

    def __init__(self, target: nn.Module, options: Options) -> None:
        self.options, self.in_parallel = options, isinstance(target, _PARALLEL)
        self.include, self.exclude = _Patterns(options.include or ()), _Patterns(options.exclude or ())

    def objection(self, norm: LocatedNorm) -> str:
        """Return why the options leave this norm alone, or nothing."""
        options = self.options
        if not options.enabled:
            return "enabled is off"
        if not getattr(options, norm.kind, True):
            return f"{norm.kind} is off"
        names = self._names(norm)
        if options.include is not None and not self.include.matching(names):
            return "no include pattern matches it"
        return next((f"excluded by {pattern!r}" for pattern in self.exclude.matching(names)), "")

    def idle_patterns(self, norms: Iterable[LocatedNorm]) -> list[str]:
        names = {name for norm in norms for name in self._names(norm)}
        return [
            f"{option} pattern {pattern!r} matches no norm."
            for option, patterns in (("include", self.include), ("exclude", self.exclude))
            for pattern in sorted(
                patterns.order.keys() - patterns.matching(names), key=patterns.order.__getitem__
            )
        ]

    def _names(self, norm: LocatedNorm) -> set[str]:
        """Return the norm's names and its ancestors', with or without `attribute` and wrappers in them."""
        spellings: set[str] = set()
        for name in norm.names:
            parts = name.split(".")
            bare = [part for part in parts[self.in_parallel :] if part not in WRAPPED_NAMES]
            for path in (parts, bare):
                for prefix in ("", f"{self.options.attribute}.") if self.options.attribute else ("",):
                    spellings.update(
                        (prefix + ".".join(path[:end])).rstrip(".") for end in range(1, len(path) + 1)
                    )
        return spellings


class _Patterns:
    """Plain names are looked up, since an audit can exclude thousands of them."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.order = {pattern: index for index, pattern in enumerate(dict.fromkeys(patterns))}
        self.globs = {p: re.compile(fnmatch.translate(p)) for p in self.order if glob.escape(p) != p}

    def matching(self, names: set[str]) -> list[str]:
        """Return the patterns that match any of the names, in the order given."""
        matching = [name for name in names if name in self.order and name not in self.globs]
        matching += [pattern for pattern, regex in self.globs.items() if any(map(regex.match, names))]
        return sorted(matching, key=self.order.__getitem__)
