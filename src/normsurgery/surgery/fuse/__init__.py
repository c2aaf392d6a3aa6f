"""The second pass: running the steps around a norm in the norm's own kernel.

`patterns` is the table of what can be fused. `follow` traces each norm's output through a parent's code and returns
`chains`. From those, `emit` makes a copy of the code, which calls `run` and `waiting`. `readers` says who
 reads each result, and so whether it may have 16 bits.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import nn

from normsurgery import _compat
from normsurgery.surgery.fuse.chains import Edit, edits_of
from normsurgery.surgery.fuse.emit import outermost_body, rewritten
from normsurgery.surgery.fuse.follow import chains_of
from normsurgery.surgery.fuse.readers import Place
from normsurgery.surgery.fuse.run import Run
from normsurgery.surgery.fuse.source import source_of
from normsurgery.surgery.swap import parents

# Equal blocks share one, or torch.compile would compile each anew. It lives as long as a parent holds it.
_shared: weakref.WeakValueDictionary[tuple, FusedForward] = weakref.WeakValueDictionary()


class FusedForward:
    """Copies of one `forward` and of its helpers, with one set of edits."""

    def __init__(self, class_forward: Any, edits: tuple[Edit, ...]) -> None:
        self.edits = frozenset(edits)
        self.places = [Place(edit.function, edit.node) for edit in edits if edit.action == "mark"]
        edited = dict.fromkeys(edit.function for edit in edits)
        self.functions = tuple(rewritten(function, edits, self.places) for function in edited)
        self.forward = next(each.copy for each in self.functions if each.original is class_forward)
        self.source = source_of(class_forward)
        self.body = outermost_body(class_forward, edits, self.places)
        self.start = functools.partial(Run, self.functions, self.places)  # it takes the module

    def run(self, module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
        run = self.start(module)
        return run.read(self.forward(module, *args, **kwargs, _normsurgery=run))


_compat.eager_unless_inlined(FusedForward.run, with_callees=False)


def fuse_steps(model: nn.Module) -> None:
    for parent in parents.parents_within(model):
        fuse_parent(parent)


def fuse_parent(parent: nn.Module) -> None:
    if parents.can_set_forward(parent) and (edits := edits_of(chains_of(parent))):
        class_forward = type(parent).forward
        # The key has ids, so that it keeps nothing alive. The value holds each of these objects.
        places = [(id(edit.function), id(edit.function.__defaults__), *edit[1:]) for edit in edits]
        key = (id(class_forward), id(class_forward.__code__), *places)
        parents.set_forward(
            parent, fused=_shared.get(key) or _shared.setdefault(key, FusedForward(class_forward, edits))
        )


def running_edits(parent: nn.Module) -> frozenset[Edit]:
    """Return those of its next call. Code that has changed under our `forward` is read again then."""
    forward = parents.running_forward(parent)
    if forward is None or forward.is_current(parent):
        return forward.fused.edits if forward and forward.fused else frozenset()
    return frozenset(() if parents.has_foreign_forward(parent) else edits_of(chains_of(parent)))
