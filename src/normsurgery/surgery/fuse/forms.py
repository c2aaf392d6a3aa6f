"""The forms of the table of steps: matching one against the model's code, and running one as it was written."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from normsurgery.surgery.fuse.patterns import BEFORE, STEPS, Step


class Match(NamedTuple):
    operands: list[ast.expr]  # for the form's names, and then any further arguments
    keywords: list[ast.keyword]
    subjects: list[ast.expr]  # each place where the form has `h`


class Form:
    def __init__(self, step: Step, text: str) -> None:
        self.step, self.tree = step, ast.parse(text, mode="eval").body
        nodes = [node for node in ast.walk(self.tree) if isinstance(node, ast.Name)]
        self.names = list(dict.fromkeys(node.id for node in sorted(nodes, key=lambda node: node.col_offset)))
        self.subject = self.names.index("h")
        if {"torch", "F"} & set(self.names):
            raise ValueError(f"a name in {text!r} would match anything. Write a function as `f` or `g`.")
        self.callees = [name for name in self.names if name in ("f", "g")]
        self.is_open_ended = "..." in text
        # One call may be any of several steps, or a norm, or a helper, so `Run.call` tries them all.
        self.is_call = text.startswith("f(h") and isinstance(self.tree, ast.Call) and not step.in_place
        parameters, body = ", ".join(self.names), text.replace("...", "*args, **kwargs")
        self.as_written: Callable[..., object] = eval(f"lambda {parameters}, /, *args, **kwargs: {body}")

    def match(self, node: ast.AST) -> Match | None:
        bound: dict[str, list[Any]] = {"args": [], "keywords": []}
        if not _unify(self.tree, node, bound):
            return None
        return Match([bound[name][0] for name in self.names] + bound["args"], bound["keywords"], bound["h"])


def _unify(form: Any, node: Any, bound: dict[str, list[Any]]) -> bool:
    if isinstance(form, ast.Name):
        earlier = bound.setdefault(form.id, [])
        earlier.append(node)
        # Only a variable can be read twice and be sure to give the same value.
        is_repeatable = all(isinstance(each, ast.Name) and each.id == earlier[0].id for each in earlier)
        return not isinstance(node, ast.Starred) and (len(earlier) == 1 or is_repeatable)
    if type(form) is not type(node):
        return False
    match form:
        case ast.Constant(value):
            return repr(node.value) == repr(value)
        case ast.Attribute(value, name):
            return node.attr == name and _unify(value, node.value, bound)
        case ast.UnaryOp(operator, operand):
            return type(node.op) is type(operator) and _unify(operand, node.operand, bound)
        case ast.BinOp(left, operator, right):
            is_same = type(node.op) is type(operator)
            return is_same and _unify(left, node.left, bound) and _unify(right, node.right, bound)
        case ast.Call(callee, [*arguments, ast.Constant(value)]) if value is ...:
            bound["args"], bound["keywords"] = node.args[len(arguments) :], node.keywords
            fits = len(node.args) >= len(arguments)
        case ast.Call(callee, arguments):
            fits = len(node.args) == len(arguments) and not node.keywords
        case _:
            raise NotImplementedError(f"a form cannot hold {ast.unparse(form)}")
    return fits and all(_unify(*pair, bound) for pair in zip([callee, *arguments], [node.func, *node.args]))


FORMS = tuple(Form(step, text) for step in STEPS for text in step.forms)
STARTS = tuple(form for form in FORMS if form.step.order == BEFORE)
SUM = next(form for form in STARTS if form.step.name == "sum")
CALLS = tuple(form for form in FORMS if form.is_call)
