"""Measuring every norm at once, from hooks, so that the number of passes does not depend on how many there are.

A norm's effect downstream is estimated to first order from the error δ of its 16-bit output. With
g = ∂loss/∂output, the loss moves by about √Σ(gδ)². If the weights take a small random step and g changes
by h per unit step, the model's gradient moves by about √Σ(hδ)². Both sums run over a sample of elements.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import outside_function_modes, without_dispatch_modes
from normsurgery.spec.activations import ACTIVATIONS
from normsurgery.surgery.recognition.description import NormSpec, row_shape
from normsurgery.surgery.report import NormEntry
from normsurgery.surgery.swap import adapted
from normsurgery.tools.auditing.passes import NUDGE

SAMPLE = 1 << 15


@dataclass
class _Call:
    index: Tensor
    weight: float  # elements that each sampled one stands for
    error: Tensor
    gradients: list[Tensor] = field(default_factory=list)  # in the reference pass, then in the nudged one


class MeasuredNorm:
    def __init__(self, entry: NormEntry, module: Any) -> None:
        """Make it while `module` is swapped. The twin stays so, and shares its parameters."""
        self.entry, self.module, self.twin = entry, module, copy.copy(module)
        self.twin.low_precision = dataclasses.replace(
            module.low_precision, recompute_output=False, output_dtype="autocast"
        )
        self.calls: list[_Call] = []
        self.low, self.high, self.mean_over_spread = math.inf, -math.inf, 0.0
        self.squared_error = self.squared_output = 0.0
        self.bytes_saved = self.replayed = 0
        self.spec = adapted.spec_of(module) or NormSpec(entry.kind, 0.0)

    @property
    def output_error(self) -> float:
        return math.sqrt(self.squared_error / self.squared_output) if self.squared_output else 0.0

    def effects(self) -> tuple[float, float]:
        """Return the expected size of the change in the loss, and in the model's gradient."""
        on_loss = on_gradient = 0.0
        for call in (call for call in self.calls if len(call.gradients) == 2):
            gradient, nudged = call.gradients
            on_loss += call.weight * float((gradient * call.error).square().sum())
            on_gradient += call.weight * float(((nudged - gradient) / NUDGE * call.error).square().sum())
        return math.sqrt(on_loss), math.sqrt(on_gradient)

    def in_reference(self, inputs: list[Tensor], y: Tensor, dtype: torch.dtype) -> None:
        with torch.no_grad(), outside_function_modes():
            with torch.autocast(y.device.type, dtype):
                error = self.twin.forward(*inputs).float() - y
            self.squared_error += float(error.square().sum())
            self.squared_output += float(y.square().sum())
            self._note_input(inputs[0].float())
            index = torch.arange(y.numel(), device=y.device)
            if y.numel() > SAMPLE:
                index = torch.randint(
                    y.numel(), (SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu"
                ).to(y.device)
            self.calls.append(_Call(index, y.numel() / len(index), error.take(index).double()))
        _sample_gradient(y, self.calls[-1])

    def in_nudged(self, inputs: list[Tensor], y: Tensor, dtype: torch.dtype) -> None:
        # Routing may differ between the passes, as in a mixture of experts.
        if self.replayed < len(self.calls) and y.numel() > int(self.calls[self.replayed].index.max()):
            _sample_gradient(y, self.calls[self.replayed])
        self.replayed += 1

    def in_stock(self, inputs: list[Tensor], y: Tensor, dtype: torch.dtype) -> None:
        self.bytes_saved += _kept_bytes(self.module.forward, inputs) - _kept_bytes(self.twin.forward, inputs)
        if self.entry.status == "fused" and not self.spec.then and y.requires_grad:
            # A product with the scale would keep its input, and so would the activation.
            self.bytes_saved += y.nbytes * sum(
                step in ("scale", *ACTIVATIONS) for step in self.entry.fused_with
            )

    def _note_input(self, x: Tensor) -> None:
        self.low, self.high = min(self.low, float(x.min())), max(self.high, float(x.max()))
        if self.spec.kind == "groupnorm":
            rows = x.reshape(len(x) * getattr(self.module, "num_groups", self.spec.num_groups), -1)
        else:
            row = getattr(self.module, "normalized_shape", None) or row_shape(self.spec) or (0,)
            rows = (x.movedim(1, -1) if self.spec.channels_first else x).flatten(-len(row))
        spread, mean = torch.std_mean(rows, -1, correction=0)
        self.mean_over_spread = max(
            self.mean_over_spread, float(torch.where(spread > 0, mean.abs() / spread, 0).max())
        )


@contextlib.contextmanager
def measuring(
    norms: Sequence[MeasuredNorm], observe: Callable[..., None], dtype: torch.dtype
) -> Iterator[None]:
    """Inside, each call of a norm goes to `observe`, one of the `in_*` methods."""

    def hook(norm: MeasuredNorm, module: nn.Module, args: tuple, kwargs: dict, y: object) -> None:
        inputs = [value for value in (*args, *kwargs.values()) if value is not None]
        if (
            0 < len(inputs) <= 1 + (norm.spec.gate_activation is not None)
            and isinstance(y, Tensor)
            and y.numel()
        ):
            with without_dispatch_modes():  # what is measured here is no memory of the model's
                observe(norm, inputs, y, dtype)

    with contextlib.ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(
                norm.module.register_forward_hook(
                    functools.partial(hook, norm), with_kwargs=True, prepend=True
                )
            )
        yield


def _sample_gradient(y: Tensor, call: _Call) -> None:
    if y.requires_grad:
        y.register_hook(lambda gradient: call.gradients.append(gradient.take(call.index).double()))


def _kept_bytes(forward: Callable[..., Tensor], inputs: list[Tensor]) -> int:
    kept = {}

    def note(tensor: Tensor) -> None:
        # A view into a larger buffer is charged for its own part only.
        storage = tensor.untyped_storage()
        kept[storage] = 0 if isinstance(tensor, nn.Parameter) else min(tensor.nbytes, storage.nbytes())

    with torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed):
        forward(*inputs)
    return sum(kept.values())
