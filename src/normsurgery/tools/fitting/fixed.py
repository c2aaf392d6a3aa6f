"""The memory of a job that no size and no method changes."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from normsurgery import _compat
from normsurgery.tools.estimating.counting import weight_bytes
from normsurgery.tools.estimating.optimizers import OptimizerBytes


@dataclass(frozen=True)
class Job:
    """How the steps are run. docs/counting-memory.md describes each field."""

    micro_batches: int = 1
    weight_copies: int = 0
    shards: int = 1

    def __post_init__(self) -> None:
        for name, least in (("micro_batches", 1), ("weight_copies", 0), ("shards", 1)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
                raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
            object.__setattr__(self, name, int(value))

    @property
    def keeps_gradients(self) -> bool:
        """Return whether the gradients' memory is taken throughout a step."""
        return self.micro_batches > 1 or self.shards > 1


@dataclass(frozen=True)
class FixedBytes:
    """Each is one device's share."""

    weights: int  # parameters and buffers
    gradients: int
    optimizer_state: int
    optimizer_temporary: int
    weight_copies: int = 0
    gathered: int = 0  # the whole weights and gradients that FSDP holds at one time

    @property
    def resident(self) -> int:
        return self.weights + self.optimizer_state + self.weight_copies + self.gathered

    @property
    def in_optimizer_step(self) -> int:
        return self.gradients + self.optimizer_temporary


def fixed_bytes(model: nn.Module, job: Job, optimizer: OptimizerBytes, trains: bool) -> FixedBytes:
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    units = [*_units(model)] if job.shards > 1 else []
    sharded = sum({id(p): p.nbytes for unit in units for p in unit.parameters()}.values())
    whole = weight_bytes(model) - sharded
    # A unit is gathered while the one before it runs, and its gradient is whole until it is scattered.
    largest = sorted((sum(p.nbytes for p in unit.parameters()) for unit in units), reverse=True)[:2]
    gradients = [sum(p.nbytes for p in unit.parameters() if p.requires_grad) for unit in units]
    whole_gradients = max(trained - sum(gradients), 0) + max(gradients, default=0)
    return FixedBytes(
        weights=whole + sharded // job.shards,
        gradients=trained * trains // job.shards,
        optimizer_state=optimizer.state // job.shards,
        optimizer_temporary=optimizer.temporary // job.shards,
        weight_copies=trained * job.weight_copies // job.shards,
        gathered=sum(largest) + whole_gradients * trains if job.shards > 1 else 0,
    )


def _units(module: nn.Module, is_marked: bool | None = None) -> Iterator[nn.Module]:
    """Yield what FSDP would wrap: the modules that are marked for Composer, or else the items of each list."""
    if is_marked is None:
        is_marked = any(map(_compat.is_marked_for_fsdp, module.modules()))
    if is_marked and _compat.is_marked_for_fsdp(module):
        yield module
    elif not is_marked and isinstance(module, nn.ModuleList | nn.Sequential):
        yield from module.children()
    else:
        for child in module.children():
            yield from _units(child, is_marked)
