"""Markers for torch.compile that do not import Dynamo, which takes seconds and imports Triton."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function", bound=Callable)


def constant_while_compiling(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`: Dynamo calls it while tracing, with no graph break."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def eager_unless_inlined(function: Function) -> Function:
    """Dynamo may trace it as part of a caller, but never compiles it or its callees on their own.

    It would try when a compiled function calls `backward()`, or after a graph break. Unlike
    `torch.compiler.disable`, this adds nothing to a call.
    """
    frames = torch._C._dynamo.eval_frame
    with contextlib.suppress(AttributeError):  # it is private, and a later torch may drop it
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
