"""Following a norm's output through every branch of the source, to each of its uses.

Unlike the search for steps to fuse, this is no guess. Whatever it cannot follow raises `OtherReader`.
"""

from __future__ import annotations

import ast
import re
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from normsurgery._compat import is_torchs_call
from normsurgery.outputs.readers import MOST_READERS, OUTPUT, Use, use_of
from normsurgery.patches import is_forward_of, is_torchs
from normsurgery.surgery.fuse.readers.expressions import Expressions, name_of
from normsurgery.surgery.fuse.readers.lookups import END, UNKNOWN, Child, Lookups, Method, Setting
from normsurgery.surgery.fuse.readers.values import (
    PIECES,
    UNCLEAR,
    OtherReader,
    Path,
    State,
    Variables,
    either,
    holds_output,
    merged,
    only_output,
    resolved,
)
from normsurgery.surgery.fuse.source import Source, can_rewrite, source_of

CALLER = "the caller"
MOST_CALLS, MOST_TRIPS = 32, 16  # that one value is followed through
# The function that each of these calls on its input.
_TORCHS_LAYERS = {
    nn.Linear: "linear",
    nn.MultiheadAttention: "multi_head_attention_forward",
    **{getattr(nn, f"Conv{rank}d"): f"conv{rank}d" for rank in (1, 2, 3)},
    **{getattr(nn, f"ConvTranspose{rank}d"): f"conv_transpose{rank}d" for rank in (1, 2, 3)},
}


class Findings:
    """All that one reading has met, in whichever function."""

    def __init__(self, root: object) -> None:
        self.lookups = Lookups(root)
        self.uses: list[tuple[str, Use]] = []
        self.called: set[int] = set()  # the modules that get the output, and so must have no hooks
        self.weights: set[Setting] = set()  # of the readers, which see the dtype if one is a tensor subclass
        self.assigned: set[str] = set()  # attributes that the code sets while the output is alive
        self.calls_left, self.is_repeating = MOST_CALLS, False
        self.contexts: tuple[ast.AST, ...] = ()  # the `with` statements around the norm

    def call(self, callee: object, args: tuple, kwargs: dict, state: State, contexts: tuple) -> object:
        """Return the result of a call that gets the output."""
        lookups, callee = self.lookups, resolved(callee, self.lookups)
        if callee is None:  # that call would raise, so its branch does not run
            return UNKNOWN
        if isinstance(callee, Child) and isinstance(module := lookups.modules[callee.index], nn.Module):
            self.called.add(callee.index)
            lookups.of_class(type(module), "__call__")
            forward = lookups.of_class(type(module), "forward")
            if not is_torchs_call(type(module).__call__) or forward is UNKNOWN:
                raise OtherReader(type(module).__name__)
            callee = Method(forward, callee)
        function, owner = (callee.function, callee.owner) if isinstance(callee, Method) else (callee, None)
        name = getattr(function, "__name__", UNCLEAR)
        if owner is not None:
            for layer, operator in _TORCHS_LAYERS.items():
                if is_forward_of(function, layer):
                    return self._torchs_layer(operator, owner, args, state, contexts)
            args = (Path(owner), *args)
        if is_torchs(function) and name != "forward":
            if function not in (getattr(torch, name, None), getattr(functional, name, None)):
                raise OtherReader(name)
            return self.use(name, args, kwargs, state, contexts)
        return self._entered(function, name, args, kwargs, state, contexts)

    def use(self, name: str, args: tuple, kwargs: dict, state: State, contexts: tuple) -> object:
        """Return the result of one of torch's functions or methods."""
        args = tuple(resolved(value, self.lookups) for value in args)
        use = use_of(
            name, args, {keyword: resolved(value, self.lookups) for keyword, value in kwargs.items()}
        )
        if use.effect == "other":
            raise OtherReader(name)
        if use.effect == "rounds" and (self.is_repeating or contexts != self.contexts):
            raise OtherReader("a loop" if self.is_repeating else "code in another `with`")
        state.readers += use.readers
        if state.readers > MOST_READERS:
            raise OtherReader("many readers")
        self.uses.append((name, use))
        self.weights |= {value for value in args if use.readers and isinstance(value, Setting)}
        return {"passes": OUTPUT, "splits": PIECES}.get(use.effect, UNKNOWN)

    def _torchs_layer(
        self, operator: str, layer: Child, args: tuple, state: State, contexts: tuple
    ) -> object:
        if not is_torchs(self.lookups.attribute(functional, operator)):
            raise OtherReader(f"a patch on {operator}")
        if re.fullmatch(r"conv\dd", operator):
            method = self.lookups.attribute(layer, "_conv_forward")
            if not (isinstance(method, Method) and is_torchs(method.function)):
                raise OtherReader("a convolution's own code")
        return self.use(operator, (OUTPUT, Setting(layer.index, "weight")), {}, state, contexts)

    def _entered(
        self, function: Any, name: str, args: tuple, kwargs: dict, state: State, contexts: tuple
    ) -> object:
        self.calls_left -= 1
        if self.calls_left < 0 or not can_rewrite(function):
            raise OtherReader(name)
        self.lookups.of_class(function, "__code__")
        source: Any = source_of(function)
        entry = State(_parameters(source.tree.args, args, kwargs), state.readers)
        walk = Walk(self, function, source, entry, contexts)
        walk.block(source.tree.body)
        state.readers = max(walk.readers, 0 if walk.state is None else walk.state.readers)
        return walk.result


def _parameters(declared: ast.arguments, args: tuple, kwargs: dict) -> Variables:
    names = [parameter.arg for parameter in (*declared.posonlyargs, *declared.args)]
    by_keyword = {parameter.arg for parameter in (*declared.args, *declared.kwonlyargs)}
    variables: Variables = dict(zip(names, args)) | {
        name: kwargs[name] for name in by_keyword & kwargs.keys()
    }
    if declared.vararg:
        variables[declared.vararg.arg] = args[len(names) :]
    if declared.kwarg:
        rest = {
            name: value for name, value in kwargs.items() if name not in by_keyword and holds_output(value)
        }
        variables[declared.kwarg.arg] = rest or UNKNOWN
    return variables


class Walk(Expressions):
    """One call of one function. The output is among its arguments, or else is the value of the expression `origin`."""

    def __init__(
        self,
        findings: Findings,
        function: FunctionType,
        source: Source,
        state: State,
        contexts: tuple = (),
        origin: ast.AST | None = None,
    ) -> None:
        super().__init__(findings, function, source, state, contexts, origin)
        self.is_outermost = origin is not None
        self.result, self.readers = UNKNOWN, 0  # over all the ways out
        self._jumps: dict[type, list[State]] = {}  # the states at each `break` and `continue` of a loop
        self._on_errors: list[list[State]] = []  # the states that each enclosing handler may find
        for name, value in list(state.variables.items()):
            self._set(name, value)

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.state is not None and self.origin is None and not self.state.holders():
                self._leave()
            if self.state is not None:
                self._statement(statement)

    def _leave(self) -> None:
        self.readers, self.state = max(self.readers, self.state.readers), None

    def _statement(self, node: Any) -> None:
        match node:
            case ast.Assign(targets, value):
                found = self._value(value)
                for target in targets:
                    self._assign(target, found)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._value(value))
            case ast.Expr(value) if value is self.origin:
                self._changed_in_place(value)
            case ast.Expr(value):
                self._value(value)
            case ast.Return(value):
                found = None if value is None else self._value(value)
                if self.is_outermost and holds_output(found):
                    raise OtherReader(CALLER)
                self.result = either(self.result, only_output(found))
                self._leave()
            case ast.Raise():
                self._children(node)
                self._leave()
            case ast.Break() | ast.Continue():
                self._jumps[type(node)].append(self.state)
                self.state = None
            case ast.If(test, body, orelse):
                self._plain(test, "a test")
                self.state = merged(self._after(body, self.state), self._after(orelse, self.state))
            case ast.For() | ast.While():
                self._loop(node)
            case ast.With():
                self._with(node)
            case ast.Try():
                self._try(node)
            case ast.Assert():
                self._children(node)
            case ast.AugAssign(target, operator, value):
                self._plain(target, name_of(operator))
                self._plain(value, name_of(operator))
                self._assign(target, UNKNOWN)
            case _:
                self._unread(node, UNCLEAR)

    def _after(self, statements: list[ast.stmt], start: State | None) -> State | None:
        before, self.state = self.state, merged(start)
        self.block(statements)
        after, self.state = self.state, before
        return after

    def _changed_in_place(self, step: Any) -> None:
        """A step that is a statement of its own, as `h.relu_()` is, leaves its result in its variable."""
        subject = step.args[0] if step.args else getattr(step.func, "value", None)
        value = self._value(step)
        if isinstance(subject, ast.Name):
            self._set(subject.id, value)

    def _loop(self, loop: Any) -> None:
        outer, findings = self._jumps, self.findings
        was_repeating, ends, seen = findings.is_repeating, list[Any](), set[str]()
        items: Any = self._plain(loop.iter, "a loop") if isinstance(loop, ast.For) else UNKNOWN
        is_unrolled = self.origin is None and isinstance(items, Path) and self._item(items, 0) is not UNKNOWN
        self._forget(loop)
        self._jumps = {ast.Break: [], ast.Continue: []}
        for trip in range(MOST_TRIPS):
            if isinstance(loop, ast.While):
                self._plain(loop.test, "a test")
            if not is_unrolled or self._item(items, trip) is END:
                ends.append(self.state.copy())
                if is_unrolled:
                    break
            if isinstance(loop, ast.For):
                self._assign(loop.target, items.then(trip) if is_unrolled else UNKNOWN)
            self.block(loop.body)
            self.state = merged(self.state, *self._jumps[ast.Continue])
            self._jumps[ast.Continue] = []
            if self.state is None or (not is_unrolled and self.state.holders() <= seen):
                ends.append(self.state)
                break
            # What is still held meets the same code again.
            seen |= self.state.holders()
            findings.is_repeating = was_repeating or not is_unrolled
        else:
            raise OtherReader("a loop")
        breaks, self._jumps, findings.is_repeating = self._jumps[ast.Break], outer, was_repeating
        self.state = merged(self._after(loop.orelse, merged(*ends)), *breaks)

    def _item(self, container: Path, position: int) -> object:
        return resolved(container.then(position), self.findings.lookups)

    def _with(self, node: ast.With) -> None:
        """It may be another autocast. Any context but torch's may also swallow an error."""
        are_torchs = True
        for item in node.items:
            self._plain(item.context_expr, "a context")
            maker = self._value(item.context_expr.func) if isinstance(item.context_expr, ast.Call) else None
            are_torchs &= str(getattr(resolved(maker, self.findings.lookups), "__module__", "")).startswith(
                "torch."
            )
            if item.optional_vars is not None:
                self._assign(item.optional_vars, UNKNOWN)
        outer, self.contexts = self.contexts, (*self.contexts, node)
        interrupted = self._guarded(node.body)
        self.contexts, self.state = outer, merged(self.state, None if are_torchs else interrupted)

    def _try(self, node: ast.Try) -> None:
        self._on_errors.append([self.state.copy()])
        interrupted = self._guarded(node.body)
        self.block(node.orelse)
        self.state = merged(self.state, *[self._after(each.body, interrupted) for each in node.handlers])
        anywhere = merged(*self._on_errors.pop())
        if node.finalbody:
            # It also runs on the way out after a `return` or an error.
            ended = self._after(node.finalbody, merged(anywhere, self.state))
            self.state = None if self.state is None else ended

    def _guarded(self, body: list[ast.stmt]) -> State | None:
        """Walk the body, and return the state after an error at any point of it."""
        self._on_errors.append([self.state.copy()])
        self.block(body)
        return merged(*self._on_errors.pop())

    def _assign(self, target: ast.expr, value: object) -> None:
        match target:
            case ast.Name(name):
                return self._set(name, value)
            case ast.Tuple(targets) | ast.List(targets) if not any(
                isinstance(t, ast.Starred) for t in targets
            ):
                for index, each in enumerate(targets):
                    self._assign(each, self._indexed(value, index))
                return None
            case ast.Attribute(holder, name):
                self._plain(holder, "code that keeps it")
                self.findings.assigned |= {name} if self.state.holders() else set()
            case ast.Subscript(holder, index):
                if not isinstance(container := self._value(holder), dict):
                    self._refuse(container, "setitem")
                self._plain(index, "indexing")
            case _:
                self._unread(target, UNCLEAR)
        return self._refuse(value, "code that keeps it")

    def _set(self, name: str, value: object) -> None:
        flow = self.source.flow
        if name in flow.shared:
            self._refuse(value, "a nested function")
        self.state.variables[name] = UNKNOWN if name in flow.declared else value
        for states in self._on_errors:
            states.append(self.state.copy())
