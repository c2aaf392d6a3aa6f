"""What a parent's next call will fuse with each norm, and who reads the result, for `summary`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from normsurgery.record import Record
from normsurgery.surgery.activations import is_identity, may_be_identity
from normsurgery.surgery.fuse.chains import Chain, Edit, is_setting
from normsurgery.surgery.fuse.patterns import WORDS
from normsurgery.surgery.fuse.readers import form_at
from normsurgery.surgery.fuse.run import can_enter
from normsurgery.surgery.fuse.waiting import obstacle, why_unfusible
from normsurgery.surgery.swap import adapted


class Outcome(NamedTuple):
    fused_with: tuple[str, ...]  # empty if something stands in the way
    obstacle: str


def outcomes(
    chains: list[Chain], edits: Collection[Edit], why_not_edited: str
) -> Iterator[tuple[nn.Module, Outcome]]:
    """Yield one for each chain with steps that the parent's settings can reach.

    `edits` are those of the `forward` that it runs.
    """
    for chain in chains:
        if chain.ending is None and _may_run(chain):
            is_edited = all(edit in edits for edit in chain.edits)
            problem = _obstacle(chain) or ("" if is_edited else why_not_edited)
            yield chain.norm, Outcome(() if problem else _named(chain), problem)


def readers(chains: list[Chain], edits: Collection[Edit]) -> Iterator[tuple[nn.Module, str]]:
    """Yield each norm with a reader that needs stock's dtype under autocast, or with "" if a call gets 16 bits."""
    by_call: dict[tuple, list[Chain]] = defaultdict(list)
    for chain in chains:
        if chain.ending is not None and _may_run(chain):
            by_call[chain.norm, chain.start].append(chain)
    for (norm, _), ended in by_call.items():
        if not all(can_enter(callee) for callee in ended[0].callees if isinstance(callee, nn.Module)):
            continue  # the Sequential that holds the norm speaks for itself
        if obstacle(norm):
            yield norm, "a hook or a wrapper"
            continue
        possible = [chain for chain in ended if not (chain.names and _obstacle(chain))] or ended[:1]
        # The value waits for as long as it can, and a later place overrules an earlier one.
        steps = max(len(_named(chain)) for chain in possible)
        longest = [chain for chain in possible if len(_named(chain)) == steps]
        latest = max(len(chain.edits) for chain in longest)
        for last in [chain for chain in longest if len(chain.edits) == latest]:
            reader = _reader(last, edits)
            yield norm, reader
            tests = [test for test, _, _ in last.conditions[len(ended[0].conditions) :]]
            if not (reader or all(map(is_setting, tests))):
                yield norm, _reader(longest[0], edits)


def _reader(chain: Any, edits: Collection[Edit]) -> str:
    place, root, other = chain.ending
    if other or not all(edit in edits for edit in chain.edits):
        return other or "code that surgery has not read"
    device = next((parameter.device.type for parameter in chain.norm.parameters()), "cpu")
    narrow = torch.get_autocast_dtype(device if torch.amp.is_autocast_available(device) else "cpu")
    return form_at(place, root, Record(), narrow).reader


def _named(chain: Chain) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, chain.names)))


def _may_run(chain: Chain) -> bool:
    is_unconfirmed = "add" in chain.names and not chain.norm.low_precision.record.has_added
    return chain.is_reachable() and not is_unconfirmed


def in_words(fused_with: tuple[str, ...]) -> str:
    *others, last = (WORDS.get(name, name) for name in fused_with)
    return f"with {', '.join(others)} and {last}" if others else f"with {last}"


def _obstacle(chain: Chain) -> str:
    spec = adapted.spec_of(chain.norm)
    if spec is not None and (reason := why_unfusible(spec)):
        return reason
    if not chain.norm.low_precision.fuse_activation:
        return "fuse_activation is off"
    modules = [callee for callee in chain.callees if isinstance(callee, nn.Module)]
    if not all(map(can_enter, modules)):
        return obstacle(chain.norm) or "what follows it has hooks or is wrapped"
    if any(may_be_identity(module) and not is_identity(module) for module in modules):
        return obstacle(chain.norm) or "dropout comes between"
    return obstacle(chain.norm)
