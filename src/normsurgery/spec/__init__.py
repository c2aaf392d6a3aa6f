"""The records that travel through the library: what one call of a norm computes, and its tensors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normsurgery.spec.activations import ACTIVATIONS
from normsurgery.spec.formats import FORMATS
from normsurgery.spec.geometry import CHANNELS_LAST, Geometry

KINDS = ("groupnorm", "layernorm", "rmsnorm")
INTEGERS: Any = (int, torch.SymInt, numbers.Integral)


class Call(NamedTuple):
    """What the caller asked for, in the terms of `torch.nn.functional`. Nothing in it has been checked."""

    kind: str
    groups_or_shape: Any  # num_groups, or normalized_shape
    eps: Any
    activation: str | None = None
    unit_offset: bool = False  # scale by 1 + weight
    negative_slope: Any = 0.01  # of a leaky_relu
    channels_first: bool = False  # a row runs along dimension 1
    per_sample: bool = False  # weight and bias have a leading dimension for the samples
    out_dtype: torch.dtype | None = None  # in place of the input's, or autocast's
    copies_input: bool = False  # backward is to keep no tensor that the model has too
    scale_offset: bool = True  # multiply by 1 + scale, and not by the scale itself
    gate_activation: str = "silu"  # one of `activations.GATES`
    gate_first: bool = False  # the gate multiplies the input, and not the result
    # Above 1, this is the size of dimension -2, along which the parameters of a row norm vary too.
    row_groups: int = 1
    modulates: bool = False  # see `Spec`


def row_of(call: Call) -> tuple[int, ...]:
    """Return a row norm's `normalized_shape`, which may have been given as one number."""
    over = call.groups_or_shape
    return tuple(over) if isinstance(over, (tuple, list)) or not isinstance(over, INTEGERS) else (over,)


def is_per_element(value: Tensor | None, call: Call, x: Tensor) -> bool:
    """Return whether a scale or a shift, which may be None, has a value for every element of `x`.

    Where each sample is one row, it also has one for each sample, and only that kind can come before an activation.
    """
    if value is None or call.kind == "groupnorm" or value.shape != x.shape:
        return False
    return x.dim() > len(row_of(call)) + 1 or (call.activation is None and not call.channels_first)


def replace_fields(record: Any, **fields: Any) -> Any:
    """Act as `_replace`, which Dynamo 2.7 cannot trace."""
    return type(record)(*map(fields.get, type(record)._fields, record))


class Inputs(NamedTuple):
    """The activations of `norm(x + residual) * gate_activation(gate) * (1 + scale) + shift`. An absent one is None.

    A scale or a shift has the shape of `x`, or else is (samples or 1, *parameter shape). Backends get a scale as the
    gate. A GroupNorm may have `add` in place of the residual, with one value for each sample and channel, as
    (N, C, 1, ...). That sum is neither rounded nor returned.
    """

    x: Any
    residual: Any = None
    scale: Any = None
    shift: Any = None
    gate: Any = None
    add: Any = None


class Parameters(NamedTuple):
    weight: Any = None
    bias: Any = None


class Outputs(NamedTuple):
    """The results of a call, or the gradients that arrive at them."""

    y: Any
    total: Any = None  # x + residual, which is rounded before it is normalised


class Gradients(NamedTuple):
    """Those that `Spec.wanted` names. The residual shares that of `x`. A shift for every element has the output's."""

    x: Any = None
    weight: Any = None
    bias: Any = None
    gate: Any = None
    add: Any = None
    shift: Any = None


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
    negative_slope: float
    channels_first: bool  # rows along dimension 1 of a contiguous input
    per_sample: bool
    weight_dtype: torch.dtype | None  # None where there is no weight
    bias_dtype: torch.dtype | None
    residual_dtype: torch.dtype | None
    wanted: Sequence[str]  # the operands that need a gradient; empty if there is no backward
    # Plans and 8-bit codes are laid out for elements of this size, whichever dtype the output has under autocast.
    itemsize: int
    row_groups: int = 1
    gate_activation: str | None = None  # None where there is no gate
    gate_first: bool = False
    gate_dtype: torch.dtype | None = None
    shift_dtype: torch.dtype | None = None  # a shift comes only with a gate
    # The elements from one row to the next, or from one set of `row_groups` rows to the next.
    gate_stride: int = 0
    shift_stride: int = 0
    is_rebuilt: bool = False  # in a compiled graph, backward is to read a rebuild in place of the output
    add_dtype: torch.dtype | None = None
    modulates: bool = False  # gate and shift have one row for each sample, and come before the activation

    @property
    def needs_sums(self) -> bool:
        """Return whether a wanted gradient passes through the statistics, or has a value for every element."""
        return "x" in self.wanted or "add" in self.wanted or ("gate" in self.wanted and not self.modulates)

    @property
    def backward_reads_shift(self) -> bool:
        return self.modulates and self.activation is not None

    @property
    def row_dims(self) -> int:
        """Return how many dimensions of a gate or a shift make one of its rows."""
        return 1 if self.by_channel else self.size + (self.row_groups > 1)

    @property
    def has_residual(self) -> bool:
        return self.residual_dtype is not None

    @property
    def keeps_input(self) -> bool:
        """Return whether backward reads the input itself, and not x̂."""
        return self.keep == "input"

    @property
    def keeps_mask(self) -> bool:
        """Return whether each 8-bit code is chosen so that a ReLU's input keeps its sign."""
        return self.activation is not None and not ACTIVATIONS[self.activation].is_smooth

    @property
    def code_of_absmax(self) -> float:
        """To keep a mask, even the largest value of a block needs a code on either side of it."""
        stored = FORMATS[self.keep]
        return stored.next_largest_code if self.keeps_mask else stored.largest_code

    @property
    def backward_reads(self) -> int:
        """Return bytes for each element: of dy, of what was kept, of a gate, and of the gradient of a residual sum."""
        kept = FORMATS[self.keep].stored_as or self.in_dtype
        gate = None if self.modulates else self.gate_dtype
        read = [self.out_dtype, kept, gate, self.in_dtype if self.has_residual else None]
        return sum(dtype.itemsize for dtype in read if dtype is not None)

    @property
    def layout(self) -> torch.memory_format:
        """Return the layout that the norm works in, and gives its output and input gradient."""
        return CHANNELS_LAST[len(self.shape)] if self.channels_last else torch.contiguous_format

    @property
    def geometry(self) -> Geometry:
        shape = self.shape
        if self.channels_first:
            return Geometry(shape[0], math.prod(shape[2:]), shape[1], True)
        if self.row_groups > 1:
            return Geometry(math.prod(shape[:-2]), shape[-2], shape[-1], False)
        if self.kind != "groupnorm":
            samples = shape[0] if self.per_sample or self.modulates else 1
            return Geometry(samples, self.statistics // samples, math.prod(shape[-self.size :]), False)
        length = math.prod(shape[2:])
        return Geometry(shape[0], shape[1], length, self.channels_last or length == 1)

    @property
    def statistics(self) -> int:
        """Return how many rows or groups there are."""
        shape = self.shape
        if self.kind == "groupnorm":
            return shape[0] * self.size
        return shape[0] * math.prod(shape[2:]) if self.channels_first else math.prod(shape[: -self.size])

    @property
    def by_channel(self) -> bool:
        """Return whether the parameters run along dimension 1, not along the last dimensions."""
        return self.kind == "groupnorm" or self.channels_first

    @property
    def parameter_shape(self) -> Sequence[int]:
        shape = self.shape[1:2] if self.by_channel else self.shape[-self.size :]
        return (self.parameter_sets, *shape) if self.has_parameter_sets else shape

    @property
    def gate_shape(self) -> Sequence[int]:
        return (self.shape[0], *self.parameter_shape) if self.modulates else self.shape

    @property
    def add_shape(self) -> Sequence[int]:
        return (*self.shape[:2], *[1] * (len(self.shape) - 2))

    @property
    def has_parameter_sets(self) -> bool:
        """Return whether the parameters have a leading dimension: for the samples, or for the groups of a row."""
        return self.per_sample or self.row_groups > 1

    @property
    def parameter_sets(self) -> int:
        return self.shape[0] if self.per_sample else self.row_groups


class Saved(NamedTuple):
    """All that backward reads."""

    values: Tensor  # the input or x̂, as `Spec.keep` says, in the input's shape and layout
    scales: Any  # one per block of 8-bit codes: (samples, lines, blocks), the last two swapped if interleaved
    mean: Any  # flat fp32, one per row or group; only the input itself needs it, and no RMSNorm has it
    rstd: Tensor
    weight: Any = None
    bias: Any = None
    gate: Any = None
    shift: Any = None  # only a rebuild reads it, unless `Spec.backward_reads_shift`
    add: Any = None  # only beside the input itself, since x̂ has it already
