"""The memory that an optimizer needs, from one of its steps on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from normsurgery import _compat
from normsurgery.tools.memory import Allocations

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer | Sequence[torch.optim.Optimizer]]


class OptimizerBytes(NamedTuple):
    name: str | None
    state: int
    temporary: int  # the most that its step holds beside the state


def count_optimizer(factory: OptimizerFactory | None, trained: list[nn.Parameter]) -> OptimizerBytes:
    """Call it under a fake mode, with fake parameters."""
    if factory is None or not trained:
        return OptimizerBytes(None, 0, 0)
    with _AnyNumber():
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)
        try:
            with Allocations() as allocations:
                made = factory(trained)
                optimizers = list(made) if isinstance(made, Sequence) else [made]
                for optimizer in optimizers:
                    _as_on_cuda(optimizer).step()
        except Exception as error:
            raise ValueError(
                f"the optimizer cannot be counted: {error}\nPass optimizer=None, and take its state off the budget."
            ) from error
    state, names = allocations.alive(), dict.fromkeys(type(optimizer).__name__ for optimizer in optimizers)
    return OptimizerBytes(" and ".join(names), state, allocations.peak - state)


def _as_on_cuda(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """There torch's optimizers update all parameters at once by default, with temporary tensors for them all."""
    for group in optimizer.param_groups:
        if (
            all(parameter.grad is None and parameter.requires_grad for parameter in group["params"])
            and group["params"]
        ):
            raise ValueError("it must be made from the parameters that it is given, or from the model's.")
        is_left_to_torch = group.get("foreach", False) is None and group.get("fused") is None
        # Adafactor exists to save memory, so torch leaves it to go one parameter at a time.
        if is_left_to_torch and not isinstance(optimizer, torch.optim.Adafactor):
            group["foreach"] = True
    return optimizer


class _AnyNumber(_compat.TorchDispatchMode):
    """An optimizer reads numbers, such as its count of steps, but they decide nothing that it allocates."""

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        try:
            return operator(*args, **(kwargs or {}))
        except _compat.NEEDS_VALUES:
            return 1.0
