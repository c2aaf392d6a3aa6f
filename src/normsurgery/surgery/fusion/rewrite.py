"""Rewriting a function so that its norms wait for the steps that follow them.

    h = self.norm(x)                       h = run.call(self.norm, x)
    if self.adaptive:                      if self.adaptive:
        h = h * (1 + scale) + shift            h = run.plus(run.times(h, 1 + scale), shift)
    return self.conv(F.silu(h))            return self.conv(run.finish(run.call(F.silu, h)))

Every expression is still evaluated once, in its place. Three rules keep the function's meaning:

- Whatever waits is run before any code that is not plainly harmless, such as any other call.
- A variable's value is handed to a step only if nothing else reads it. Every other read gets the tensor.
- A sum is computed by a norm only if no other code gets that tensor, whose gradient would lack the norm's share.
"""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from normsurgery.surgery.fusion import patterns
from normsurgery.surgery.fusion.deferred import Deferred, Rewritten
from normsurgery.surgery.fusion.liveness import Liveness, assigned
from normsurgery.surgery.fusion.patterns import Pattern, runtime_call
from normsurgery.surgery.fusion.source import RUNTIME, Source, rebuilt, source_of
from normsurgery.surgery.fusion.survey import Path, Role, Roles

_OTHER = Role("other")
# Nodes that evaluate all their children, in order. All but a call are harmless if those are.
_IN_ORDER = (ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp, ast.Call)
_TESTS = (ast.Compare, ast.BoolOp, ast.IfExp)
MOST_CHAINS = 64  # for one value; each `if` can double them, and only `summary` needs them all


class Step(NamedTuple):
    name: str
    path: Path = ()  # of its callee, or of where it begins
    detail: Any = None  # for an activation, its name if it has no callee, or else the call's other arguments


class Chain(NamedTuple):
    """Steps that one kernel may compute, if each of the `if` tests comes out as given."""

    steps: tuple[Step, ...]
    conditions: frozenset[tuple[ast.expr, bool]] = frozenset()

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.steps]


Chains = tuple[Chain, ...]
Value = tuple[Any, Chains | None]  # an expression, and if it may be waiting, what for


class Program:
    """What the functions of one rewrite share."""

    def __init__(self, chosen: set[Path] | None) -> None:
        self.chosen = chosen  # the sums, casts and norms that may wait; with None, all of them
        self.table: list[Rewritten] = []
        self.sites: list[Chain] = []
        self.start = functools.partial(Deferred, self.table)

    def may_wait(self, path: Path) -> bool:
        return self.chosen is None or path in self.chosen

    def extended(self, chains: Chains, step: Step, conditions: Any) -> Chains:
        longer = [Chain((*chain.steps, step), chain.conditions | conditions) for chain in chains]
        found = tuple(chain for chain in longer if patterns.fits_one_kernel(chain.names))
        self.sites += [chain for chain in found if patterns.is_worthwhile(chain.names)]
        return found

    def called(
        self, role: Role, path: Path, chains: Chains, conditions: Any, position: int = 0, detail: Any = None
    ) -> Chains:
        """What may be waiting after a callee in this role is given `chains` at that position."""
        if role.kind in ("rows", "groups"):
            before = tuple(
                c for c in chains if c.names == ["widen"] or (c.names == ["sum"] and role.kind == "rows")
            )
            return self.extended((*before, Chain(())), Step("norm", path), conditions)
        if role.kind == "sequence":
            for index, inner in role.inner:
                chains = self.called(inner, (*path, index), chains, conditions)
            return chains
        if role.kind == "helper" and chains:
            return _Function(self, role, path, conditions).helper(position + role.is_bound, chains)
        if role.kind == "activation" and position == 0:
            return self.extended(chains, Step("activation", path, detail), conditions)
        return chains if role.kind == "identity" else ()


def rewrite(forward: Callable, roles: Roles) -> tuple[Callable | None, list[Chain]]:
    """The function, if anything in it can be fused, and its sites. A trial finds what is worth waiting for."""
    trial = Program(None)
    _Function(trial, Role("method", forward, True, roles), (), frozenset()).whole()
    program = Program({step.path for site in trial.sites for step in site.steps})
    function = (
        _Function(program, Role("method", forward, True, roles), (), frozenset()).whole()
        if trial.sites
        else None
    )
    return (function, program.sites) if function and program.sites else (None, [])


class _Function:
    """Walks a function in the order of evaluation. It builds a new tree, and leaves the source's alone."""

    def __init__(self, program: Program, role: Role, path: Path, conditions: Any) -> None:
        self.program, self.path, self.conditions = program, path, conditions
        self.function: Any = role.function
        self.source = cast(Source, source_of(self.function))
        self.positions = {node: index for index, node in enumerate(self.source.nodes)}
        self.roles, self.liveness = dict(role.inner), _liveness(self.source.tree)
        self.live: dict[str, Chains] = {}  # the variables that may hold something that waits
        self.is_waiting = False  # anything at all
        self.holders: set[str] = set()  # that ever do
        self.sums: set[str] = set()  # that have held a sum. In `h + f(norm(h))`, the first `h` is read last.

    def whole(self) -> Callable | None:
        start = ast.parse(f"{RUNTIME} = {RUNTIME}()").body[0]
        for node in ast.walk(start):
            ast.copy_location(node, self.source.tree.body[0])
        return self._built([start, *self.closed_block(self.source.tree.body)], self.program.start)

    def helper(self, position: int, chains: Chains) -> Chains:
        """It returns its value still waiting."""
        arguments, returned = self.source.tree.args, cast(ast.Return, self.source.tree.body[-1])
        names = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
        if position >= len(names):
            return ()
        self.live, self.is_waiting, self.holders = {names[position]: chains}, True, set(names)
        value, found = self.value(returned.value)
        if found is not None and (function := self._built([_changed(returned, value=value)], None)):
            self.program.table.append(Rewritten(self.function, position, function))
            return found
        return ()

    def _built(self, body: list[ast.stmt], runtime: Any) -> Callable | None:
        if self.program.chosen is None:
            return self.function
        tree = copy.deepcopy(_changed(self.source.tree, body=body))
        tree.body = _Reads(self.holders).visit(ast.Module(tree.body, [])).body
        return rebuilt(self.function, self.source, tree, runtime)

    # Statements

    def closed_block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """Nothing waits when it ends."""
        found = self.block(block)
        return found + (self.flushing(block[-1]) if block else [])

    def block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in block for new in self.statement(statement)]

    def statement(self, node: Any) -> list[ast.stmt]:
        match node:
            case ast.If():
                return [self.branches(node)]
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
                return [_changed(node, value=self.assignment(name, value))]
            case ast.Assign([ast.Tuple(targets)], value) if all(isinstance(t, ast.Name) for t in targets):
                found = _changed(node, value=self.tensor(value))
                self.live = {
                    name: chains for name, chains in self.live.items() if name not in set(assigned(node))
                }
                return [found]
            case ast.Return(value) if value:
                found = _changed(node, value=self.tensor(value))
                # It is the last chance, and what it returns may be the norm's input, to be changed later.
                return [_changed(found, value=self.ended(found.value, ())) if self.is_waiting else found]
            case ast.Expr(value) if (in_place := self.in_place(value)) is not None:
                return [_changed(node, value=in_place)]
            case ast.Pass() | ast.Expr(ast.Constant()):
                return [node]
        return [*self.flushing(node), self.compound(node)]

    def assignment(self, name: str, node: ast.expr) -> ast.expr:
        chains = self.live.get(node.id) if isinstance(node, ast.Name) else None
        if name in self.liveness.declared:
            return self.ended(self.tensor(node), ()) if self.is_waiting else self.tensor(node)
        if self.is_sum(node):
            found = _raw(node)  # as in `residual = h`
        else:
            found, chains = self.prologue(node, patterns.SUM) or self.value(node)
        self.live.pop(name, None)
        if chains is not None:
            self.live[name] = chains
            self.holders.add(name)
            self.sums.update([name] * self.is_sum(ast.Name(name)))
        return found

    def branches(self, node: ast.If) -> ast.stmt:
        test = self.tensor(node.test)
        before, blocks, outcomes = (self.live, self.is_waiting, self.conditions), [], []
        for block, holds in ((node.body, True), (node.orelse, False)):
            self.live, self.is_waiting, self.conditions = (
                dict(before[0]),
                before[1],
                before[2] | {(node.test, holds)},
            )
            blocks.append(self.block(block))
            if not (block and isinstance(block[-1], ast.Return | ast.Raise)):
                outcomes.append((self.live, self.is_waiting, (node.test, holds)))
        self.live, self.is_waiting, self.conditions = {}, any(outcome[1] for outcome in outcomes), before[2]
        for live, _, condition in outcomes:
            for name, chains in live.items():
                everywhere = [
                    c for c in chains if sum(c in other.get(name, ()) for other, _, _ in outcomes) == 2
                ]
                marked = (
                    c if c in everywhere else Chain(c.steps, c.conditions | {condition}) for c in chains
                )
                self.live[name] = tuple(dict.fromkeys((*self.live.get(name, ()), *marked)))[:MOST_CHAINS]
        return _changed(node, test=test, body=blocks[0], orelse=blocks[1])

    def compound(self, node: Any) -> Any:
        """Any other statement. Nothing waits when it starts."""
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr):
            value = self.tensor(node.value)
            return _changed(node, value=self.ended(value, ()) if self.is_waiting else value)
        # An exception can leave something waiting where execution carries on.
        carries_on, changes = not isinstance(node, ast.For | ast.While), dict[str, Any]()
        for field in ("body", "handlers", "cases", "orelse", "finalbody"):
            if parts := getattr(node, field, None):
                self.is_waiting = carries_on and (field != "body" or isinstance(node, ast.ExceptHandler))
                nested = field in ("handlers", "cases")
                changes[field] = (
                    [self.compound(part) for part in parts] if nested else self.closed_block(parts)
                )
        self.is_waiting = carries_on and bool(changes)
        return _changed(node, **changes)

    def flushing(self, at: ast.AST) -> list[ast.stmt]:
        was_waiting, self.live, self.is_waiting = self.is_waiting, {}, False
        return [ast.copy_location(ast.Expr(runtime_call("flush", at)), at)] if was_waiting else []

    def in_place(self, node: ast.expr) -> ast.expr | None:
        """`h.relu_()` or `self.relu(h)`, which change `h` itself."""
        for pattern, parts in patterns.matches(node, patterns.IN_PLACE, self.role_of):
            arguments, keywords = parts["..."]
            subject, *others = [parts["V"], *arguments] if "V" in parts else arguments or [None]
            rest = [*others, *(keyword.value for keyword in keywords)]
            if self.is_norm_variable(subject) and all(isinstance(n, ast.Constant) for n in rest):
                if "V" in parts:
                    parts["V"], step = _raw(subject), Step("activation", detail="relu")
                elif self.is_harmless(parts["F"]):
                    parts["..."], step = (
                        ([_raw(subject), *others], keywords),
                        Step("activation", self.path_of(node), (node, True)),
                    )
                else:
                    continue
                self.live[subject.id] = self.program.extended(self.live[subject.id], step, self.conditions)
                return patterns.replacement(pattern, parts, node)
        return None

    # Expressions

    def tensor(self, node: Any) -> Any:
        """An expression whose value does not wait."""
        return self.ended(*self.value(node))

    def ended(self, node: ast.expr, chains: Chains | None) -> ast.expr:
        if chains is None:
            return node
        self.live, self.is_waiting = {}, False
        return runtime_call("finish", node, node)

    def value(self, node: Any) -> Value:
        for pattern, parts in patterns.matches(node, patterns.PATTERNS, self.role_of):
            if pattern.step == "call" and self.starts_or_continues(node):
                return self.call(pattern, parts, node)
            if pattern.step != "call" and self.may_be_norm(parts["V"], node, pattern.template.count("V")):
                return self.step(pattern, parts, node)
        return self.plain(node), None

    def may_be_norm(self, node: Any, step: ast.AST, reads: int = 1) -> bool:
        """Whether it may be a waiting norm that `step` alone reads."""
        if isinstance(node, ast.Name):
            return self.is_norm_variable(node) and self.liveness.is_last_read(node.id, step, reads)
        return any(
            self.starts_or_continues(node)
            if pattern.step == "call"
            else self.may_be_norm(parts["V"], node, pattern.template.count("V"))
            for pattern, parts in patterns.matches(node, patterns.PATTERNS, self.role_of)
        )

    def is_norm_variable(self, node: Any) -> bool:
        return isinstance(node, ast.Name) and node.id in self.live and not self.is_sum(node)

    def starts_or_continues(self, node: ast.Call) -> bool:
        role, path = self.role_of(node), self.path_of(node)
        if role.kind in ("rows", "groups"):
            return len(node.args) == 1 and not node.keywords and self.program.may_wait(path)
        # A Sequential that is an attribute fuses itself, but a slice of it is a new one.
        if role.kind == "sequence" and not isinstance(node.func, ast.Attribute):
            if any(r.kind in ("rows", "groups") and self.program.may_wait((*path, i)) for i, r in role.inner):
                return True
        return any(self.may_be_norm(argument, node) for argument in node.args)

    def subject(self, node: Any) -> Value:
        return (_raw(node), self.live.pop(node.id, ())) if isinstance(node, ast.Name) else self.value(node)

    def step(self, pattern: Pattern, parts: dict[str, Any], node: ast.expr) -> Value:
        name = "scale" if pattern.step == "gain" and patterns.is_scale(parts["E"]) else pattern.step
        chains: Chains | None = None
        for key, part in parts.items():
            if key == "V":
                parts[key], chains = self.subject(part)
            elif key in ("E", "F"):
                parts[key] = self.tensor(part)
            elif key == "...":
                parts[key] = [self.tensor(each) for each in part[0]], [self.keyword(each) for each in part[1]]
        detail = None if name != "activation" else "relu" if "METHOD" in parts else "silu"
        step = Step(name, self.path_of(parts["call"]) if "F" in parts else (), detail)
        return patterns.replacement(pattern, parts, node), self.after(chains, step)

    def after(self, chains: Chains | None, step: Step) -> Chains:
        found = self.program.extended(chains or (), step, self.conditions) if self.is_waiting else ()
        self.is_waiting = True
        return found

    def call(self, pattern: Pattern, parts: dict[str, Any], node: ast.Call) -> Value:
        role, arguments, position = self.role_of(node), [], 0
        parts["F"] = self.tensor(parts["F"])
        chains: Chains | None = None
        for index, argument in enumerate(node.args):
            if role.kind in ("rows", "groups"):
                argument, chains = self.norm_input(argument, role)
            elif chains is None and self.may_be_norm(argument, node):
                (argument, chains), position = self.subject(argument), index
            else:
                argument = self.tensor(argument)
            arguments.append(argument)
        parts["..."] = arguments, [self.keyword(keyword) for keyword in node.keywords]
        given = (chains or ()) if self.is_waiting else ()
        self.is_waiting = True
        found = self.program.called(role, self.path_of(node), given, self.conditions, position, (node, False))
        return patterns.replacement(pattern, parts, node), found

    def norm_input(self, node: Any, role: Role) -> Value:
        if role.kind == "rows" and self.is_sum(node):
            if not any(self.liveness.escapes(name, node) for name in self.aliases(node.id)):
                chains = self.live[node.id]
                self.forget(node)
                return _raw(node), chains
        summed = self.prologue(node, patterns.SUM) if role.kind == "rows" else None
        return summed or self.prologue(node, patterns.WIDEN) or (self.tensor(node), None)

    def is_sum(self, node: Any) -> bool:
        chains = self.live.get(node.id) if isinstance(node, ast.Name) else None
        return bool(chains) and all(chain.names == ["sum"] for chain in chains or ())

    def forget(self, node: ast.expr) -> None:
        """A variable that has been read no longer waits."""
        aliases = self.aliases(node.id) if isinstance(node, ast.Name) else ()
        self.live = {name: chains for name, chains in self.live.items() if name not in aliases}

    def aliases(self, name: str) -> set[str]:
        origins = {chain.steps for chain in self.live.get(name, ())}
        return {name} | {other for other, chains in self.live.items() if origins & {c.steps for c in chains}}

    def prologue(self, node: Any, pattern: Pattern) -> Value | None:
        for _, parts in patterns.matches(node, (pattern,), self.role_of):
            if self.program.may_wait(self.path_of(node)) and not self.may_be_norm(node, node):
                is_late = pattern is patterns.SUM and getattr(parts["V"], "id", None) in self.sums
                parts["V"] = _raw(parts["V"]) if is_late else self.tensor(parts["V"])
                if "E" in parts:
                    parts["E"] = self.tensor(parts["E"])
                    self.forget(node.left)
                if "..." in parts:
                    parts["..."] = (
                        [self.tensor(a) for a in node.args],
                        [self.keyword(k) for k in node.keywords],
                    )
                self.is_waiting = True
                chain = Chain((Step(pattern.step, self.path_of(node)),), self.conditions)
                return patterns.replacement(pattern, parts, node), (chain,)
        return None

    def plain(self, node: Any) -> Any:
        """An expression that is no step itself."""
        if isinstance(node, ast.Name | ast.Constant):
            self.forget(node)
            return node
        match node:
            case ast.BinOp(ast.Name(name), ast.Add(), right) if name in self.sums:
                return self.ended(runtime_call("add", node, _raw(node.left), self.tensor(right)), ())
            case ast.Attribute(ast.Name(name), "device") if name in self.holders:
                return runtime_call("device", node, _raw(node.value))
        if isinstance(node, ast.Attribute) and (role := self.role_of(node)).kind == "method":
            if function := _Function(self.program, role, self.path_of(node), self.conditions).whole():
                self.program.table.append(Rewritten(role.function, -1, function))  # type: ignore[arg-type]
                return runtime_call("own", node, self.tensor(node.value), ast.Constant(node.attr))
        if isinstance(node, _IN_ORDER) or (isinstance(node, _TESTS) and self.is_harmless(node)):
            found = self.with_children(node)
            if not (self.is_waiting and isinstance(node, ast.Call)):
                return found
            if isinstance(node.func, ast.Attribute) and node.func.attr in patterns.HARMLESS_METHODS:
                if isinstance(found.func, ast.Attribute):
                    receiver = runtime_call("receiver", node, found.func.value)
                    return _changed(found, func=_changed(found.func, value=receiver))
            # Had any of its arguments started to wait, finishing that would have run everything.
            self.live, self.is_waiting = {}, False
            return ast.copy_location(ast.BoolOp(ast.Or(), [runtime_call("flush", node), found]), node)
        flush = [statement.value for statement in self.flushing(node)]  # type: ignore[attr-defined]
        found = self.with_children(node) if isinstance(node, (*_TESTS, ast.Dict)) else node
        return ast.copy_location(ast.BoolOp(ast.Or(), [*flush, found]), node) if flush else found

    def with_children(self, node: Any) -> Any:
        def converted(child: Any) -> Any:
            if isinstance(child, list):
                return [converted(item) for item in child]
            if isinstance(child, ast.keyword | ast.Starred):
                return self.keyword(child)
            return self.tensor(child) if isinstance(child, ast.expr) else child

        return _changed(node, **{field: converted(child) for field, child in ast.iter_fields(node)})

    def keyword(self, node: Any) -> Any:
        """Or a starred argument. Unpacking may run a generator."""
        value = self.tensor(node.value)
        unpacks = isinstance(node, ast.Starred) or node.arg is None
        return _changed(node, value=self.ended(value, ()) if unpacks and self.is_waiting else value)

    def is_harmless(self, node: ast.AST) -> bool:
        """Whether it holds no call, and nothing that could be a step."""
        harmless = (ast.Name, ast.Constant, *_IN_ORDER, *_TESTS)
        parts = [part for part in ast.walk(node) if isinstance(part, ast.expr)]
        return all(
            isinstance(p, harmless)
            and not isinstance(p, ast.Call)
            and getattr(p, "id", None) not in self.live
            for p in parts
        )

    def role_of(self, node: ast.AST) -> Role:
        return self.roles.get(self.positions[node], _OTHER)

    def path_of(self, node: ast.AST) -> Path:
        return (*self.path, self.positions[node])


_liveness = functools.cache(Liveness)


def _changed(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _raw(name: Any) -> ast.expr:
    """A read that may get something that waits."""
    return _changed(name, is_raw=True)


class _Reads(ast.NodeTransformer):
    """Makes every other read of these variables get the tensor, in nested scopes too."""

    def __init__(self, holders: set[str]) -> None:
        self.holders = holders

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_plain_read = isinstance(node.ctx, ast.Load) and not hasattr(node, "is_raw")
        return runtime_call("read", node, node) if is_plain_read and node.id in self.holders else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not (isinstance(node.target, ast.Name) and node.target.id in self.holders):
            return node
        read = self.visit_Name(_changed(node.target, ctx=ast.Load()))
        return [ast.copy_location(ast.Assign([node.target], read), node), node]

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        return node
