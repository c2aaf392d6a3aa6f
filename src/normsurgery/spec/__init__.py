"""The records that travel through the library: what one call of a norm computes, and its tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normsurgery.spec.geometry import CHANNELS_LAST, Geometry

KINDS = ("groupnorm", "layernorm", "rmsnorm")


class Call(NamedTuple):
    """What the caller asked for, in the terms of `torch.nn.functional`. Nothing in it has been checked."""

    kind: str
    over: Any  # num_groups, or normalized_shape
    eps: Any
    activation: str | None = None
    unit_offset: bool = False  # scale by 1 + weight


class Operands(NamedTuple):
    """A value for each tensor of a call: the tensor, its gradient, or whether that gradient is wanted.

    An absent one is None. So is `x` in backward, where a `Saved` stands for it.
    """

    x: Any
    weight: Any = None
    bias: Any = None


class Spec(NamedTuple):
    """A checked `Call` on one input. Backward takes shape and layout from here, never from a saved tensor."""

    kind: str
    size: int  # the number of groups, or of trailing dimensions that make a row
    eps: float
    activation: str | None
    unit_offset: bool
    in_dtype: torch.dtype
    out_dtype: torch.dtype
    keep: str  # for backward: one of `formats.FORMATS`
    scale_rounding: str
    scale_dtype: torch.dtype
    shape: Sequence[int]
    channels_last: bool

    @property
    def itemsize(self) -> int:
        """Of the narrower of input and output, which decides how many elements fill 128 bits."""
        return min(self.in_dtype.itemsize, self.out_dtype.itemsize)

    @property
    def layout(self) -> torch.memory_format:
        """That the norm works in, and gives its output and input gradient."""
        return CHANNELS_LAST[len(self.shape)] if self.channels_last else torch.contiguous_format

    @property
    def geometry(self) -> Geometry:
        shape = self.shape
        if self.kind != "groupnorm":
            return Geometry(1, math.prod(shape[: -self.size]), math.prod(shape[-self.size :]), False)
        length = math.prod(shape[2:])
        return Geometry(shape[0], shape[1], length, self.channels_last or length == 1)

    @property
    def statistics(self) -> int:
        """How many rows or groups there are."""
        return self.shape[0] * self.size if self.kind == "groupnorm" else math.prod(self.shape[: -self.size])

    @property
    def parameter_shape(self) -> Sequence[int]:
        return self.shape[1:2] if self.kind == "groupnorm" else self.shape[-self.size :]


class Saved(NamedTuple):
    """The normalised value, in the form that backward reads it."""

    values: Tensor  # in the input's shape and layout
    scales: (
        Tensor | None
    )  # one per block of 8-bit codes: (samples, lines, blocks), the last two swapped if interleaved
    mean: Tensor | None  # flat fp32, one per row or group; None where nothing is to be subtracted
    rstd: Tensor
    raw: bool  # `values` is the input itself, still to be normalised
