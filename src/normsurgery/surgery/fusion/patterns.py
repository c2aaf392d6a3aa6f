"""The table of expressions that a norm's kernel can take over, and the matcher for it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from normsurgery.surgery.fusion.source import RUNTIME

CASTS = {"float", "half", "bfloat16", "to", "type", "type_as"}
PERMUTES = {"permute", "transpose", "movedim", "moveaxis", "contiguous"}
# On a tensor or on `torch`, these change nothing and call nothing of the model's.
HARMLESS_METHODS = {
    *CASTS,
    *PERMUTES,
    *"chunk dim expand flatten reshape size split squeeze unbind unflatten unsqueeze view".split(),
}


class Pattern(NamedTuple):
    """V is the value that may be waiting. E is any expression, F a callee, and METHOD one of `methods`."""

    step: str
    template: str
    replacement: str  # a call of `deferred.Deferred`, whose arguments are evaluated in the template's order
    roles: tuple[str, ...] = ()  # that F must have
    methods: Any = ()


# The first that matches counts.
PATTERNS = (
    Pattern("activation", "V * F(V)", "swish(F, V)", ("sigmoid",)),
    Pattern("activation", "F(V) * V", "swish(F, V)", ("sigmoid",)),
    Pattern("activation", "V * V.sigmoid()", "swish(None, V)"),
    Pattern("activation", "V.sigmoid() * V", "swish(None, V)"),
    Pattern("activation", "V.METHOD(...)", "method(V, METHOD, ...)", methods={"relu", "relu_"}),
    Pattern("cast", "V.METHOD(...)", "method(V, METHOD, ...)", methods=CASTS),
    Pattern("permute", "V.METHOD(...)", "method(V, METHOD, ...)", methods=PERMUTES),
    Pattern("gain", "V * E", "times(V, E)"),
    Pattern("gain", "E * V", "times(E, V)"),
    Pattern("shift", "V + E", "plus(V, E)"),
    Pattern("shift", "E + V", "plus(E, V)"),
    Pattern(
        "call", "F(...)", "call(F, ...)", ("rows", "groups", "activation", "identity", "sequence", "helper")
    ),
)
# What may come before a norm.
SUM = Pattern("sum", "V + E", "add(V, E)")
WIDEN = Pattern("widen", "V.METHOD(...)", "widen(V, METHOD, ...)", methods={"float", "to"})
# Statements that drop their result.
IN_PLACE = (
    Pattern("activation", "V.METHOD(...)", "method(V, METHOD, ...)", methods={"relu_"}),
    Pattern("call", "F(...)", "call_in_place(F, ...)", ("activation",)),
)

_FREE = "( cast| permute)*"
# The orders of steps that one kernel can compute. A "scale" is a gain that is written as `1 + ...`.
_ONE_KERNEL = re.compile(
    f"(sum |widen )?norm{_FREE}(( gain| scale){_FREE}( shift{_FREE})?)?( activation{_FREE})?"
)


def fits_one_kernel(steps: list[str]) -> bool:
    return _ONE_KERNEL.fullmatch(" ".join(steps)) is not None


def is_worthwhile(steps: list[str]) -> bool:
    """A product alone is more often a gate, with a value for every element."""
    return bool(set(steps) - {"norm", "permute", "gain"})


def is_scale(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(ast.Constant(1), ast.Add(), _) | ast.BinOp(_, ast.Add(), ast.Constant(1)):
            return True
        case ast.Subscript(inner) | ast.Call(ast.Attribute(inner)):
            return is_scale(inner)
    return False


_TREES: dict[str, Any] = {
    text: ast.parse(text, mode="eval").body
    for pattern in (*PATTERNS, SUM, WIDEN, *IN_PLACE)
    for text in (pattern.template, pattern.replacement)
}


def matches(
    node: ast.AST, patterns: tuple[Pattern, ...], role_of: Any
) -> Iterator[tuple[Pattern, dict[str, Any]]]:
    """Each pattern that fits, with its parts in the order of evaluation. "call" is the call of F."""
    for pattern in patterns:
        parts: dict[str, Any] = {}
        if _unify(_TREES[pattern.template], node, parts) and parts.get("METHOD", "") in (
            "",
            *pattern.methods,
        ):
            if not pattern.roles or role_of(parts["call"]).kind in pattern.roles:
                yield pattern, parts


def _unify(template: Any, node: Any, parts: dict[str, Any]) -> bool:
    if isinstance(template, ast.Name):
        first = parts.setdefault(template.id, node)
        return first is node or (isinstance(first, ast.Name) and getattr(node, "id", None) == first.id)
    if type(template) is not type(node):
        return False
    if isinstance(template, ast.BinOp):
        sides = (template.left, node.left), (template.right, node.right)
        return type(template.op) is type(node.op) and all(_unify(*side, parts) for side in sides)
    if isinstance(template, ast.Attribute):
        if template.attr == "METHOD":
            parts["METHOD"] = node.attr
        return template.attr in ("METHOD", node.attr) and _unify(template.value, node.value, parts)
    parts["call"] = node
    if not _unify(template.func, node.func, parts):
        return False
    if template.args and isinstance(template.args[0], ast.Constant):
        parts["..."] = node.args, node.keywords
        return not any(isinstance(argument, ast.Starred) for argument in node.args)
    fits = len(template.args) == len(node.args) and not node.keywords
    return fits and all(_unify(*pair, parts) for pair in zip(template.args, node.args))


def replacement(pattern: Pattern, parts: dict[str, Any], at: ast.AST) -> ast.expr:
    template, arguments, keywords = _TREES[pattern.replacement], [], []
    for argument in template.args:
        if isinstance(argument, ast.Name):
            part = parts[argument.id]
            arguments.append(ast.Constant(part) if isinstance(part, str) else part)
        elif argument.value is ...:
            arguments += parts["..."][0]
            keywords = parts["..."][1]
        else:
            arguments.append(ast.Constant(argument.value))
    return runtime_call(template.func.id, at, *arguments, keywords=keywords)


def runtime_call(method: str, at: ast.AST, *arguments: ast.expr, keywords: Any = ()) -> ast.expr:
    """At the user's line, so that a traceback shows it."""
    callee = ast.Attribute(ast.copy_location(ast.Name(RUNTIME, ast.Load()), at), method, ast.Load())
    return ast.copy_location(ast.Call(ast.copy_location(callee, at), list(arguments), list(keywords)), at)
