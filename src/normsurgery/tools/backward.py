"""A backward pass that leaves the user's own tensors without gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node


def backward_into(loss: Tensor, gets_gradient: Callable[[Tensor], bool]) -> None:
    """Reentrant checkpoints refuse `torch.autograd.grad`, so the other leaves are shut off by hooks."""
    with contextlib.ExitStack() as hooks:
        for node in _leaf_nodes(loss):
            if not gets_gradient(node.variable):
                hooks.enter_context(node.register_prehook(lambda gradients: (None,)))
        # From an edge, as a tensor would hand the call to a function mode, which turns itself off inside.
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones_like(loss)])


def _leaf_nodes(loss: Tensor) -> list[Any]:
    pending: list[Node | None] = [loss.grad_fn]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node for node in seen if hasattr(node, "variable")]
