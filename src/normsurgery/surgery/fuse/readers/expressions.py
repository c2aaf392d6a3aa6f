"""What each kind of expression does with a norm's output. `uses` adds the statements."""

from __future__ import annotations

import ast
import re
from types import FunctionType
from typing import Any

from normsurgery.outputs.readers import OUTPUT
from normsurgery.patches import is_torchs
from normsurgery.surgery.fuse.readers.lookups import CONSTANTS, UNKNOWN, Child, Setting
from normsurgery.surgery.fuse.readers.values import (
    PIECES,
    UNCLEAR,
    OtherReader,
    Path,
    State,
    Variable,
    either,
    holds_output,
    only_output,
    resolved,
)
from normsurgery.surgery.fuse.source import Source

# Between the norm and a reader, these would change what was checked at the norm.
_CHANGES_THE_READERS = re.compile(
    r"train|setattr|add_module|register_\w+|set_autocast\w+|__enter__|enter_context"
)
_SCOPES = (ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


class Expressions:
    def __init__(
        self,
        findings: Any,
        function: FunctionType,
        source: Source,
        state: State,
        contexts: tuple,
        origin: ast.AST | None,
    ) -> None:
        self.findings, self.function, self.source = findings, function, source
        self.state: Any = state  # None where the code cannot get
        self.contexts, self.origin = contexts, origin  # the enclosing `with` statements; None once it is met
        code = function.__code__
        self._locals = {*code.co_varnames, *code.co_cellvars, *source.flow.variables}

    def _value(self, node: Any) -> Any:
        value = self._evaluated(node)
        if node is self.origin:
            self.origin, self.findings.contexts = None, self.contexts
            return OUTPUT
        return value

    def _plain(self, node: ast.expr, reader: str) -> Any:
        """Return a value that must not be the output."""
        self._refuse(value := self._value(node), reader)
        return value

    def _refuse(self, value: object, reader: str) -> None:
        if holds_output(value):
            raise OtherReader(reader)

    def _children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self._plain(child, name_of(getattr(node, "op", node)))

    def _unread(self, node: ast.AST, reader: str) -> None:
        """Pass over code that must not meet the output."""
        nodes = list(ast.walk(node))
        if self.origin in nodes or self.state.holders() & {getattr(each, "id", None) for each in nodes}:
            raise OtherReader(reader)
        jumps = [each for each in nodes if isinstance(each, ast.Break | ast.Continue)]
        if jumps and not isinstance(node, ast.FunctionDef | ast.ClassDef):
            raise OtherReader(reader)
        self._forget(node)

    def _forget(self, node: ast.AST) -> None:
        """That code may set its variables, or not."""
        for name in self.source.flow.set_within(node) & self.state.variables.keys():
            self.state.variables[name] = only_output(self.state.variables[name])

    def _evaluated(self, node: ast.expr) -> object:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._locals or name in self.state.variables:
                return self.state.variables.get(name, UNKNOWN)
            case ast.Name(name):
                return Path(Variable(self.function, name))
            case ast.Attribute(holder, name):
                return self._attribute(self._value(holder), name)
            case ast.Subscript(holder, index):
                return self._indexed(self._value(holder), self._plain(index, "indexing"))
            case ast.Tuple(items):
                return self._sequence(items)
            case ast.List(items):
                return only_output(self._sequence(items))  # since other code may change a list
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, ast.MatMult(), right):
                operands = self._value(left), self._value(right)
                return self._use("matmul", operands, {}) if holds_output(operands) else UNKNOWN
            case ast.IfExp(test, body, orelse):
                self._plain(test, "a test")
                return either(self._value(body), self._value(orelse))
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
                self._value(left), self._value(right)
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
                self._plain(left, "a test")
                if not isinstance(container := self._value(right), dict):
                    self._refuse(container, "a test")
            case _ if isinstance(node, (*_SCOPES, ast.NamedExpr)):
                self._unread(node, UNCLEAR)
            case _:
                self._children(node)
        return UNKNOWN

    def _attribute(self, holder: object, name: str) -> object:
        if holder is OUTPUT:
            return self._use(name, (OUTPUT,), {})
        self._refuse(holder, name)
        return holder.then(name) if isinstance(holder, Path) else UNKNOWN

    def _indexed(self, holder: object, index: Any) -> object:
        if holds_output(holder):
            index = resolved(index, self.findings.lookups)
        is_position = type(index) is int and index >= 0
        if isinstance(holder, dict) and isinstance(index, CONSTANTS):
            return holder.get(index, UNKNOWN)
        if isinstance(holder, tuple) and is_position:
            return dict(enumerate(holder)).get(index, UNKNOWN)
        if holder is PIECES and type(index) is int:
            return OUTPUT
        self._refuse(holder, "indexing")
        return holder.then(index) if isinstance(holder, Path) and is_position else UNKNOWN

    def _sequence(self, nodes: list[ast.expr]) -> tuple:
        """The positions of the items after a starred one are not known."""
        items: list[object] = []
        for position, node in enumerate(nodes):
            if isinstance(node, ast.Starred):
                if not isinstance(starred := self._value(node.value), tuple):
                    self._refuse(starred, "indexing")
                for later in nodes[position + 1 :]:
                    self._plain(later, UNCLEAR)
                return (*items, *(starred if isinstance(starred, tuple) else ()))
            items.append(self._value(node))
        return tuple(items)

    def _call(self, node: ast.Call) -> object:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        is_method = isinstance(node.func, ast.Attribute)
        holder = self._value(node.func.value if isinstance(node.func, ast.Attribute) else node.func)
        args, kwargs = self._sequence(node.args), self._keywords(node.keywords)
        if self.state.holders() and _CHANGES_THE_READERS.fullmatch(name):
            raise OtherReader(name)
        if isinstance(holder, dict) and name in ("get", "pop") and args and not holds_output(args):
            return self._indexed(holder, args[0])
        if holder is OUTPUT and is_method:
            return self._use(name, (OUTPUT, *args), kwargs)
        callee = self._attribute(holder, name) if is_method else holder
        self._refuse(callee, UNCLEAR)
        if name == "super" and not is_method:
            return self._super(callee, args)
        if not holds_output((args, kwargs)):
            return UNKNOWN
        found = resolved(callee, self.findings.lookups)
        if found is len or found is isinstance:
            return UNKNOWN
        is_open = any(isinstance(each, ast.Starred) for each in node.args) or None in [
            k.arg for k in node.keywords
        ]
        if found is UNKNOWN or isinstance(found, Setting) or (is_open and is_torchs(found)):
            raise OtherReader(name or UNCLEAR)
        return self.findings.call(callee, args, kwargs, self.state, self.contexts)

    def _keywords(self, keywords: list[ast.keyword]) -> dict:
        given: dict = {}
        for keyword in keywords:
            value = self._value(keyword.value)
            if keyword.arg is not None or isinstance(value, dict):
                given |= value if keyword.arg is None else {keyword.arg: value}
            else:
                self._refuse(value, UNCLEAR)
        return given

    def _super(self, callee: object, args: tuple) -> object:
        lookups, declared = self.findings.lookups, self.source.tree.args
        if not args and "__class__" in self.function.__code__.co_freevars:
            first = next(iter([*declared.posonlyargs, *declared.args]), None)
            args = Path(Variable(self.function, "__class__")), first and self.state.variables.get(first.arg)
        if len(args) != 2 or resolved(callee, lookups) is not super:
            self._refuse(args, "super")
            return UNKNOWN
        cls, owner = (resolved(value, lookups) for value in args)
        is_known = isinstance(cls, type) and isinstance(owner, Child)
        return (
            Path(Child(owner.index, cls))
            if is_known and isinstance(lookups.modules[owner.index], cls)
            else UNKNOWN
        )

    def _use(self, name: str, args: tuple, kwargs: dict) -> object:
        return self.findings.use(name, args, kwargs, self.state, self.contexts)


def name_of(node: ast.AST) -> str:
    names = {ast.Mult: "mul", ast.Dict: "code that keeps it"}
    return names.get(type(node), type(node).__name__.lower())
