"""Running a norm and the steps around it as one kernel, in the `forward` of any parent.

The parent does the fusing, so the norm and the activation still compute what they did when anything else
calls them. It decides on every call, so hooks or modules added after surgery are respected.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from normsurgery._released import fusing as fusing
from normsurgery.patches import is_forward_of
from normsurgery.surgery.fusion.rewrite import Chain, Program, rewrite
from normsurgery.surgery.fusion.survey import Role, Roles, Survey, has_norms, holds_norms


class Fusion(NamedTuple):
    forward: Callable | None  # computes what the class's does; None if there is nothing to fuse
    sites: tuple[Chain, ...]


_NOTHING = Fusion(None, ())


def survey_of(parent: nn.Module) -> Survey:
    forward = type(parent).forward
    return Survey(parent, None if is_forward_of(forward, nn.Sequential) else forward)


def fusion_of(parent: nn.Module) -> Fusion:
    """Equal blocks share one."""
    forward = type(parent).forward
    if not (isinstance(forward, FunctionType) and holds_norms(parent)):
        return _NOTHING
    roles = survey_of(parent).roles
    return _fusion(forward, roles) if has_norms(roles) else _NOTHING


@functools.cache
def _fusion(forward: Callable, roles: Roles) -> Fusion:
    if not is_forward_of(forward, nn.Sequential):
        function, sites = rewrite(forward, roles)
        return Fusion(function, tuple(dict.fromkeys(sites)))
    program = Program(set())
    program.called(Role("sequence", inner=roles), (), (), frozenset())
    start = program.start

    def in_sequence(self: Any, input: Any) -> Any:
        run = start()
        return run.finish(run.sequence(self, input))

    return Fusion(in_sequence, tuple(program.sites)) if program.sites else _NOTHING
