"""The third pass: whoever has saved a norm's output for backward gets a way to rebuild it instead."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import nn

from normsurgery import pickles
from normsurgery.surgery.recompute.release import releasing
from normsurgery.surgery.swap import parents


def install_recompute(model: nn.Module) -> None:
    for parent in parents.parents_within(model):
        recompute_in_parent(parent)


def recompute_in_parent(parent: nn.Module) -> None:
    if not any(options.recompute_output for options in parents.options_within(parent)):
        return
    if parents.can_set_forward(parent):
        parents.set_forward(parent, around=releasing)
    elif parents.has_foreign_forward(parent) and not isinstance(vars(parent)["forward"], parents.Around):
        # Ours stays under another library's `forward`, or else this goes around that.
        ours = parents.running_forward(parent)
        if ours is None or ours.around is None:
            vars(parent)["forward"] = releasing_around(vars(parent)["forward"])


class _Releasing(parents.Around):
    def __reduce__(self) -> tuple:
        return pickles.reduced("recomputing forward", self.args[0])


def releasing_around(forward: Callable) -> Callable:
    return functools.update_wrapper(_Releasing(releasing, forward), forward)
