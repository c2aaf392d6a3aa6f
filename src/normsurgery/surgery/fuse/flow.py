"""What a function's text alone tells: who may read a variable, and which code could notice a waiting norm.

Fusion is safe because of these answers, whatever the model holds. Where one is unclear, it is the cautious one.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection, Iterator
from typing import Any

# On a tensor or on `torch`, these change nothing and call nothing of the model's.
HARMLESS_METHODS = set(
    """bfloat16 chunk contiguous dim expand flatten float half moveaxis movedim permute reshape size split squeeze
    to transpose type type_as unbind unflatten unsqueeze view""".split()
)
# Uses of a tensor that give nobody the tensor itself, and so no way to ask for its gradient.
_DESCRIBING = {"shape", "ndim", "dtype", "size", "dim", "squeeze"}
_HARMLESS_EXPRESSIONS = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Starred),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.IfExp),
)
_HARMLESS_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return, ast.Pass, ast.If)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


def is_barrier(node: ast.AST) -> bool:
    """Return whether the node itself, apart from its children, could run the model's code or change a tensor."""
    match node:
        case ast.Call(ast.Attribute(holder, name)):
            # A module may have a child that is named like a tensor's method.
            return name not in HARMLESS_METHODS or getattr(holder, "id", None) == "self"
        case ast.Call(ast.Name(name)):
            return name not in ("isinstance", "super")
        case ast.Attribute(ctx=context) | ast.Subscript(ctx=context):
            return not isinstance(context, ast.Load)
        case ast.expr():
            return not isinstance(node, _HARMLESS_EXPRESSIONS)
        case ast.stmt():
            return not isinstance(node, _HARMLESS_STATEMENTS)
    return False


def assigned(statement: ast.AST) -> Iterator[str]:
    targets = list(statement.targets) if isinstance(statement, ast.Assign) else []
    if isinstance(statement, ast.AnnAssign) and statement.value is not None:
        targets = [statement.target]
    for target in targets:
        if isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, ast.Tuple | ast.List):
            targets += target.elts


def reads(names: Collection[str], tree: ast.AST) -> list[ast.Name]:
    """Return the reads of those variables from left to right.

    Asking for a device is no read, since no step changes that.
    """
    nodes: list[ast.AST] = list(ast.walk(tree))
    asked = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "device"}
    changed = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    named = [node for node in nodes if isinstance(node, ast.Name) and node.id in names and node not in asked]
    return sorted((node for node in named if isinstance(node.ctx, ast.Load) or node in changed), key=position)


def position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def later_than(node: ast.expr, trees: list[ast.AST]) -> list[ast.AST]:
    return [tree for tree in trees if position(tree) >= (node.end_lineno, node.end_col_offset)]


def earlier_than(node: ast.AST, statement: ast.AST) -> list[ast.AST]:
    """Return the expressions of the statement that end before the node begins."""
    return [each for each in ast.walk(statement) if isinstance(each, ast.expr) and later_than(each, [node])]


def head_of(statement: ast.stmt) -> Any:
    """Return what runs first: the test of an `if`, the iterable of a `for`, or else the whole statement."""
    if isinstance(statement, ast.If):
        return statement.test
    return statement.iter if isinstance(statement, ast.For) else statement


def branches_matter(branching: ast.If, holders: set[str]) -> bool:
    """Return whether the way that it goes makes any difference to a value that waits in those variables."""
    nodes = [node for statement in branching.body + branching.orelse for node in ast.walk(statement)]
    return any(is_barrier(n) or isinstance(n, ast.Return) or getattr(n, "id", None) in holders for n in nodes)


class Flow:
    """Of one function, whose tree stays as it is."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.function, nodes = function, list(ast.walk(function))
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        scopes = [node for node in nodes if isinstance(node, _SCOPES) and node is not function]
        # Other code can read these at any time.
        self.shared = {node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name)}
        declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        self.declared = {name for declaration in declarations for name in declaration.names}
        self.shared |= self.declared
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self.variables = parameters | self.set_within(function)
        # The calls and operators that run in the function's own scope.
        comprehensions = [node for node in nodes if isinstance(node, _COMPREHENSIONS)]
        nested = {node for scope in [*scopes, *comprehensions] for node in ast.walk(scope)}
        in_body = [node for statement in function.body for node in ast.walk(statement) if node not in nested]
        self.operations = [node for node in in_body if isinstance(node, ast.Call | ast.BinOp)]
        deeper = {node for scope in scopes for node in ast.walk(scope) if node is not scope}
        self.nested_functions = [
            node
            for node in scopes
            if isinstance(node, ast.FunctionDef)
            and node not in deeper
            and not any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
        ]

    def set_within(self, tree: ast.AST) -> set[str]:
        """Return the variables that this code may set, in any way."""
        nodes: list[Any] = [node for node in ast.walk(tree) if node is not self.function]
        names = {
            node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
        }
        return names | {
            getattr(node, "asname", None) or node.name for node in nodes if getattr(node, "name", None)
        }

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the node itself, and those above it up to a statement of the function's body."""
        while node is not self.function:
            yield node
            node = self.parents[node]

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(above for above in self.ancestors(node) if isinstance(above, ast.stmt))

    def rest_of_block(self, statement: ast.AST) -> list[ast.stmt]:
        parent: Any = self.parents[statement]
        block = parent.body if statement in parent.body else parent.orelse
        return block[block.index(statement) + 1 :]

    def conditions(self, node: ast.AST) -> list[tuple[ast.expr, bool]]:
        """Return the test of each `if` around the node, and how it has to come out."""
        pairs = itertools.pairwise(self.ancestors(node))
        branches = [(below, above) for below, above in pairs if isinstance(above, ast.If)]
        return [(above.test, below in above.body) for below, above in branches if below is not above.test]

    def holder(self, value: ast.AST) -> str | None:
        """Return the variable that `value` is assigned to, if something may wait in it."""
        match self.parents[value]:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) as statement:
                return name if self._is_followable(name, statement) else None
        return None

    def readers(self, name: str, node: ast.AST) -> list[ast.Name] | None:
        """Return who reads the variable's value, in the statement around `node` and after it. None if anyone may."""
        statement = self.statement_of(node)
        if not self._is_followable(name, statement) or isinstance(statement, ast.If) or is_barrier(statement):
            return None
        scan = _Scan(name)
        if scan.overwrites([statement]):
            return scan.readers
        for below, above in itertools.pairwise([*self.ancestors(statement), self.function]):
            if scan.overwrites(self.rest_of_block(below)):
                break
            if isinstance(above, ast.For | ast.While):
                # The next trip may start with this statement itself, so a read there counts again.
                scan.readers += reads([name], above.test if isinstance(above, ast.While) else above.target)
                scan.overwrites(above.body)
                scan.overwrites(above.orelse)
        return scan.readers

    def escapes(self, norm_input: ast.Name) -> bool:
        """Return whether code other than the norm could get hold of that variable's tensor, under any of its names."""
        names = [norm_input.id]
        for name in names:
            for value in reads([name], self.function):
                if isinstance(self.parents[value], ast.Assign) and (alias := self.holder(value)):
                    names += [alias] if alias not in names else []
            readers = self.readers(name, norm_input)
            if readers is None or not all(map(self._only_computes_with, set(readers) - {norm_input})):
                return True
            names += [source for source in self._sources_of(name) if source not in names]
        return False

    def _sources_of(self, alias: str) -> list[str]:
        return [node.id for node in self.parents if isinstance(node, ast.Name) and self.holder(node) == alias]

    def _only_computes_with(self, node: ast.AST) -> bool:
        match self.parents[node]:
            case ast.BinOp() | ast.Call(ast.Attribute(_, "type_as")):
                return True
            case ast.Attribute(_, name):
                return name in _DESCRIBING
        return False

    def _is_followable(self, name: str, statement: ast.AST) -> bool:
        return name not in self.shared and not self.is_in_context(statement)

    def is_in_context(self, statement: ast.AST) -> bool:
        """Return whether it is inside a `with` or a `try`, which nothing may leave while it waits.

        It would run outside `no_grad` or autocast, say, or be half made after an exception.
        """
        return not {type(above) for above in self.ancestors(self.parents[statement])} <= {
            ast.If,
            ast.For,
            ast.While,
        }


class _Scan:
    def __init__(self, name: str) -> None:
        self.name, self.may_jump = name, False
        self.readers: list[ast.Name] = []

    def overwrites(self, block: list[ast.stmt]) -> bool:
        """Notes the reads, until the value is certainly gone. Returns whether it is."""
        for statement in block:
            if isinstance(statement, ast.If):
                self.readers += reads([self.name], statement.test)
                is_gone = all([self.overwrites(statement.body), self.overwrites(statement.orelse)])
            else:
                self.readers += reads([self.name], statement)
                self.may_jump |= any(type(node) in (ast.Break, ast.Continue) for node in ast.walk(statement))
                is_gone = isinstance(statement, ast.Return | ast.Raise) or self.name in assigned(statement)
            if is_gone and not self.may_jump:
                return True
        return False
