"""Who may still read a variable after a statement. Where that is unclear, the answer has more readers."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
# Uses of a tensor that give nobody the tensor itself, and so no way to ask for its gradient.
_DESCRIBING = {"shape", "ndim", "dtype", "size", "dim", "squeeze"}


class Liveness:
    """Of a tree that stays as it is."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.function = function
        self.parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
        inner = [node for node in ast.walk(function) if isinstance(node, _SCOPES) and node is not function]
        # These can be read at any time.
        self.shared = {node.id for scope in inner for node in ast.walk(scope) if isinstance(node, ast.Name)}
        self.declared = {
            name
            for node in ast.walk(function)
            if isinstance(node, ast.Global | ast.Nonlocal)
            for name in node.names
        }

    def is_last_read(self, name: str, step: ast.AST, reads: int) -> bool:
        """Whether its value is read only by `step`, which reads it that many times."""
        found = self._readers(name, step)
        return found is not None and len(found) == reads

    def escapes(self, name: str, norm_input: ast.AST) -> bool:
        """Whether other code could get hold of its value, apart from the norm that is given `norm_input`."""
        found = self._readers(name, norm_input)
        return found is None or not all(
            node is norm_input or self._only_computes_with(node) for node in found
        )

    def _only_computes_with(self, node: ast.AST) -> bool:
        match self.parents[node]:
            case ast.BinOp():
                return True
            case ast.Attribute(_, name):
                return name in _DESCRIBING
            case ast.Call(ast.Attribute(_, "type_as")):
                return True
        return False

    def _readers(self, name: str, node: ast.AST) -> list[ast.AST] | None:
        """In the statement around `node`, and after it. None if anything may."""
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
        above: list[ast.AST] = [node]
        while above[-1] is not self.function:
            above.append(self.parents[above[-1]])
        # After an exception, these carry on with a value that the statement has half used.
        if name in self.shared or not all(isinstance(n, ast.If | ast.For | ast.While) for n in above[1:-1]):
            return None
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr):
            return None
        scan = _Scan(name)
        if scan.overwrites([node]):
            return scan.found
        for child, parent in itertools.pairwise(above):
            block = parent.body if child in parent.body else parent.orelse  # type: ignore[attr-defined]
            if scan.overwrites(block[block.index(child) + 1 :]):
                break
            if isinstance(parent, ast.For | ast.While):
                # The next trip may start with this statement itself, so a read there counts again.
                scan.found += _reads(name, parent.test if isinstance(parent, ast.While) else parent.target)
                scan.overwrites(parent.body)
                scan.overwrites(parent.orelse)
        return scan.found


class _Scan:
    def __init__(self, name: str) -> None:
        self.name, self.may_jump = name, False
        self.found: list[ast.AST] = []

    def overwrites(self, block: list[ast.stmt]) -> bool:
        """Notes the reads, until the value is certainly gone. Returns whether it is."""
        for statement in block:
            if isinstance(statement, ast.If):
                self.found += _reads(self.name, statement.test)
                is_gone = all([self.overwrites(statement.body), self.overwrites(statement.orelse)])
            else:
                self.found += _reads(self.name, statement)
                self.may_jump |= any(
                    isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement)
                )
                is_gone = isinstance(statement, ast.Return | ast.Raise) or self.name in assigned(statement)
            if is_gone and not self.may_jump:
                return True
        return False


def assigned(statement: ast.stmt) -> Iterator[str]:
    targets = list(statement.targets) if isinstance(statement, ast.Assign) else []
    if isinstance(statement, ast.AnnAssign) and statement.value is not None:
        targets = [statement.target]
    for target in targets:
        if isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, ast.Tuple | ast.List):
            targets += target.elts


def _reads(name: str, tree: ast.AST) -> Iterator[ast.AST]:
    """Asking for its device does not count, since no fused step changes that."""
    asked = {
        node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == "device"
    }
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Name)
            and node.id == name
            and isinstance(node.ctx, ast.Load)
            and node not in asked
        ):
            yield node
        elif isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) == name:
            yield node.target
