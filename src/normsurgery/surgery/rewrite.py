"""Finding `activation(norm(x))` in the `forward` of a diffusers block, and making it one call.

    h = self.norm1(h)               ->    h = _norm_then_activation(self.norm1, self.nonlinearity, h)
    h = self.nonlinearity(h)

The second statement overwrites the norm's output, so nothing else can read it. Where the first ends a
branch of an `if`, the second is copied into each branch. Both steps keep the function's meaning whatever
the rest of it does, so no list of versions is needed: code that does not fit is left as it is.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import linecache
import re
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

HELPER = "_norm_then_activation"  # a new keyword parameter, since neither class nor globals may change
# Names only narrow the search. What the modules are is checked on each call.
_NORM, _ACTIVATION = re.compile("norm"), re.compile("nonlinearity|(^|_)act")

Condition = tuple[str, Any, bool]  # whether self.<attribute> == <constant>


class Site(NamedTuple):
    norm: str
    activation: str
    conditions: tuple[Condition, ...]

    def is_reachable(self, module: object) -> bool:
        return all((getattr(module, name, None) == value) == holds for name, value, holds in self.conditions)


class Rewritten(NamedTuple):
    forward: Callable
    sites: list[Site]


@functools.cache
def fuse_calls(forward: Callable, helper: Callable) -> Rewritten | None:
    """None unless this is diffusers' own code, its source is what is running, and it has such a pair."""
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType) or not inner.__globals__.get("__name__", "").startswith(
        "diffusers."
    ):
        return None
    code, sites = inner.__code__, list[Site]()
    if code.co_varnames[:1] != ("self",) or not any(_NORM.search(name) for name in code.co_names):
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, inner.__globals__)))
    except SyntaxError:
        return None
    if _compiled(tree, code) != code:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
            node.body = _fuse_block(node.body, (), sites)
            node.args.kwonlyargs.append(ast.arg(HELPER))
            node.args.kw_defaults.append(None)
    fused = _compiled(ast.fix_missing_locations(tree), code) if sites else None
    replaced = None if fused is None else _with_code(forward, fused, helper)
    return None if replaced is None else Rewritten(replaced, sites)


def _first_line(node: ast.FunctionDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The function that stands where `like` does. The module is compiled, never run."""
    pending = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None


def _with_code(function: Any, code: CodeType, helper: Callable) -> Callable | None:
    """A copy of `function` and its decorators, with `code` at the centre."""
    if not isinstance(function, FunctionType):
        return None
    closure, wrapped = function.__closure__, getattr(function, "__wrapped__", None)
    if wrapped is not None:
        inner, code = _with_code(wrapped, code, helper), function.__code__
        if inner is None or not any(
            CellType() != cell and cell.cell_contents is wrapped for cell in closure or ()
        ):
            return None
        closure = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in closure or ())
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = (
        function.__kwdefaults__ if wrapped else {**(function.__kwdefaults__ or {}), HELPER: helper}
    )
    functools.update_wrapper(result, function)
    return result


def _fuse_block(
    block: list[ast.stmt], conditions: tuple[Condition, ...], sites: list[Site]
) -> list[ast.stmt]:
    result: list[ast.stmt] = []
    for statement in block:
        if isinstance(statement, ast.If):
            statement.body = _fuse_block(statement.body, _given(statement, True, conditions), sites)
            statement.orelse = _fuse_block(statement.orelse, _given(statement, False, conditions), sites)
        call = _module_call(statement, _ACTIVATION)
        if call is not None and isinstance(call.argument, ast.Name) and call.argument.id == call.target:
            result = _followed_by(result, statement, call, conditions, sites)
        else:
            result.append(statement)
    return result


class _ModuleCall(NamedTuple):
    """target = self.<name>(argument)"""

    target: str
    name: str
    argument: ast.expr


def _module_call(statement: ast.stmt, names: re.Pattern[str]) -> _ModuleCall | None:
    match statement:
        case ast.Assign(
            targets=[ast.Name(id=target)],
            value=ast.Call(
                func=ast.Attribute(value=ast.Name(id="self"), attr=name), args=[argument], keywords=[]
            ),
        ) if names.search(name) and not isinstance(argument, ast.Starred):
            return _ModuleCall(target, name, argument)
    return None


def _followed_by(
    block: list[ast.stmt],
    statement: ast.stmt,
    call: _ModuleCall,
    conditions: tuple[Condition, ...],
    sites: list[Site],
) -> list[ast.stmt]:
    """`block` and then the activation `statement`, fused wherever the block ends in a norm."""
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        last.body = _followed_by(last.body, statement, call, _given(last, True, conditions), sites)
        last.orelse = _followed_by(last.orelse, statement, call, _given(last, False, conditions), sites)
        return block
    norm = None if last is None else _module_call(last, _NORM)
    if last is None or norm is None or norm.target != call.target:
        return [*block, copy.deepcopy(statement)]
    sites.append(Site(norm.name, call.name, conditions))
    helper = ast.Name(HELPER, ast.Load())
    modules = [ast.Attribute(ast.Name("self", ast.Load()), n, ast.Load()) for n in (norm.name, call.name)]
    fused = ast.Assign([ast.Name(call.target, ast.Store())], ast.Call(helper, [*modules, norm.argument], []))
    return [*block[:-1], ast.copy_location(fused, last)]


def _given(branch: ast.If, taken: bool, conditions: tuple[Condition, ...]) -> tuple[Condition, ...]:
    """Only `summary` needs these: they tell it which sites a block's settings can reach."""
    match branch.test:
        case ast.Compare(
            left=ast.Attribute(value=ast.Name(id="self"), attr=name),
            ops=[ast.Eq()],
            comparators=[ast.Constant(value)],
        ):
            return (*conditions, (name, value, taken))
    return conditions
