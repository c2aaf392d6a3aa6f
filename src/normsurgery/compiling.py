"""A marker for torch.compile that does not import Dynamo, which takes seconds and imports Triton."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable)


def constant_while_compiling(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`: Dynamo calls it while tracing, with no graph break."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
