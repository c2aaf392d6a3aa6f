"""Recognising circular padding, which torch writes as a row of assignments to slices.

Their autograd nodes show nothing, so each is run on a meta tensor, and watched. The chain counts only if it does
just what `F.pad` itself leaves behind.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.nn import functional

from normsurgery._compat import (
    NODE_KINDS,
    TorchDispatchMode,
    output_of_node,
    saved_attribute,
    version_of,
    without_dispatch_modes,
)

MOST_COPIES = 7  # the centre, and two borders in each of three dimensions


def circular_padding(last: Any) -> tuple[tuple[Any, int], list[int], int] | None:
    """Return the edge to what was padded, the widths as `F.pad` takes them, and the version that its result has."""
    chain, shape = _chain(last), output_of_node(last, 0)[0]
    if chain is None:
        return None
    try:
        with without_dispatch_modes():
            padding = _padding_made_by(_described(chain, shape), shape)
    except (RuntimeError, ValueError, AttributeError, TypeError):
        # It is some other assignment, with a backward of its own.
        return None
    return None if padding is None else (chain[-1].next_functions[1], *padding)


def _padding_made_by(assignments: list[tuple], shape: list[int]) -> tuple[list[int], int] | None:
    """Return the widths and the version, if torch's own circular padding makes the same assignments."""
    (sizes, strides, offset), operators, _ = assignments[-1]
    # A copy's backward moves the gradient to its source's device. That of `+=` does not.
    if "_to_copy" not in operators:
        return None
    widths = []
    for inner, outer, stride in reversed(list(zip(sizes, shape, strides))):
        left = offset // stride % outer
        widths += [left, outer - inner - left]
    for count in range(1, len(shape)):
        if not any(widths[2 * count :]) and len(shape) - count in (1, 2):
            with torch.enable_grad():
                source = torch.empty(sizes, device="meta", requires_grad=True)
                padded = functional.pad(source, widths[: 2 * count], "circular")
            expected = _described(_chain(padded.grad_fn) or [], shape)
            if _without_casts(expected) == _without_casts(assignments):
                return widths[: 2 * count], version_of(padded)
    return None


def _chain(node: Any) -> list[Any] | None:
    chain: list[Node | None] = []
    while (
        NODE_KINDS.get(type(node)) == "CopySlices"
        and len(chain) < MOST_COPIES
        and len(node.next_functions) == 2
    ):
        chain.append(node)
        node = node.next_functions[0][0]
    return chain if chain and node is None else None


def _described(chain: list[Any], shape: Sequence[int]) -> list[tuple[Any, list[str], Any]]:
    """Return where each assignment writes, the operators of its backward, and which slice of the result it reads."""
    assignments = []
    for node in chain:
        with torch.no_grad(), _OperatorRecorder() as watch:
            node(torch.empty(shape, device="meta"))
        (before, _), (source, _) = node.next_functions
        read = None
        if before is not None:
            read = (
                source.next_functions[0][0] is before,
                [saved_attribute(source, n) for n in ("dim", "start", "end", "step")],
            )
        assignments.append((watch.place, watch.operators, read))
    return assignments


def _without_casts(described: list[tuple[Any, list[str], Any]]) -> list[Any]:
    return [
        (place, [name for name in operators if name != "_to_copy"], read)
        for place, operators, read in described
    ]


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.place: Any = None
        self.operators: list[str] = []

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        self.operators.append(name := operator.__name__.partition(".")[0])
        if name == "as_strided":
            self.place = args[1:]
        return args[0] if name == "_to_copy" else operator(*args, **(kwargs or {}))
