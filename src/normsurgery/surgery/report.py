"""`summary`: the state of each norm in a model."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from normsurgery import modules
from normsurgery.backends.guard import fallbacks
from normsurgery.core.arguments import DTYPES
from normsurgery.patches import FUNCTION_IS_PATCHED, FUNCTION_NAMES, is_function_patched
from normsurgery.spec import Spec
from normsurgery.spec.activations import ACTIVATIONS
from normsurgery.surgery import wrappers
from normsurgery.surgery.classes import original_class
from normsurgery.surgery.finding import all_norms
from normsurgery.surgery.fuse import running_edits
from normsurgery.surgery.fuse.follow import chains_of
from normsurgery.surgery.fuse.outcomes import Outcome, in_words, outcomes, readers
from normsurgery.surgery.fuse.readers.uses import CALLER
from normsurgery.surgery.fuse.source import source_of
from normsurgery.surgery.recognition import replaced
from normsurgery.surgery.recognition.description import fused_activation
from normsurgery.surgery.swap import adapted, parents, skip_reasons
from normsurgery.surgery.swap.called import CalledNorm
from normsurgery.surgery.swap.selection import LocatedNorm, require_module
from normsurgery.tables import Table, group_name

FALLS_BACK = "falls back to the torch backend"


class _Fields(NamedTuple):
    name: str
    type: str  # the original class
    kind: str  # "groupnorm", "layernorm", "rmsnorm" or "instancenorm"
    status: str  # "taken", "fused" or "skipped"
    reason: str  # why it was skipped or not fused, or what it is fused with; and when it falls back


class NormEntry(_Fields):
    """It unpacks to five fields. `fused_with` has the name of each step that its kernel takes over, in order.

    `output` says whether the result has 16 bits under autocast, or names a reader that needs stock's dtype.
    `options` has those of its options that are not the default, as keywords.
    """

    fused_with: tuple[str, ...] = ()
    output = options = ""


@dataclass(frozen=True, repr=False)
class Summary:
    """A sequence of `NormEntry` that prints as a table."""

    entries: tuple[NormEntry, ...]

    def __iter__(self) -> Iterator[NormEntry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, key: int | str) -> NormEntry:
        """Look an entry up by position or by qualified name."""
        return self.entries[key] if isinstance(key, int) else {e.name: e for e in self.entries}[key]

    @property
    def counts(self) -> Counter[str]:
        """Count the entries by status. A fused norm counts as fused alone."""
        return Counter(entry.status for entry in self.entries)

    def headline(self) -> str:
        counts = self.counts
        taken = counts["taken"] + counts["fused"]
        line = f"{taken} of {len(self)} norms taken, {counts['fused']} of them fused; {counts['skipped']} skipped"
        on_torch = sum(FALLS_BACK in entry.reason for entry in self.entries)
        return f"{line}; {on_torch} fallen back to torch" if on_torch else line

    def _table(self) -> Table:
        """Norms that fare alike share a row, and the skipped ones come first."""
        alike = defaultdict(list)
        for entry in sorted(self.entries, key=lambda entry: entry.status != "skipped"):
            alike[entry.type, entry.status, entry.reason, entry.output, entry.options].append(entry.name)
        rows = [(group_name(names), *shared) for shared, names in alike.items()]
        header = "norm", "class", "status", "note", "output", "options"
        shown = [column < 4 or any(row[column] for row in rows) for column in range(len(header))]
        return Table(list(compress(header, shown)), [list(compress(row, shown)) for row in rows])

    def __repr__(self) -> str:
        return f"{self._table()}\n{self.headline()}"

    def _repr_html_(self) -> str:
        return f"{self._table().html()}<p>{self.headline()}</p>"


def summary(model: nn.Module) -> Summary:
    """Each norm of the model: taken, fused, or skipped and why."""
    require_module(model)
    return Summary(tuple(map(_Reader(model).entry, all_norms(model))))


class _Reader:
    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.fallen = fallbacks()
        self.outcomes: dict[int, list[Outcome]] = {}
        self.readers: dict[int, dict[int, list[str]]] = defaultdict(
            dict
        )  # by the norm, and then by the parent
        for parent in (module for module in model.modules() if not isinstance(module, ScriptModule)):
            chains, edits = chains_of(parent), running_edits(parent)
            for norm, outcome in outcomes(chains, edits, _why_parent_does_not_fuse(parent)):
                self.outcomes.setdefault(id(norm), []).append(outcome)
            for norm, reader in readers(chains, edits):
                self.readers[id(norm)].setdefault(id(parent), []).append(reader)

    def entry(self, norm: LocatedNorm) -> NormEntry:
        module = norm.taken
        fused_with: tuple[str, ...] = ()
        status, notes = "skipped", [_why_skipped(norm)]
        if not notes[0]:
            fused_with, obstacle = self._fusion(norm)
            status = "fused" if fused_with else "taken"
            notes = [
                in_words(fused_with) if fused_with else obstacle and f"not fused: {obstacle}",
                "" if norm.is_called else self._fallback(module),
                _kernel_fallback(module, fused_with, self.fallen),
            ]
        is_function = norm.is_called and norm.names[0].endswith("()")
        name = FUNCTION_NAMES[norm.kind] if is_function else original_class(norm.module).__name__
        entry = NormEntry(norm.names[0], name, norm.kind, status, "; ".join(filter(None, notes)))
        entry.fused_with = fused_with
        if status != "skipped":
            entry.output, entry.options = self._output(module, fused_with), modules.unusual_options(module)
        return entry

    def _output(self, norm: Any, fused_with: tuple[str, ...]) -> str:
        if norm.low_precision.output_dtype == "autocast":
            return ""
        # A Sequential's caller has read the same code, and also what comes after it.
        by_parent = list(self.readers[id(norm)].values()) or [["code that surgery has not read"]]
        named = [each for each in by_parent if each != [CALLER]] or by_parent
        found = dict.fromkeys(reader for each in named for reader in each)
        # Other classes, and casts, may return 16 bits by themselves.
        wide = "as stock" if isinstance(norm, adapted.Adapted) or "cast" in fused_with else "fp32"
        return "; or ".join(f"{wide}, for {reader}" if reader else "16 bits" for reader in found)

    def _fallback(self, norm: Any) -> str:
        spec = adapted.spec_of(norm)
        weight: Tensor | None = norm.weight if spec is None else spec.weight
        if weight is None:
            return ""
        dtype = str(weight.dtype).removeprefix("torch.")
        if weight.dtype not in DTYPES:
            return f"falls back to its own forward while its weight is {dtype}"
        return ""

    def _fusion(self, located: LocatedNorm) -> Outcome:
        norm = located.taken
        spec = adapted.spec_of(norm)
        if spec is not None and spec.then:
            activation, obstacle = fused_activation(spec, norm.low_precision)
            return Outcome((activation.name,) if activation else (), obstacle)
        if spec is not None and spec.gate_activation is not None:
            return Outcome(("gate",), "")
        possible = self.outcomes.get(id(norm), [])
        best = max(possible, key=lambda outcome: len(outcome.fused_with), default=Outcome((), ""))
        return best if any(best) else Outcome((), self._why_no_chain(located))

    def _why_no_chain(self, located: LocatedNorm) -> str:
        if not located.taken.low_precision.fuse_activation:
            return "fuse_activation is off"
        no_step = "nothing that can be fused is next to it"
        if located.kind in ("groupnorm", "instancenorm"):
            no_step = "its output does not go straight to an activation"
        name = located.names[0]
        while name and not located.is_called:
            name = name.rpartition(".")[0]
            cls = type(self.modules[name])
            if cls.forward is not nn.Module.forward:
                if source_of(cls.forward) is None:
                    return f"the source of {cls.__name__}.forward is not available, or is not what runs"
                return no_step
        return no_step if located.is_called else "it has no parent"


def _kernel_fallback(norm: Any, fused_with: tuple[str, ...], fallen: list[tuple[Spec, str, str]]) -> str:
    """Equal norms share their kernels, so this goes by what the norm computes, and not by who met the failure."""
    if not fallen or norm.low_precision.backend != "auto":
        return ""
    own = adapted.spec_of(norm)
    if isinstance(norm, CalledNorm):
        kind, eps, width = norm.kind, None, None
    elif own is None:
        call, parameters = modules.call_of(norm)
        kind, eps, weight = call.kind, call.eps, parameters.weight
        width = norm.num_channels if kind == "groupnorm" else math.prod(call.groups_or_shape)
    else:
        kind, eps, weight = own.kind, own.eps, own.weight
        width = None if weight is None else weight.numel()
    activation = next((step for step in fused_with if step in ACTIVATIONS), None)
    for spec, stage, cause in fallen:
        elements = math.prod(spec.parameter_shape) // (spec.shape[0] if spec.per_sample else 1)
        is_alike = spec.kind == kind and width in (None, elements) and eps in (None, spec.eps)
        if is_alike and spec.activation == activation:
            return f"{FALLS_BACK} in {stage} for input of shape {tuple(spec.shape)}: {cause}"
    return ""


def _why_skipped(norm: LocatedNorm) -> str:
    module: Any = norm.module
    if norm.taken is None:
        reason = skip_reasons.get(module, {}).get(norm.kind)
        return reason or norm.recognition.obstacle or "surgery has not selected it"
    if norm.is_called:
        return norm.recognition.obstacle or (
            FUNCTION_IS_PATCHED.partition(";")[0] if is_function_patched(norm.kind) else ""
        )
    if "forward" in vars(module) and not wrappers.find(
        norm.module, lambda value: value is type(norm.module).forward
    ):
        return replaced(norm.module)
    if isinstance(module, adapted.Adapted):
        if not module.low_precision_recognition.reads.hold_for(module):
            return f"{original_class(norm.module).__name__}, or something that it reads, was patched after surgery"
    elif modules.is_patched(module):
        return f"{original_class(norm.module).__name__} was patched after surgery"
    if is_function_patched(adapted.kind_of_taken(module)):
        return FUNCTION_IS_PATCHED.partition(";")[0]
    return module.low_precision.record.own_code_reason


def _why_parent_does_not_fuse(parent: nn.Module) -> str:
    if parents.has_foreign_forward(parent) and parents.running_forward(parent) is None:
        return f"its parent's forward was replaced on the instance, by {wrappers.author(parent)}"
    return parents.why_no_forward(parent) or "its parent could not be fused when surgery was applied"
