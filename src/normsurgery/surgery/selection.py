"""Which norms the options select: `attribute`, the switches, `include` and `exclude`."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from normsurgery._compat import WRAPPED_NAMES, members
from normsurgery.options import OptionError, Options, suggest
from normsurgery.surgery.recognise import kind_of

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Found(NamedTuple):
    module: nn.Module
    kind: str
    names: list[str]  # a shared norm has several


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}.")


def is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, _PARALLEL) or any(name in members(module, "modules") for name in WRAPPED_NAMES)


def find_norms(model: nn.Module) -> list[Found]:
    found: dict[int, Found] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if id(module) in found:
            found[id(module)].names.append(name)
        elif kind := kind_of(module):
            found[id(module)] = Found(module, kind, [name])
    return list(found.values())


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

    def objection(self, norm: Found) -> str:
        """Why the options leave this norm alone, or nothing."""
        options = self.options
        if not options.enabled:
            return "enabled is off"
        if not getattr(options, norm.kind, True):
            return f"{norm.kind} is off"
        if options.include is not None and not any(self._matches(norm, p) for p in options.include):
            return "no include pattern matches it"
        return next((f"excluded by {p!r}" for p in options.exclude or () if self._matches(norm, p)), "")

    def idle_patterns(self, norms: Iterable[Found]) -> list[str]:
        return [
            f"{option} pattern {pattern!r} matches no norm."
            for option in ("include", "exclude")
            for pattern in getattr(self.options, option) or ()
            if not any(self._matches(norm, pattern) for norm in norms)
        ]

    def _matches(self, norm: Found, pattern: str) -> bool:
        """By the norm's name or an ancestor's, with or without `attribute` and wrappers in it."""
        for name in norm.names:
            parts = name.split(".")
            bare = [part for part in parts[self.in_parallel :] if part not in WRAPPED_NAMES]
            for path in (parts, bare):
                for prefix in ("", f"{self.options.attribute}.") if self.options.attribute else ("",):
                    names = ((prefix + ".".join(path[:end])).rstrip(".") for end in range(1, len(path) + 1))
                    if any(fnmatchcase(candidate, pattern) for candidate in names):
                        return True
        return False
