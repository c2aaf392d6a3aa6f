"""The table of what a norm's kernel can take over. The matcher, the run-time check and `summary` all read it."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from normsurgery.surgery.activations import activation_of, is_identity, is_sigmoid, may_be_identity
from normsurgery.surgery.fuse.waiting import WaitingNorm, start_sum, start_widening

# A kernel runs its steps in this order, each at most once. Those with `ANYWHERE` may come at any point after the norm.
BEFORE, NORM, SCALE, SHIFT, ACTIVATION, ANYWHERE = -1, 0, 1, 2, 3, 4


class Step(NamedTuple):
    """One row of the table.

    Each of its `forms` is an expression as models write it. There `h` is the waiting value, and `f` and `g` are
    functions or modules. Any other name after those stands for any expression, and `...` for further arguments.

    `take(norm, *operands)` runs on every call. It gets the `WaitingNorm`, and then the values of the other names from
    left to right. It returns whether the norm now computes the step, and changes nothing if not. A step `BEFORE` the
    norm gets the tensor `h` in the norm's place, and returns a `Waiting` or None.

    A row with `f` also needs `recognise(f, g, *literals)`, which runs once, in the analysis. It sees only those further
    arguments that are literals, and returns the step's name, or None for some other step. The name goes into `summary`.
    Callees can change afterwards, so `take` has to check them again.
    """

    name: str  # its words go into `NormEntry.fused_with`; empty for a step that saves nothing by itself
    order: int
    forms: tuple[str, ...]
    take: Callable[..., Any]
    recognise: Callable[..., str | None] | None = None
    # Whether an expression, by how it is written, is worth fusing with no other step.
    is_worthwhile: Callable[[ast.expr], bool] = lambda written: True
    only_after: int | None = None  # the order of the step that has to come just before it
    in_place: bool = False  # it is a statement of its own, which changes `h`


def may_follow(step: Step, last_order: int) -> bool:
    return step.order > last_order and (step.only_after is None or step.only_after == last_order)


def _name_of_activation(callee: object, /, *args: object, **kwargs: object) -> str | None:
    activation = activation_of(callee, args, kwargs)
    return None if activation is None else activation.name


def _name_if_in_place(callee: object, /, *args: object, **kwargs: object) -> str | None:
    activation = activation_of(callee, args, kwargs)
    return activation.name if activation is not None and activation.in_place else None


def _activate(norm: WaitingNorm, callee: object, /, *args: object, **kwargs: object) -> bool:
    activation = activation_of(callee, args, kwargs)
    if activation is not None:
        norm.activation, norm.negative_slope, _ = activation
    return activation is not None


def _activate_in_place(norm: WaitingNorm, callee: object, /, *args: object, **kwargs: object) -> bool:
    return _name_if_in_place(callee, *args, **kwargs) is not None and _activate(norm, callee, *args, **kwargs)


def _swish(norm: WaitingNorm, callee: object) -> bool:
    return is_sigmoid(callee) and norm.activate("silu")


def _name_if_mish(outer: object, inner: object) -> str | None:
    return "mish" if outer is torch.tanh and inner is functional.softplus else None


def _mish(norm: WaitingNorm, outer: object, inner: object) -> bool:
    return _name_if_mish(outer, inner) is not None and norm.activate("mish")


def _name_if_addcmul(callee: object) -> str | None:
    return "scale shift" if callee is torch.addcmul else None


def _addcmul(norm: WaitingNorm, callee: object, shift: object, gain: object) -> bool:
    return callee is torch.addcmul and norm.multiply_and_add(gain, shift)


def _has_one_plus(written: ast.expr) -> bool:
    """A product with no `1 + ...` in it is more often a mask or a gate than a scale."""
    sums = [
        node for node in ast.walk(written) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
    ]
    return any(isinstance(term, ast.Constant) and term.value == 1 for s in sums for term in (s.left, s.right))


_ONE_PLUS = ("(1 + value)", "(1.0 + value)", "(value + 1)", "(value + 1.0)")
_TIMES_ONE_PLUS = tuple(form for gain in _ONE_PLUS for form in (f"h * {gain}", f"{gain} * h"))
# An expression gets the first form that it matches.
STEPS = (
    Step("sum", BEFORE, ("h + other",), start_sum),
    Step("cast", BEFORE, ("h.float()", "h.to(dtype)"), start_widening),
    Step("silu", ACTIVATION, ("h * f(h)", "f(h) * h"), _swish, lambda f: "silu" if is_sigmoid(f) else None),
    Step("silu", ACTIVATION, ("h * h.sigmoid()", "h.sigmoid() * h"), lambda norm: norm.activate("silu")),
    Step("mish", ACTIVATION, ("h * f(g(h))", "f(g(h)) * h"), _mish, _name_if_mish),
    Step("relu", ACTIVATION, ("h.relu_()",), lambda norm: norm.activate("relu"), in_place=True),
    Step("relu", ACTIVATION, ("h.relu()", "h.relu_()"), lambda norm: norm.activate("relu")),
    Step("activation", ACTIVATION, ("f(h, ...)",), _activate_in_place, _name_if_in_place, in_place=True),
    Step("activation", ACTIVATION, ("f(h, ...)",), _activate, _name_of_activation),
    Step("scale", SCALE, _TIMES_ONE_PLUS, WaitingNorm.multiply_by_one_plus),
    Step("scale", SCALE, ("h * value", "value * h"), WaitingNorm.multiply, is_worthwhile=_has_one_plus),
    Step("shift", SHIFT, ("h + value", "value + h"), WaitingNorm.add, only_after=SCALE),
    Step(
        "scale shift",
        SHIFT,
        ("f(shift, h, gain)", "f(shift, gain, h)"),
        _addcmul,
        _name_if_addcmul,
        only_after=NORM,
    ),
    Step(
        "scale shift",
        SHIFT,
        ("shift.addcmul(h, gain)", "shift.addcmul(gain, h)"),
        lambda norm, shift, gain: norm.multiply_and_add(gain, shift),
        only_after=NORM,
    ),
    Step("cast", ANYWHERE, ("h.float()",), lambda norm: norm.cast(torch.float32)),
    Step("cast", ANYWHERE, ("h.half()",), lambda norm: norm.cast(torch.float16)),
    Step("cast", ANYWHERE, ("h.bfloat16()",), lambda norm: norm.cast(torch.bfloat16)),
    Step("cast", ANYWHERE, ("h.to(...)", "h.type(dtype)", "h.type_as(tensor)"), WaitingNorm.cast),
    Step("", ANYWHERE, ("h.permute(...)",), WaitingNorm.permute),
    Step("", ANYWHERE, ("h.transpose(first, second)",), WaitingNorm.transpose),
    Step("", ANYWHERE, ("h.movedim(source, target)", "h.moveaxis(source, target)"), WaitingNorm.move_dim),
    Step("", ANYWHERE, ("h.contiguous()",), WaitingNorm.make_contiguous),
    Step(
        "", ANYWHERE, ("f(h)",), lambda norm, f: is_identity(f), lambda f: "" if may_be_identity(f) else None
    ),
)
# How `summary` says a name, where that is not the name itself.
WORDS = {"sum": "a residual sum", "add": "a sum before it", "cast": "casts", "gate": "a gate"}
