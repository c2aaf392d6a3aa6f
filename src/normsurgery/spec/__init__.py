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
    negative_slope: Any = 0.01  # of a leaky_relu
    channels_first: bool = False  # a row runs along dimension 1
    per_sample: bool = False  # weight and bias have a leading dimension for the samples
    out_dtype: torch.dtype | None = None  # in place of the input's, or autocast's
    in_fp32: bool = False  # autocast does not apply


def changed(record: Any, **fields: Any) -> Any:
    """As `_replace`, which Dynamo 2.7 cannot trace."""
    return type(record)(*[fields.get(name, value) for name, value in zip(type(record)._fields, record)])


class Around(NamedTuple):
    """What is fused around a norm: `norm(x + residual) * gain + shift`. No backend sees gain or shift."""

    gain: Any = None  # (samples or 1, *parameter shape), as is the shift
    shift: Any = None
    residual: Any = None
    unit_offset: bool = False  # multiply by 1 + gain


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
    negative_slope: float = 0.0
    channels_first: bool = False  # rows along dimension 1 of a contiguous input
    per_sample: bool = False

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
        if self.channels_first:
            return Geometry(shape[0], math.prod(shape[2:]), shape[1], True)
        if self.kind != "groupnorm":
            samples = shape[0] if self.per_sample else 1
            return Geometry(samples, self.statistics // samples, math.prod(shape[-self.size :]), False)
        length = math.prod(shape[2:])
        return Geometry(shape[0], shape[1], length, self.channels_last or length == 1)

    @property
    def statistics(self) -> int:
        """How many rows or groups there are."""
        shape = self.shape
        if self.kind == "groupnorm":
            return shape[0] * self.size
        return shape[0] * math.prod(shape[2:]) if self.channels_first else math.prod(shape[: -self.size])

    @property
    def by_channel(self) -> bool:
        """Whether the parameters run along dimension 1, not along the last dimensions."""
        return self.kind == "groupnorm" or self.channels_first

    @property
    def parameter_shape(self) -> Sequence[int]:
        shape = self.shape[1:2] if self.by_channel else self.shape[-self.size :]
        return (self.shape[0], *shape) if self.per_sample else shape


class Saved(NamedTuple):
    """The normalised value, in the form that backward reads it."""

    values: Tensor  # in the input's shape and layout
    scales: (
        Tensor | None
    )  # one per block of 8-bit codes: (samples, lines, blocks), the last two swapped if interleaved
    mean: Tensor | None  # flat fp32, one per row or group; None where nothing is to be subtracted
    rstd: Tensor
    raw: bool  # `values` is the input itself, still to be normalised
    centre: Tensor | None = None  # the mean that was subtracted, where it is not; only forward returns it
