"""What a parent's next call will fuse with each norm, for `summary`."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from normsurgery.modules import LowPrecision
from normsurgery.surgery import adapters
from normsurgery.surgery.activations import activation_of, is_observed, is_sigmoid, why_unfusible
from normsurgery.surgery.fusion import Fusion, survey_of
from normsurgery.surgery.fusion.pending import obstacle
from normsurgery.surgery.fusion.rewrite import Chain, Step

_WORDS = {
    "sum": "a residual sum",
    "scale": "scale",
    "gain": "scale",
    "shift": "shift",
    "widen": "casts",
    "cast": "casts",
}
_SETTINGS = (ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List)


class Outcome(NamedTuple):
    fused: tuple[str, ...]  # empty if something stands in the way
    obstacle: str


def outcomes(parent: nn.Module, fusion: Fusion) -> Iterator[tuple[nn.Module, Outcome]]:
    """For each site that the parent's settings can reach, and each taken norm that it may call there."""
    callees = survey_of(parent).callees if fusion.sites else {}
    for site in fusion.sites:
        if all(_may_come_out(test, holds, parent) for test, holds in site.conditions):
            path = next(step.path for step in site.steps if step.name == "norm")
            for index, norm in enumerate(callees.get(path, ())):
                if isinstance(norm, LowPrecision):
                    yield norm, _outcome(site, norm, callees, index)  # type: ignore[misc]


def _outcome(site: Chain, norm: Any, callees: dict[Any, list[Any]], index: int) -> Outcome:
    spec, words = adapters.spec_of(norm), []
    if problem := obstacle(norm) or ("other modules come between" if spec is not None and spec.then else ""):
        return Outcome((), problem)
    for step in site.steps:
        # The modules whose `forward` the step lies in.
        above = [each for end in range(1, len(step.path)) for each in callees.get(step.path[:end], ())]
        if any(isinstance(module, nn.Module) and is_observed(module) for module in above):
            return Outcome((), "what follows it has hooks or is wrapped")
        if step.name == "activation":
            candidates = callees.get(step.path) or [None]
            name, problem = _activation(step, candidates[min(index, len(candidates) - 1)], norm)
            if problem:
                return Outcome((), problem)
            words.append(name)
        elif step.name in _WORDS:
            words.append(_WORDS[step.name])
    return Outcome(tuple(dict.fromkeys(words)), "")


def _activation(step: Step, callee: Any, norm: Any) -> tuple[str, str]:
    found: Any = None
    if isinstance(step.detail, str):
        found = (step.detail, 0.0, True) if not step.path or is_sigmoid(callee) else None
    else:
        call, must_be_in_place = step.detail or (None, False)
        keywords = {}
        for keyword in call.keywords if call else ():
            with contextlib.suppress(ValueError):  # not a constant
                keywords[keyword.arg] = ast.literal_eval(keyword.value)
        arguments = (
            tuple(node.value for node in call.args[1:] if isinstance(node, ast.Constant)) if call else ()
        )
        found = activation_of(callee, arguments, keywords)
        found = None if found and must_be_in_place and not found[2] else found
    return found[0] if found else "", why_unfusible(callee, found, norm.low_precision)


def _may_come_out(test: ast.expr, holds: bool, parent: nn.Module) -> bool:
    """Only a test of the parent's own attributes can be ruled out."""
    parts = [node for node in ast.walk(test) if isinstance(node, ast.expr)]
    if all(isinstance(node, _SETTINGS) or getattr(node, "id", None) == "self" for node in parts):
        with contextlib.suppress(Exception):  # the model's own properties may raise anything
            return bool(eval(compile(ast.Expression(test), "<summary>", "eval"), {"self": parent})) == holds
    return True
