"""One norm on one input: the unit that `bench`, `inspect` and `check` work on."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normsurgery.core import operators
from normsurgery.core.arguments import checked
from normsurgery.dispatch import dispatch
from normsurgery.options import compute_options
from normsurgery.spec import Call, Operands, Spec
from normsurgery.spec.geometry import CHANNELS_LAST

# (channels, side) of Stable Diffusion's GroupNorms at 512 px, all with 32 groups.
UNET_SHAPES = (
    *((channels, 64) for channels in (320, 640, 960)),
    *((channels, 32) for channels in (320, 640, 960, 1280, 1920)),
    *((channels, 16) for channels in (640, 1280, 1920, 2560)),
    *((channels, 8) for channels in (1280, 2560)),
)
VAE_SHAPES = ((128, 512), (256, 512), (128, 256), (256, 256), (512, 256), (256, 128), (512, 128), (512, 64))
ROW_WIDTHS = (96, 320, 768, 1024, 1280, 2048, 4096, 8192, 16384)


class Tensors(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    dy: Tensor

    @property
    def operands(self) -> Operands:
        return Operands(*self[:3])

    def leaves(self) -> list[Tensor]:
        return [t for t in self[:3] if t is not None and t.requires_grad]

    def to(self, dtype: torch.dtype) -> Tensors:
        """Copies that are leaves of their own."""
        copies = (t if t is None else t.detach().to(dtype).requires_grad_(t.requires_grad) for t in self)
        return Tensors(*copies)  # type: ignore[arg-type]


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

    def __post_init__(self) -> None:
        if self.channels_last and (self.kind != "groupnorm" or len(self.shape) not in CHANNELS_LAST):
            raise ValueError("channels-last needs a groupnorm with a 4-D or 5-D shape.")
        if self.activation and self.kind != "groupnorm":
            raise ValueError("only a groupnorm fuses an activation.")
        if self.kind == "groupnorm" and len(self.shape) < 2:
            raise ValueError(f"groupnorm needs a shape (N, C, ...), not {self.shape}.")

    def __str__(self) -> str:
        parts = [
            self.kind + (f"+{self.activation}" if self.activation else ""),
            "x".join(map(str, self.shape)),
        ]
        parts += ["channels-last"] * self.channels_last + [dtype_name(self.dtype)] * (
            self.dtype != torch.bfloat16
        )
        return " ".join(parts + ["autocast"] * (self.autocast is not None))

    def but(self, **changes: Any) -> Workload:
        return dataclasses.replace(self, **changes)

    @property
    def out_dtype(self) -> torch.dtype:
        return self.autocast or self.dtype

    def floor_bytes(self, backward: bool = True) -> int:
        """Read x and write y; then read x and dy, and write dx."""
        forward = self.dtype.itemsize + self.out_dtype.itemsize
        return math.prod(self.shape) * (2 * forward + self.dtype.itemsize if backward else forward)

    def empty_tensors(self, device: torch.device | str) -> Tensors:
        layout = CHANNELS_LAST[len(self.shape)] if self.channels_last else torch.contiguous_format
        x, dy = (
            torch.empty(self.shape, dtype=d, device=device, memory_format=layout)
            for d in (self.dtype, self.out_dtype)
        )
        size = self.shape[1:2] if self.kind == "groupnorm" else self.shape[-self.row_dims :]
        weight, bias = (
            torch.empty(size, dtype=self.weight_dtype, device=device, requires_grad=True) for _ in "wb"
        )
        return Tensors(x.requires_grad_(), weight, None if self.kind == "rmsnorm" else bias, dy)

    def random_tensors(
        self, device: torch.device | str, mean: float = 0.5, std: float = 1.0, seed: int = 0
    ) -> Tensors:
        """Parameters are random too: ones and zeros hide faults."""
        tensors, generator = self.empty_tensors(device), torch.Generator(device).manual_seed(seed)
        for tensor, moments in zip(tensors, ((mean, std), (0, 1), (0, 1), (0, 1))):
            if tensor is not None:
                values = torch.empty(tensor.shape, device=device).normal_(*moments, generator=generator)
                tensor.detach().copy_(values)
        return tensors

    def call(self) -> Call:
        over = self.groups if self.kind == "groupnorm" else self.shape[-self.row_dims :]
        return Call(self.kind, over, self.eps, self.activation)

    def spec(self, tensors: Tensors, **options: Any) -> Spec:
        with (
            torch.autocast(tensors.x.device.type, self.autocast)
            if self.autocast
            else contextlib.nullcontext()
        ):
            return checked(self.call(), tensors.operands, compute_options(options))

    def ours(self, tensors: Tensors, **options: Any) -> Tensor:
        if self.autocast is None:
            return dispatch(self.call(), tensors.operands, compute_options(options))
        with torch.autocast(tensors.x.device.type, self.autocast):
            return dispatch(self.call(), tensors.operands, compute_options(options))

    def stock(self, tensors: Tensors) -> Tensor:
        return operators.stock(self.call(), tensors.operands)


class Consumer(torch.autograd.Function):
    """Keeps its input for backward, as a convolution does, and does no work of its own."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.save_for_backward(y)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        ctx.saved_tensors  # noqa: B018
        return dy


def kept_by(result: Tensor) -> tuple:
    """What the Function that made `result` has for backward. An output that was not kept is rebuilt."""
    return result.grad_fn.saved_tensors  # type: ignore[union-attr]


def with_gradients(y: Tensor, tensors: Tensors) -> list[Tensor]:
    """y, then the gradient of each leaf."""
    return [y.detach(), *torch.autograd.grad(y, tensors.leaves(), tensors.dy.to(y.dtype))]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
