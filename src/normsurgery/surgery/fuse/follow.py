"""The analysis. It follows each norm's output through the model's code, and returns the steps that it meets."""

from __future__ import annotations

import ast
import contextlib
import itertools
import math
from typing import Any

from torch import nn

from normsurgery.modules import LowPrecision
from normsurgery.surgery.fuse import flow, names
from normsurgery.surgery.fuse.chains import Chain, Ending, unbroken
from normsurgery.surgery.fuse.forms import FORMS, STARTS, SUM, Form, Match
from normsurgery.surgery.fuse.frames import Frame
from normsurgery.surgery.fuse.mentions import Mentions
from normsurgery.surgery.fuse.patterns import NORM, may_follow
from normsurgery.surgery.fuse.readers import FIRST_ARGUMENT, Place, Readers
from normsurgery.surgery.fuse.readers.uses import CALLER
from normsurgery.surgery.fuse.run import function_of
from normsurgery.surgery.swap import adapted
from normsurgery.surgery.swap.called import CalledNorm, called_norms, kind_of_function

MOST_STATEMENTS = 150  # that are visited for one value, over all the branches that it may take


def chains_of(parent: nn.Module, called: dict[str, CalledNorm] | None = None) -> list[Chain]:
    """Return the chains in the `forward` of the parent's class that are worth fusing, or that say who reads a result.

    A call of one of the functions in `called`, which are by default those that the parent has, is a chain by itself.
    """
    called = called or called_norms(parent)
    frame = Frame.of(type(parent).forward, [[parent]]) if called or _holds_norms(parent) else None
    if frame is None:
        return []
    follower = _Follower(parent, called)
    follower.explore(frame, Chain())
    chains = unbroken([chain for chain in follower.chains if chain.is_reachable(in_any_mode=True)])
    own = [chain for chain in chains if not chain.child_depth]
    return chains if any(chain.is_needed for chain in own) else own


class _Follower:
    def __init__(self, parent: nn.Module, called: dict[str, CalledNorm]) -> None:
        self.parent, self.called, self.mentions, self.statements_left = parent, called, Mentions(), 0
        self.chains: list[Chain] = []
        # Each has its frame, so that the id in its key stays that frame's.
        self.after_norms: dict[tuple, tuple[Frame, list[Chain]]] = {}
        self.cleared: dict[tuple, list[tuple]] = {}  # the edits and the number of steps of each such chain

    def explore(self, frame: Frame, way_in: Chain) -> None:
        """Start a chain at each norm, and at each step that may come before one."""
        for node in frame.flow.operations:
            start = way_in.given(frame, frame.flow.conditions(node))
            for form in STARTS:
                if form.match(node):
                    self.statements_left = MOST_STATEMENTS
                    started = start.with_step(form.step, form.step.name, node)
                    self.expression(frame, node, started.edited(frame, "intercept", node, form))
            for trip, callee in frame.callees(node):
                self.statements_left = MOST_STATEMENTS
                if (norm := self.norm_for(callee)) is not None:
                    self.norm(trip, node, norm, start)
                elif self.leads_to_norms(trip, node, callee):
                    if inner := trip.entering(node, callee, math.inf):
                        depth = start.child_depth or (inner.depth if isinstance(callee, nn.Module) else 0)
                        self.explore(inner, start.calling(trip, node, callee)._replace(child_depth=depth))
        for nested in frame.nested():
            self.explore(nested, way_in)

    def norm_for(self, callee: object) -> LowPrecision | None:
        return callee if isinstance(callee, LowPrecision) else self.called.get(kind_of_function(callee) or "")

    def leads_to_norms(self, frame: Frame, call: Any, callee: object) -> bool:
        """Return whether to search the callee for norms. A child that is no Sequential fuses its own."""
        if isinstance(callee, nn.Module):
            return function_of(callee)[0] is nn.Sequential.forward and _holds_norms(callee)
        if self.called and self.mentions.of(function_of(callee)[0], type(self.parent)):
            return True
        # The parent and its methods are ways to its norms.
        given = itertools.chain(*frame.arguments(call.args, callee))
        return any(function_of(each)[1] is self.parent for each in given)

    # Expressions

    def expression(self, frame: Frame, node: ast.expr, chain: Chain) -> None:
        """The value of `node` is waiting. See who gets it."""
        if chain.norm is not None and not isinstance(node, ast.Name):
            self.made_at(frame, node, chain)
        parent: Any = frame.flow.parents[node]
        is_argument = isinstance(parent, ast.Call) and node in parent.args
        if is_argument and _is_own_sum(chain) and _is_only_reader(frame, [node]):
            return self.argument(frame, parent, node, chain.edited(frame, "pass_own_sum", node))
        if (chain.norm is not None and self.step(frame, node, chain)) or not _may_pass_on(
            frame, [node], chain
        ):
            return
        passed_on = chain.passing_on(frame, node)
        if is_argument:
            self.argument(frame, parent, node, passed_on)
        elif isinstance(parent, ast.Return) and chain.norm is not None:
            if frame.caller is None:
                self.chains.append(passed_on._replace(ending=Ending(None, None, CALLER)))
            elif not frame.flow.is_in_context(parent):
                depth = 0 if frame.depth == chain.child_depth else chain.child_depth
                self.expression(frame.caller, frame.call, passed_on._replace(child_depth=depth))
        elif (name := frame.flow.holder(node)) and (chain.norm is not None or chain.names == ("sum",)):
            self.after(frame, {name}, parent, passed_on)

    def made_at(self, frame: Frame, node: ast.expr, chain: Chain) -> None:
        """Note who reads the value of the norm's call, or of a step."""
        place = Place(frame.function, node)
        root = next(
            (each for each in frame.given.get(place.variable or "", ()) if isinstance(each, nn.Module)), None
        )
        self.ends(chain.edited(frame, "mark", node), place, root)

    def ends(self, chain: Chain, place: Any, root: object) -> None:
        # A step that saves nothing is not worth taking where the readers are known without it.
        known = self.cleared.get((chain.start, id(chain.norm)), ())
        if not any(
            chain.edits[: len(edits)] == edits and not any(chain.names[steps:]) for edits, steps in known
        ):
            ending = Ending(place, root, Readers(place, root).other)
            self.chains.append(chain._replace(ending=ending))
            if not ending.other and place is not FIRST_ARGUMENT:
                self.cleared.setdefault((chain.start, id(chain.norm)), []).append(
                    (chain.edits[:-1], len(chain.names))
                )

    def norm(self, frame: Frame, call: Any, norm: object, chain: Chain) -> None:
        if "sum" in chain.names and adapted.kind_of_taken(norm) == "groupnorm":
            if chain.shares_its_sum:
                return
            chain = chain._replace(names=("add",))
        has_gate = len(call.args) == 2 and chain.names == () and isinstance(norm, adapted.Adapted)
        if isinstance(norm, CalledNorm) or ((len(call.args) == 1 or has_gate) and not call.keywords):
            started = chain._replace(norm=norm, order=NORM, start=call).edited(frame, "intercept", call)
            if isinstance(norm, CalledNorm):
                self.chains.append(started)
            # `norms[i](x)` may be any of thousands, and the steps after it are the same for each.
            key = id(frame), call, chain.edits, chain.names
            if key not in self.after_norms:
                first = len(self.chains)
                self.expression(frame, call, self.noted(started))
                self.after_norms[key] = frame, self.chains[first:]
            else:
                self.chains += [each._replace(norm=norm) for each in self.after_norms[key][1]]

    def step(self, frame: Frame, node: ast.expr, chain: Chain) -> bool:
        """Returns whether the value goes into a step of the table."""
        for written in [above for above in frame.flow.ancestors(node) if isinstance(above, ast.expr)][1:]:
            statement = frame.flow.parents[written]
            is_in_place = isinstance(statement, ast.Expr) and isinstance(node, ast.Name)
            for form in FORMS:
                fits = may_follow(form.step, chain.order) and form.step.in_place == is_in_place
                if not (fits and (match := form.match(written)) and node in match.subjects):
                    continue
                name, callees = _recognised(frame, form, match)
                others = [each for each in (*match.operands, *match.keywords) if each not in match.subjects]
                longer = chain.crossing(flow.later_than(node, others))
                may_take = is_in_place or _may_pass_on(frame, match.subjects, chain)
                if name is None or longer is None or not may_take:
                    continue
                longer = longer.with_step(form.step, name, written, callees)
                longer = longer.passing_on(frame, match.operands[form.subject])
                longer = self.noted(
                    longer.edited(frame, "intercept", written, None if form.is_call else form)
                )
                if is_in_place:
                    self.made_at(frame, written, longer)
                    self.after(frame, {ast.unparse(node)}, statement, longer.passing_on(frame, written))
                else:
                    self.expression(frame, written, longer)
                return True
        return False

    def argument(self, frame: Frame, call: ast.Call, node: ast.expr, chain: Chain) -> None:
        """What comes before a norm goes only to a norm. A waiting norm is followed into the callee's code."""
        earlier = call.args[: call.args.index(node)]
        crossed = chain.crossing(flow.later_than(node, [*call.args, *call.keywords]))
        if crossed is None or any(isinstance(argument, ast.Starred) for argument in earlier):
            return
        for callee in (callees := frame.resolve(call.func)):
            if (
                chain.norm is not None
                and not earlier
                and any(isinstance(each, nn.Module) for each in callees)
            ):
                self.ends(crossed.edited(frame, "intercept", call), FIRST_ARGUMENT, callee)
            if (norm := self.norm_for(callee)) is not None:
                if chain.norm is None and not earlier:
                    self.norm(frame, call, norm, crossed)
            elif _may_enter(chain, callee) and (inner := frame.entering(call, callee)):
                parameter = inner.parameter(len(frame.arguments(earlier, callee)))
                if parameter is not None and parameter.arg not in inner.flow.shared:
                    entered = crossed.calling(frame, call, callee).edited(inner, "receive_waiting", parameter)
                    self.statement(inner, {parameter.arg}, inner.source.tree.body[0], entered)

    def noted(self, chain: Chain) -> Chain:
        if chain.is_worthwhile and chain.names[-1] != "":
            self.chains.append(chain)
        return chain

    # Statements

    def statement(self, frame: Frame, holders: set[str], statement: ast.stmt, chain: Chain) -> None:
        """The value waits in those variables when the statement begins."""
        head, self.statements_left = flow.head_of(statement), self.statements_left - 1
        if self.statements_left < 0 or (flow.is_barrier(head) and head is statement):
            return
        if readers := flow.reads(holders, head):
            return self.reading(frame, holders, statement, readers, chain)
        crossed, holders = chain.crossing([head]), holders - set(flow.assigned(statement))
        if crossed is None or not holders or isinstance(statement, ast.Return):
            return
        if isinstance(statement, ast.For):
            self.trip(frame, holders, statement, 0, crossed)
        elif isinstance(statement, ast.If) and flow.branches_matter(statement, holders):
            self.statement(frame, holders, statement.body[0], crossed.given(frame, [(head, True)]))
            otherwise = crossed.given(frame, [(head, False)])
            if statement.orelse:
                self.statement(frame, holders, statement.orelse[0], otherwise)
            else:
                self.after(frame, holders, statement, otherwise)
        else:
            self.after(frame, holders, statement, crossed)

    def reading(
        self, frame: Frame, holders: set[str], statement: ast.stmt, readers: list[ast.Name], chain: Chain
    ) -> None:
        first = readers[0]
        around = [node for node in frame.flow.ancestors(first) if isinstance(node, ast.expr)]
        if any(flow.is_barrier(node) and not isinstance(node, ast.Call) for node in around):
            return None  # as a comprehension does, it ends the wait before it starts
        if chain.norm is None and (alias := frame.flow.holder(first)):  # as in `residual = h`
            return self.after(frame, holders | {alias}, statement, chain.passing_on(frame, first))
        match = SUM.match(frame.flow.parents[first])
        if chain.norm is None and len(readers) > 1 and match and match.subjects == [first]:
            # In `h + f(norm(h))`, the first `h` is not needed until the norm has made it.
            chain = chain.passing_on(frame, first).edited(frame, "intercept", frame.flow.parents[first], SUM)
            first = readers[1]
        if (crossed := chain.crossing(flow.earlier_than(first, statement))) is not None:
            self.expression(frame, first, crossed)

    def after(self, frame: Frame, holders: set[str], statement: ast.AST, chain: Chain) -> None:
        above = frame.flow.parents[statement]
        if rest := frame.flow.rest_of_block(statement):
            self.statement(frame, holders, rest[0], chain)
        elif isinstance(above, ast.If):
            self.after(frame, holders, above, chain)
        elif frame.trip is not None and frame.trip[0] is above:
            self.trip(frame, holders, above, frame.trip[1] + 1, chain)

    def trip(self, frame: Frame, holders: set[str], loop: ast.For, index: int, chain: Chain) -> None:
        items, chain = frame.loop_items(loop), chain.edited(frame, "wait_across_trips", loop)
        if items is not None and index < len(items):
            self.statement(frame.on_trip(loop, index, items[index]), holders, loop.body[0], chain)
        elif items is not None:
            self.after(frame._replace(trip=None), holders, loop, chain)


def _holds_norms(module: Any) -> bool:
    """Return whether it has norms as children, or in containers that are its children."""
    children = names.children_of(module).values()
    containers = [child for child in children if isinstance(child, names.CONTAINERS)]
    return any(isinstance(child, LowPrecision) for child in children) or any(map(_holds_norms, containers))


def _is_own_sum(chain: Chain) -> bool:
    """Return whether the value is a sum that no other code has got so far."""
    return chain.norm is None and chain.names == ("sum",) and not chain.shares_its_sum


def _may_enter(chain: Chain, callee: object) -> bool:
    """A sum is followed only into a Sequential that begins with a GroupNorm, as in ADM's ResNet block."""
    if (
        chain.norm is not None
        or not _is_own_sum(chain)
        or function_of(callee)[0] is not nn.Sequential.forward
    ):
        return chain.norm is not None
    first = next(iter(names.items(callee)), None)
    return isinstance(first, LowPrecision) and adapted.kind_of_taken(first) == "groupnorm"


def _may_pass_on(frame: Frame, subjects: list[Any], chain: Chain) -> bool:
    """A step changes a waiting norm, so nothing else may read its variable. A sum only must not escape."""
    if chain.norm is None and isinstance(subjects[0], ast.Name):
        return not frame.flow.escapes(subjects[0])
    return _is_only_reader(frame, subjects)


def _is_only_reader(frame: Frame, subjects: list[object]) -> bool:
    if not isinstance(subjects[0], ast.Name):
        return True
    readers = frame.flow.readers(subjects[0].id, subjects[0])
    return readers is not None and len(readers) == len(subjects)


def _recognised(frame: Frame, form: Form, match: Match) -> tuple[str | None, tuple]:
    """Return the step's name and its callees, or None if the callees in this expression are not that step's."""
    if form.step.recognise is None:
        return form.step.name, ()
    args, kwargs = [], {}
    with contextlib.suppress(ValueError):  # at the first that is not a literal
        for node in match.operands[len(form.names) :]:
            args.append(ast.literal_eval(node))
    for keyword in match.keywords:
        with contextlib.suppress(ValueError):
            kwargs[str(keyword.arg)] = ast.literal_eval(keyword.value)
    candidates = [frame.resolve(match.operands[form.names.index(name)]) for name in form.callees]
    for callees in itertools.product(*candidates):
        if (name := form.step.recognise(*callees, *args, **kwargs)) is not None:
            return name, callees
    return None, ()
