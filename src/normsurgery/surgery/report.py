"""`summary`: the state of each norm in a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from normsurgery.modules import LowPrecision
from normsurgery.surgery import adapters, fusion
from normsurgery.surgery.activations import activation_name
from normsurgery.surgery.classes import derivations_of, original_class
from normsurgery.surgery.recognise import recognise
from normsurgery.surgery.selection import Found, find_norms, require_module
from normsurgery.surgery.swap import skip_reasons
from normsurgery.tables import Table


class NormEntry(NamedTuple):
    name: str
    type: str  # the original class
    kind: str  # "groupnorm", "layernorm" or "rmsnorm"
    status: str  # "taken", "fused" or "skipped"
    reason: str  # why it was skipped or not fused, or what it is fused with


@dataclass(frozen=True, repr=False)
class Summary:
    """A sequence of `NormEntry` that prints as a table."""

    entries: tuple[NormEntry, ...]

    def __iter__(self) -> Iterator[NormEntry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, key: int | str) -> NormEntry:
        """By position or by qualified name."""
        return self.entries[key] if isinstance(key, int) else {e.name: e for e in self.entries}[key]

    @property
    def counts(self) -> Counter[str]:
        """By status. A fused norm counts as fused alone."""
        return Counter(entry.status for entry in self.entries)

    def headline(self) -> str:
        counts = self.counts
        taken = counts["taken"] + counts["fused"]
        return f"{taken} of {len(self)} norms taken, {counts['fused']} of them fused; {counts['skipped']} skipped"

    def _table(self) -> Table:
        rows = [(e.name or "(root)", e.type, e.status, e.reason) for e in self.entries]
        return Table(("norm", "class", "status", "note"), rows)

    def __repr__(self) -> str:
        return f"{self._table()}\n{self.headline()}"

    def _repr_html_(self) -> str:
        return f"{self._table().html()}<p>{self.headline()}</p>"


def summary(model: nn.Module) -> Summary:
    """Each norm of the model: taken, fused, or skipped and why."""
    require_module(model)
    return Summary(tuple(_entry(model, norm) for norm in find_norms(model)))


def _entry(model: nn.Module, norm: Found) -> NormEntry:
    module = norm.module
    if not isinstance(module, LowPrecision):
        reason = (
            skip_reasons.get(module) or recognise(module, norm.kind).obstacle or "surgery has not selected it"
        )
        state = "skipped", reason
    elif norm.kind == "groupnorm":
        state = _fusion_state(
            module, (model.get_submodule(name.rpartition(".")[0]) for name in norm.names if name)
        )
    else:
        state = "taken", ""
    return NormEntry(norm.names[0], original_class(module).__name__, norm.kind, *state)


def _fusion_state(norm: Any, parents: Iterable[nn.Module]) -> tuple[str, str]:
    spec = adapters.spec_of(norm)
    if spec is not None and spec.then:
        activation, reason = adapters.fused_activation(spec, norm.low_precision)
        return ("fused", f"with {activation}") if activation else ("taken", f"not fused: {reason}")
    if not norm.low_precision.fuse_activation:
        return "taken", "not fused: fuse_activation is off"
    reason = "it has no parent"
    for parent in parents:
        reason = fusion.why_no_pair(parent)
        for follower in (second for first, second in fusion.pairs(parent) if first is norm):
            reason = fusion.obstacle(norm, follower)
            if not reason and fusion.fusing in derivations_of(parent):
                return "fused", f"with {activation_name(follower)}"
            reason = reason or "its parent could not be fused when surgery was applied"
    return "taken", f"not fused: {reason}"
