"""What a parent's next call will fuse with each norm, for `summary`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import nn

from normsurgery.core.sites import record_of
from normsurgery.surgery.activations import is_observed
from normsurgery.surgery.fuse.chains import Chain, Edit
from normsurgery.surgery.fuse.follow import chains_of
from normsurgery.surgery.fuse.patterns import WORDS
from normsurgery.surgery.fuse.run import is_unobserved_sequential
from normsurgery.surgery.fuse.waiting import obstacle, why_unfusible
from normsurgery.surgery.swap import adapted


class Outcome(NamedTuple):
    fused_with: tuple[str, ...]  # empty if something stands in the way
    obstacle: str


def outcomes(
    parent: nn.Module, edits: Collection[Edit], why_not_edited: str
) -> Iterator[tuple[nn.Module, Outcome]]:
    """Yield one for each chain that the parent's settings can reach.

    `edits` are those of the `forward` that it runs.
    """
    for chain in chains_of(parent):
        is_unconfirmed = "add" in chain.names and not record_of(chain.norm.low_precision).has_added
        if chain.is_reachable() and not is_unconfirmed:
            is_edited = all(edit in edits for edit in chain.edits)
            problem = _obstacle(chain) or ("" if is_edited else why_not_edited)
            names = tuple(dict.fromkeys(filter(None, chain.names)))
            yield chain.norm, Outcome(() if problem else names, problem)


def in_words(fused_with: tuple[str, ...]) -> str:
    *others, last = (WORDS.get(name, name) for name in fused_with)
    return f"with {', '.join(others)} and {last}" if others else f"with {last}"


def _obstacle(chain: Chain) -> str:
    spec = adapted.spec_of(chain.norm)
    if spec is not None and (reason := why_unfusible(spec)):
        return reason
    callees = [
        each for each in chain.callees if not ("add" in chain.names and is_unobserved_sequential(each))
    ]
    if any(isinstance(callee, nn.Module) and is_observed(callee) for callee in callees):
        return obstacle(chain.norm) or "what follows it has hooks or is wrapped"
    return obstacle(chain.norm)
