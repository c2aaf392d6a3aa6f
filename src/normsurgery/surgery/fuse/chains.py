"""What the analysis returns: chains of steps, and the edits to the model's code that each one needs."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from normsurgery.surgery.fuse import flow
from normsurgery.surgery.fuse.forms import Form
from normsurgery.surgery.fuse.frames import Frame
from normsurgery.surgery.fuse.patterns import ANYWHERE, BEFORE, Step

MOST_CROSSED = 4
Condition = tuple[ast.expr, bool, Any]  # the test of an `if`, its outcome, and its `self`
_SETTINGS = (ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List)


class Edit(NamedTuple):
    """One thing that `emit` does to a node of a function.

    intercept          it goes through `Run`: as its `form`, or as a call if that is None
    pass_waiting       its value stays waiting, on its way to `Run`, a variable or the caller
    share_sum          likewise, but only a sum may stay waiting, because other code reads this variable too
    pass_own_sum       likewise, but only a sum that has not been shared, because this is its last reader
    wait_across_trips  this loop lets a value wait from one trip to the next
    receive_waiting    this parameter may get a waiting value
    mark               every use of its value may turn out to round
    """

    function: Any
    action: Literal[
        "intercept",
        "pass_waiting",
        "share_sum",
        "pass_own_sum",
        "wait_across_trips",
        "receive_waiting",
        "mark",
    ]
    node: ast.AST
    form: Form | None = None


class Ending(NamedTuple):
    place: Any  # see `readers`
    root: object
    other: str  # a reader that needs stock's dtype, whatever the modules' settings


class Chain(NamedTuple):
    """A norm and the steps that one kernel computes with it, on one path through the code."""

    norm: Any = None  # None while only a step before it has been met
    names: tuple[str, ...] = ()  # of the steps
    order: int = BEFORE  # of the last step
    is_worthwhile: bool = False
    edits: tuple[Edit, ...] = ()
    crossed: tuple[ast.AST, ...] = ()  # calls on the way, which end the wait unless they are intercepted too
    callees: tuple[object, ...] = ()  # of the steps, and of the calls that lead to them
    conditions: tuple[Condition, ...] = ()
    start: ast.AST | None = None  # the norm's call
    child_depth: int = (
        0  # of the frame of a Sequential that it lies wholly within, and that can fuse it alone
    )
    ending: Ending | None = None  # only on a chain that says who reads its result

    @property
    def is_needed(self) -> bool:
        """Return whether its edits gain anything. Other chains are only for `summary`."""
        options = self.norm.low_precision
        if self.names and not options.fuse_activation:
            return False
        return self.ending is None or (not self.ending.other and options.output_dtype == "auto")

    @property
    def shares_its_sum(self) -> bool:
        """Return whether other code may read its sum too."""
        return any(edit.action == "share_sum" for edit in self.edits)

    def edited(self, frame: Frame, action: Any, node: ast.AST, form: Form | None = None) -> Chain:
        return self._replace(edits=(*self.edits, Edit(frame.function, action, node, form)))

    def passing_on(self, frame: Frame, node: ast.AST) -> Chain:
        is_sum_in_variable = self.norm is None and isinstance(node, ast.Name)
        return self.edited(frame, "share_sum" if is_sum_in_variable else "pass_waiting", node)

    def calling(self, frame: Frame, call: ast.AST, callee: object) -> Chain:
        return self._replace(callees=(*self.callees, callee)).edited(frame, "intercept", call)

    def with_step(self, step: Step, name: str, written: ast.expr, callees: tuple = ()) -> Chain:
        return self._replace(
            names=(*self.names, *name.split(" ")),
            order=self.order if step.order == ANYWHERE else step.order,
            is_worthwhile=self.is_worthwhile or (name != "" and step.is_worthwhile(written)),
            callees=(*self.callees, *callees),
        )

    def given(self, frame: Frame, tests: Iterable[tuple[ast.expr, bool]]) -> Chain:
        owner = next(iter(frame.given.get("self", ())), None)
        return self._replace(conditions=(*self.conditions, *((test, holds, owner) for test, holds in tests)))

    def is_reachable(self, in_any_mode: bool = False) -> bool:
        """Only a test of a module's own settings can rule a path out. `in_any_mode` leaves `training` open."""
        for test, holds, owner in self.conditions:
            if is_setting(test) and not (in_any_mode and "training" in ast.unparse(test)):
                with contextlib.suppress(Exception):  # the model's own properties may raise anything
                    if bool(eval(compile(ast.Expression(test), "<test>", "eval"), {"self": owner})) != holds:
                        return False
        return True

    def crossing(self, trees: Iterable[ast.AST]) -> Chain | None:
        """Return the chain once that code has run, or None if the code is sure to end the wait."""
        barriers = {node for tree in trees for node in ast.walk(tree) if flow.is_barrier(node)}
        are_calls = all(isinstance(barrier, ast.Call) for barrier in barriers)
        if not are_calls or len(self.crossed) + len(barriers) > MOST_CROSSED:
            return None
        return self._replace(crossed=(*self.crossed, *barriers))


def is_setting(test: ast.expr) -> bool:
    parts = [node for node in ast.walk(test) if isinstance(node, ast.expr)]
    return all(isinstance(part, _SETTINGS) or ast.unparse(part) == "self" for part in parts)


def unbroken(chains: list[Chain]) -> list[Chain]:
    """Return the chains that cross only such calls as some chain intercepts."""
    intercepted = {edit.node for edit in edits_of(chains) if edit.action == "intercept"}
    kept = [chain for chain in chains if intercepted.issuperset(chain.crossed)]
    return kept if len(kept) == len(chains) else unbroken(kept)


def edits_of(chains: list[Chain]) -> tuple[Edit, ...]:
    """Where two chains would make one expression two different steps, the first has it."""
    edits: dict[tuple, Edit] = {}
    for chain in chains:
        for edit in chain.edits if chain.is_needed else ():
            edits.setdefault((edit.function, edit.action, edit.node), edit)
    return tuple(edits.values())
