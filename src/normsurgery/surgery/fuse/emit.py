"""Code from the analysis. It applies the edits, and by itself keeps everything else from seeing a waiting value.

    h = self.norm(x)                   h = run.call(self.norm, x)
    h = h * (1 + scale)                h = run.step(n, h, scale)
    return self.conv(F.silu(h))        return self.conv(run.flush(run.read(run.call(F.silu, h))))

Two rules do that. A value that may be waiting is read, unless an edit hands it on. And all that waits is flushed before
any barrier, which is code that could notice. Every expression is still evaluated once, in its place.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from normsurgery.surgery.functions import RUN, function_like
from normsurgery.surgery.fuse import flow
from normsurgery.surgery.fuse.chains import Edit
from normsurgery.surgery.fuse.forms import FORMS, SUM
from normsurgery.surgery.fuse.frames import positional_parameters
from normsurgery.surgery.fuse.readers import Place
from normsurgery.surgery.fuse.run import Rewritten
from normsurgery.surgery.fuse.source import source_of


def rewritten(function: FunctionType, edits: Iterable[Edit], places: list[Place]) -> Rewritten:
    source: Any = source_of(function)
    emitter = _Emitter([edit for edit in edits if edit.function is function], source.flow, places)
    tree = copy.copy(source.tree)
    tree.args, tree.body = copy.deepcopy(tree.args), emitter.block(tree.body)
    tree.args.kwonlyargs.append(ast.arg(RUN))
    tree.args.kw_defaults.append(None)
    parameters = positional_parameters(function)
    receives = tuple(index for index, name in enumerate(parameters) if name in emitter.received)
    made = function_like(function, tree, source.class_name)
    return Rewritten(function, function.__code__, function.__defaults__, made, receives)


def outermost_body(function: FunctionType, edits: Iterable[Edit], places: list[Place]) -> list[ast.stmt]:
    """Return the statements of a `forward` that torch calls. Unlike a helper, it returns no value that still waits."""
    source: Any = source_of(function)
    own = [edit for edit in edits if edit.function is function]
    returned = {node.value for node in ast.walk(source.tree) if isinstance(node, ast.Return)}
    kept = [edit for edit in own if not (edit.action == "pass_waiting" and edit.node in returned)]
    return _Emitter(kept, source.flow, places).block(source.tree.body)


class _Emitter:
    """It builds a new tree, and leaves the source's alone."""

    def __init__(self, edits: list[Edit], function: flow.Flow, places: list[Place]) -> None:
        self.places = places
        self.nested: dict[ast.AST, list[Edit]] = {
            tree: [edit for edit in edits if tree in _around(edit.node, function)]
            for tree in function.nested_functions
        }
        edits = [edit for edit in edits if not self.nested.keys() & _around(edit.node, function)]
        self.intercepted = {edit.node: edit.form for edit in edits if edit.action == "intercept"}
        self.marked = {edit.node for edit in edits if edit.action == "mark"}
        self.passed_on = {edit.node for edit in edits if edit.action == "pass_waiting"}
        self.shared_sums = {edit.node for edit in edits if edit.action == "share_sum"}
        self.own_sums = {edit.node for edit in edits if edit.action == "pass_own_sum"}
        self.waiting_loops = {edit.node for edit in edits if edit.action == "wait_across_trips"}
        self.received = {edit.node.arg for edit in edits if isinstance(edit.node, ast.arg)}
        holders = map(function.holder, self.passed_on | self.shared_sums)
        self.holders = self.received | set(filter(None, holders))

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in statements for new in self.statement(statement)]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            # It names no holder, since other code could read that at any time.
            return [_flushing(node), *(self.with_own_run(node) if self.nested.get(node) else [node])]
        new, before = self.with_children(node), []
        if node in self.waiting_loops:
            return [new]
        if flow.is_barrier(node) or any(map(flow.is_barrier, _targets(node))):
            before.append(_flushing(node))
        if isinstance(node, ast.For | ast.While):
            new.body.append(_flushing(node))
        if isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) in self.holders:
            value = _run("read", node, _like(node.target, ctx=ast.Load()))
            before.append(ast.copy_location(ast.Assign([node.target], value), node))
        if any(isinstance(target, ast.Tuple | ast.List) for target in _targets(node)):
            new.value = _run("flush_unless_harmless", node, new.value)
        return [*before, new]

    def expression(self, node: ast.expr) -> ast.expr:
        is_held = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in self.holders
        if node in self.intercepted or is_held:
            new = node if is_held else self.intercept(node)
            new = self.mark(node, new) if node in self.marked else new
            action = (
                "share_sum"
                if node in self.shared_sums
                else "pass_own_sum"
                if node in self.own_sums
                else "read"
            )
            return new if node in self.passed_on else _run(action, node, new)
        match node:
            case ast.Attribute(ast.Name(name), "device", ast.Load()) if name in self.holders:
                return _run("device", node, node.value)
            case ast.Lambda() | ast.GeneratorExp():
                return _flushed_first(node)
            case ast.Call():
                return self.call(node)
        new = self.with_children(node)
        if isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Load):
            new.value = _run("flush_unless_harmless", node, new.value)
        is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        is_wrappable = not is_target and not isinstance(node, ast.FormattedValue)
        return _flushed_first(new) if flow.is_barrier(node) and is_wrappable else new

    def intercept(self, node: ast.AST) -> ast.expr:
        if (form := self.intercepted[node]) is None:
            new = self.with_children(node)
            return _run("call", node, new.func, *new.args, keywords=new.keywords)
        match: Any = form.match(node)
        operands, keywords = map(self.expression, match.operands), map(self.with_children, match.keywords)
        if form is SUM and node not in self.passed_on | self.shared_sums | self.own_sums:
            return _run("add", node, *operands)
        return _run("step", node, ast.Constant(FORMS.index(form)), *operands, keywords=keywords)

    def mark(self, node: ast.expr, value: ast.expr) -> ast.expr:
        index, variable = next(
            (i, place.variable) for i, place in enumerate(self.places) if place.node is node
        )
        root = ast.Constant(None) if variable is None else ast.Name(variable, ast.Load())
        return _run("mark", node, value, ast.Constant(index), root)

    def with_own_run(self, nested: Any) -> list[ast.stmt]:
        """Edit a nested function. Each of its calls gets a `Run` of its own, since a checkpoint repeats it much later.

        It makes those from a spare one, because it may outlive this call, whose `Run` holds tensors.
        """
        body = copy.deepcopy(_Emitter(self.nested[nested], flow.Flow(nested), self.places).block(nested.body))
        for node in [node for statement in body for node in ast.walk(statement)]:
            if isinstance(node, ast.Name) and node.id.startswith(RUN):
                node.id += "_inner"
        body.insert(ast.get_docstring(nested) is not None, _another("_inner", "_spare", nested.body[0]))
        return [_another("_spare", "", nested), _like(nested, body=body)]

    def call(self, node: ast.Call) -> ast.expr:
        new = self.with_children(node)
        if flow.is_barrier(node):
            # As late as can be, since an argument may hold another intercepted call.
            if new.keywords:
                new.keywords[-1].value = _run("flush", node, new.keywords[-1].value)
            elif new.args and isinstance(new.args[-1], ast.Starred):
                new.args[-1].value = _run("flush", node, new.args[-1].value)
            elif new.args:
                new.args[-1] = _run("flush", node, new.args[-1])
            else:
                return _flushed_first(new)
        elif isinstance(new.func, ast.Attribute) and not _is_super(new.func.value):
            new.func.value = _run("flush_unless_harmless", node, new.func.value)
        elif isinstance(new.func, ast.Attribute):
            return _flushed_first(new)
        elif not _is_super(node):
            new.func = _run("flush_unless_harmless", node, new.func)
        return new

    def with_children(self, node: Any) -> Any:
        def converted(child: object) -> object:
            if isinstance(child, list):
                is_block = bool(child) and isinstance(child[0], ast.stmt)
                return self.block(child) if is_block else [converted(item) for item in child]
            if isinstance(child, ast.expr):
                return self.expression(child)
            has_children = isinstance(child, ast.AST) and not isinstance(child, ast.pattern)
            return self.with_children(child) if has_children else child

        names = [name for name, _ in ast.iter_fields(node) if name not in ("annotation", "format_spec")]
        return _like(node, **{name: converted(getattr(node, name)) for name in names})


def _around(node: ast.AST, function: flow.Flow) -> set[ast.AST]:
    return set() if isinstance(node, ast.arg) else set(function.ancestors(node))


def _another(suffix: str, of_source: str, at: ast.AST) -> ast.stmt:
    """Return an assignment of a new `Run`. Both variables are named `RUN` with a suffix."""
    call: Any = _run("another", at)
    call.func.value.id += of_source
    return ast.copy_location(ast.Assign([ast.Name(RUN + suffix, ast.Store())], call), at)


def _targets(statement: ast.AST) -> list[ast.AST]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    if isinstance(statement, ast.AnnAssign):
        targets = [statement.target]
    return [node for target in targets for node in ast.walk(target)]


def _is_super(node: ast.expr) -> bool:
    """Python and Dynamo both look for this very expression."""
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"


def _like(node: ast.AST, **fields: object) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _run(method: str, at: ast.AST, *arguments: ast.expr, keywords: Iterable[ast.keyword] = ()) -> ast.expr:
    """Return a call of a method of `Run`. It is at the user's line, so that a traceback shows that line."""
    callee = ast.Attribute(ast.copy_location(ast.Name(RUN, ast.Load()), at), method, ast.Load())
    return ast.copy_location(ast.Call(ast.copy_location(callee, at), list(arguments), list(keywords)), at)


def _flushing(at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Expr(_run("flush", at)), at)


def _flushed_first(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.BoolOp(ast.Or(), [_run("flush", node), node]), node)
