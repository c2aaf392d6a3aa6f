"""One norm on one input: the unit that `bench`, `inspect` and `check` work on."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from normsurgery.core.arguments import checked
from normsurgery.dispatch import dispatch
from normsurgery.options import compute_options
from normsurgery.spec import Call, Inputs, Outputs, Parameters, Spec, operators
from normsurgery.spec.geometry import CHANNELS_LAST
from normsurgery.tools.arguments import dtype_name

# What a norm's function returns: the output, and with a residual also the sum.
Returned = Tensor | tuple[Tensor, Tensor]

# (channels, side) of Stable Diffusion's GroupNorms at 512 px, all with 32 groups.
UNET_SHAPES = (
    *((channels, 64) for channels in (320, 640, 960)),
    *((channels, 32) for channels in (320, 640, 960, 1280, 1920)),
    *((channels, 16) for channels in (640, 1280, 1920, 2560)),
    *((channels, 8) for channels in (1280, 2560)),
)
VAE_SHAPES = ((128, 512), (256, 512), (128, 256), (256, 256), (512, 256), (256, 128), (512, 128), (512, 64))
ROW_WIDTHS = (96, 320, 768, 1024, 1280, 2048, 4096, 8192, 16384)
NEGATIVE_SLOPE = 0.2
_GRADIENT_NAMES = {"x": "dx", "weight": "dW", "bias": "dB"} | {
    name: f"d{name}" for name in ("scale", "shift", "residual", "gate", "add")
}


class _Plain(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    dy: Tensor


class Tensors(_Plain):
    scale = shift = residual = of_sum = gate = add = None

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.x, self.residual, self.scale, self.shift, self.gate, self.add)

    @property
    def parameters(self) -> Parameters:
        return Parameters(self.weight, self.bias)

    def named_leaves(self) -> dict[str, Tensor]:
        """Return the leaves by the name of each one's gradient."""
        named = [(name, getattr(self, field)) for field, name in _GRADIENT_NAMES.items()]
        return {name: t for name, t in named if t is not None and t.requires_grad}

    def leaves(self) -> list[Tensor]:
        return list(self.named_leaves().values())

    def to(self, dtype: torch.dtype) -> Tensors:
        """Return copies that are leaves of their own."""
        return self.map(lambda t: t.detach().to(dtype).requires_grad_(t.requires_grad))

    def map(self, change: Callable[[Tensor], Tensor]) -> Tensors:
        changed: list[Any] = [t if t is None else change(t) for t in self]
        return type(self)(*changed)


_FUSED_FIELDS = (*Tensors._fields, "scale", "shift", "residual", "of_sum", "gate", "add")


class FusedTensors(collections.namedtuple("_Fused", _FUSED_FIELDS), Tensors):  # type: ignore[misc]
    """With what surrounds the norm. `of_sum` is the gradient of the residual sum."""


@dataclass(frozen=True)
class Workload:
    kind: str  # "groupnorm", "layernorm" or "rmsnorm"
    shape: tuple[int, ...]
    groups: int = 32
    activation: str | None = None
    channels_last: bool = False
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    row_dims: int = 1
    eps: float = 1e-5
    affine: bool = True
    modulated: bool = False  # with `scale` and `shift`
    residual: bool = False
    channels_first: bool = False
    per_token: bool = False  # `scale` and `shift` have the input's shape
    gate: str | None = None  # its activation
    gate_first: bool = False
    row_groups: bool = False  # the parameters vary along dimension -2 too
    added: bool = False  # with a GroupNorm's `add`

    def __post_init__(self) -> None:
        if self.per_token and not self.modulated:
            raise ValueError("per_token describes a scale and a shift, so it needs `modulated`.")
        if self.kind == "groupnorm" and (self.residual or self.channels_first):
            raise ValueError("a residual and channels-first are for a layernorm or an rmsnorm.")
        if self.added and self.kind != "groupnorm":
            raise ValueError("a value for each sample and channel is added only to a groupnorm's input.")
        if (self.per_token or self.gate or self.row_groups) and (self.by_channel or len(self.shape) < 3):
            raise ValueError(
                "a gate, groups and a scale for every token need a row norm with three dimensions."
            )
        if self.channels_last and not (self.by_channel and len(self.shape) in CHANNELS_LAST):
            raise ValueError(
                "channels-last needs a groupnorm or a channels-first norm, with a 4-D or 5-D shape."
            )
        if (self.modulated or self.channels_first) and len(self.shape) <= self.row_dims:
            raise ValueError(f"this needs a shape that begins with the samples, not {self.shape}.")
        if self.kind == "groupnorm" and len(self.shape) < 2:
            raise ValueError(f"groupnorm needs a shape (N, C, ...), not {self.shape}.")

    def __str__(self) -> str:
        prefix = ("channel " if self.channels_first else "") + ("grouped " if self.row_groups else "")
        steps = {
            "residual": self.residual,
            "add": self.added,
            f"{self.gate}-gate": self.gate and self.gate_first,
            prefix + self.kind: True,
            f"gate-{self.gate}": self.gate and not self.gate_first,
            "token-scale-shift" if self.per_token else "scale-shift": self.modulated,
            str(self.activation): self.activation,
        }
        notes = {
            "no-affine": not self.affine,
            "channels-last": self.channels_last,
            str(dtype_name(self.dtype)): self.dtype != torch.bfloat16,
            "autocast": self.autocast,
        }
        name = "+".join(step for step, is_present in steps.items() if is_present)
        return " ".join([name, "x".join(map(str, self.shape)), *(note for note in notes if notes[note])])

    def but(self, **changes: Any) -> Workload:
        return dataclasses.replace(self, **changes)

    @property
    def out_dtype(self) -> torch.dtype:
        return self.autocast or self.dtype

    @property
    def by_channel(self) -> bool:
        return self.kind == "groupnorm" or self.channels_first

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        return self.shape[1:2] if self.by_channel else self.shape[-self.row_dims - self.row_groups :]

    @property
    def is_plain(self) -> bool:
        has_steps = self.modulated or self.residual or self.gate or self.added
        return not (has_steps or self.channels_first or self.row_groups)

    def floor_bytes(self, backward: bool = True) -> int:
        """Read x and write y; then read x and dy, and write dx. A residual adds itself, the sum, and its gradient."""
        wide, both = self.dtype.itemsize, self.dtype.itemsize + self.out_dtype.itemsize
        moved = both + 2 * wide * self.residual + (both + wide + wide * self.residual) * backward
        # A gate, or a scale for every token, is read in both passes and has a gradient. Such a shift is read once.
        gates, shifts = bool(self.gate) + self.per_token, self.per_token
        moved += self.out_dtype.itemsize * (gates * (1 + 2 * backward) + shifts)
        return math.prod(self.shape) * moved

    def empty_tensors(self, device: torch.device | str) -> Tensors:
        layout = CHANNELS_LAST[len(self.shape)] if self.channels_last else torch.contiguous_format

        def activation(dtype: torch.dtype, is_leaf: bool = False) -> Tensor:
            return torch.empty(
                self.shape, dtype=dtype, device=device, memory_format=layout, requires_grad=is_leaf
            )

        def parameter(is_present: bool, dtype: torch.dtype, *samples: int) -> Tensor | None:
            size = (*samples, *self.parameter_shape)
            return torch.empty(size, dtype=dtype, device=device, requires_grad=True) if is_present else None

        def sliced() -> Tensor:
            """Return half of a projection, as models have it."""
            leading, width = self.shape[: -len(self.parameter_shape)], math.prod(self.parameter_shape)
            projection = torch.empty(*leading, 2 * width, dtype=self.out_dtype, device=device)
            return projection[..., width:].view(self.shape).requires_grad_()

        weight, bias = (
            parameter(self.affine and has, self.weight_dtype) for has in (True, self.kind != "rmsnorm")
        )
        plain = activation(self.dtype, True), weight, bias, activation(self.out_dtype)
        if self.is_plain:
            return Tensors(*plain)
        modulation = [
            sliced() if self.per_token else parameter(self.modulated, self.out_dtype, self.shape[0])
            for _ in range(2)
        ]
        summed = (activation(self.dtype, is_leaf) if self.residual else None for is_leaf in (True, False))
        add_shape = (*self.shape[:2], *[1] * (len(self.shape) - 2))
        add = (
            torch.empty(add_shape, dtype=self.dtype, device=device, requires_grad=True)
            if self.added
            else None
        )
        return FusedTensors(*plain, *modulation, *summed, sliced() if self.gate else None, add)  # type: ignore[call-arg]

    def random_tensors(
        self, device: torch.device | str, mean: float = 0.5, std: float = 1.0, seed: int = 0
    ) -> Tensors:
        """Parameters are random too: ones and zeros hide faults."""
        tensors, generator = self.empty_tensors(device), torch.Generator(device).manual_seed(seed)
        for tensor, moments in zip(tensors, ((mean, std), *[(0, 1)] * 9)):
            if tensor is not None:
                values = torch.empty(tensor.shape, device=device).normal_(*moments, generator=generator)
                tensor.detach().copy_(values)
        return tensors

    def call(self) -> Call:
        over = self.groups if self.kind == "groupnorm" else self.parameter_shape[self.row_groups :]
        call = Call(self.kind, over, self.eps, self.activation, False, NEGATIVE_SLOPE, self.channels_first)
        if self.gate is None and not self.row_groups:
            return call
        groups = self.shape[-2] if self.row_groups else 1
        return call._replace(
            gate_activation=self.gate or "silu", gate_first=self.gate_first, row_groups=groups
        )

    def spec(self, tensors: Tensors, **options: Any) -> Spec:
        with self._autocasting(tensors):
            return checked(
                self.call(),
                Inputs(tensors.x, tensors.residual, gate=tensors.gate, add=tensors.add),
                tensors.parameters,
                compute_options(options),
            )

    def ours(self, tensors: Tensors, **options: object) -> Any:
        """Return the output; with a residual, it and the sum."""
        with self._autocasting(tensors):
            return as_returned(
                dispatch(self.call(), tensors.inputs, tensors.parameters, compute_options(options))
            )

    def _autocasting(self, tensors: Tensors) -> contextlib.AbstractContextManager:
        return (
            torch.autocast(tensors.x.device.type, self.autocast)
            if self.autocast
            else contextlib.nullcontext()
        )

    def stock(self, tensors: Tensors) -> Any:
        return as_returned(
            operators.unfused(self.call(), tensors.inputs, tensors.parameters, operators.stock)
        )


class Consumer(torch.autograd.Function):
    """Keeps its input for backward, as a convolution does, and does no work of its own."""

    @staticmethod
    def forward(ctx: FunctionCtx, y: Tensor) -> Tensor:
        ctx.save_for_backward(y)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        ctx.saved_tensors  # noqa: B018
        return dy


def kept_by(result: Tensor) -> tuple:
    """Return what the Function that made `result` has for backward. An output that was not kept is rebuilt."""
    return result.grad_fn.saved_tensors  # type: ignore[union-attr]


def as_returned(outputs: Outputs) -> Returned:
    """Return the output as the functions do: with a residual, together with the sum."""
    return outputs.y if outputs.total is None else (outputs.y, outputs.total)


def output_of(result: Returned) -> Tensor:
    """Return the output without the residual sum."""
    return result[0] if isinstance(result, tuple) else result


def with_gradients(result: object, tensors: Tensors) -> list[Tensor]:
    """Return y, and then the gradient of each leaf."""
    outputs = result if isinstance(result, tuple) else (result,)
    given: Any = tensors.dy, tensors.of_sum
    gradients = [gradient.to(output.dtype) for output, gradient in zip(outputs, given)]
    return [outputs[0].detach(), *torch.autograd.grad(outputs, tensors.leaves(), gradients)]
