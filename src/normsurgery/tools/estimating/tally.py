"""What one pass does: the bytes that it moves, and the calls of each norm."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import is_faking, without_function_modes
from normsurgery.listeners import LISTENERS
from normsurgery.options import ComputeOptions
from normsurgery.surgery.finding import all_norms
from normsurgery.tools.estimating import cuda_limits
from normsurgery.tools.estimating.faking import users_line
from normsurgery.tools.estimating.keepers import Keepers
from normsurgery.tools.memory import Allocations, Event, dense_tensors, launches_work

_DEVICE_OF = torch.ops.prim.device.default
_TORCHS_NORMS = ("native_layer_norm", "native_group_norm")
# These read no more of their first argument than they write.
_SPARSE_READS = ("embedding.", "index.", "index_select.", "gather.")


@dataclass
class StepCount:
    kept: int = 0  # bytes, as are the next five
    peak: int = 0
    first_peak: int = 0
    all_moved: int = 0
    norms_moved: int = 0
    outside_bytes: int = 0  # of the real tensors that the step read, and that are not the model's
    trains: bool = True
    failure: str = ""  # why a GPU would refuse a step of this size
    events: list[Event] = field(default_factory=list)  # with cuDNN's workspaces
    first_events: list[Event] = field(default_factory=list)
    kept_by_layer: dict[str, int] = field(default_factory=dict)
    changed_inputs: list[bool] = field(default_factory=list)  # whether the model may change each norm's input
    calls: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by norm
    reasons: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))  # for falling back
    functional: Counter[tuple[str, str]] = field(default_factory=Counter)  # calls, by function and line

    @property
    def largest_peak(self) -> int:
        return max(self.peak, self.first_peak)


class Tally(Allocations):
    """It fills in `count`. Each kernel is taken to read its inputs once and write its outputs once."""

    def __init__(self) -> None:
        super().__init__()
        self.count, self.keepers = StepCount(events=self.events), Keepers()
        self.is_forward = True  # a checkpoint repeats calls in backward
        self._names: dict[int, str] = {}
        self._fusing: ComputeOptions | None = None
        self._open_norms = 0

    @contextlib.contextmanager
    def listening(self, model: nn.Module) -> Iterator[None]:
        for norm in all_norms(model):
            module, name = norm.module, norm.names[0]
            if not norm.is_called:
                self.keepers.norms.add(module)
            if norm.taken is not None:
                self._names[id(norm.taken.low_precision)] = name
            elif not norm.is_called:
                module.register_forward_pre_hook(functools.partial(self._enter_norm, name))
                module.register_forward_hook(self._leave_norm, always_call=True)
        LISTENERS.append(self)
        try:
            with self:
                yield
        finally:
            LISTENERS.remove(self)
        self.alive()
        self.count.peak, self.count.kept_by_layer = self.peak, self.keepers.bytes_by_kind()

    def end_forward(self) -> None:
        self.count.kept, self.is_forward = self.alive(), False
        self.keepers.end_forward(self.sizes)

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        # In backward the function modes are still on, and would see each question that we ask of a tensor.
        with without_function_modes():
            # This is most of the calls, and need not pass through the other modes.
            if operator is _DEVICE_OF:
                return args[0].device
            if operator.namespace == "prim":
                return operator(*args, **(kwargs or {}))
            return self._counted(operator, types, args, kwargs)

    def _counted(self, operator: Callable, types: Sequence[type], args: tuple, kwargs: dict | None) -> object:
        if self.is_forward:
            self.keepers.on_forward_operator()
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if launches_work(operator):
            name = operator.__name__
            cuda_limits.require_one_dtype(name, args)
            self.count.failure = self.count.failure or cuda_limits.why_too_large(name, args, result)
            if workspace := cuda_limits.workspace_bytes(name, args, result):
                self.events += [(0, workspace), (0, 0)]
            if name.startswith(_SPARSE_READS):
                args = (result, *args[1:])
            elif name.startswith(("copy_", "fill_", "zero_", "new_")) or "_like." in name:
                args = args[1:]
            self.moved(*dense_tensors((args, kwargs, result)), by_norm=name.startswith(_TORCHS_NORMS))
        return result

    def moved(self, *tensors: Tensor | None, by_norm: bool = True) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        if not self.is_forward:
            self.keepers.on_backward_reads(present, by_norm)
        size = sum(map(_distinct_bytes, present))
        self.count.all_moved += size
        self.count.norms_moved += size * by_norm

    def fusing(self, options: ComputeOptions) -> None:
        self._fusing = options

    def called(self, options: ComputeOptions, obstacle: str) -> None:
        if self.is_forward and (name := self._names.get(id(options))) is not None:
            self.count.calls[name]["on_kernels"] += not obstacle
            self.count.calls[name]["fused"] += not obstacle and self._fusing is options
            if obstacle:
                self.count.calls[name]["fell_back"] += 1
                self.count.reasons[name][obstacle] = None
        self._fusing = None

    def on_torchs_norm(self, function: str) -> None:
        # Our own small calls of torch's norm run outside the fake mode.
        if self.is_forward and not self._open_norms and is_faking():
            line = users_line()
            self.count.functional[function, f"{line.filename}:{line.lineno}"] += 1

    def _enter_norm(self, name: str, *call: object) -> None:
        self._open_norms += 1
        self.count.calls[name]["all"] += self.is_forward

    def _leave_norm(self, *call: object) -> None:
        self._open_norms -= 1


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension counts once."""
    return tensor.element_size() * math.prod(n for n, stride in zip(tensor.shape, tensor.stride()) if stride)
