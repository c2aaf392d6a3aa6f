"""What the backends are asked for and what they return, down to the layout of every tensor."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# fp8 (e4m3) codes travel as uint8, so that GPUs without an fp8 type can hold them.
KEPT_DTYPES = {"half": torch.float16, "int8": torch.int8, "fp8": torch.uint8}
LARGEST_CODE = {"int8": 127.0, "fp8": 448.0}
LONGEST_BLOCK = 64
PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # any other subclass has to see each operator
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# A snapped line writes two partial sums, which would put shorter ones over 1.10 of the fewest bytes.
# A tile holds eight or more, and offsets within it are 32-bit.
SHORTEST_SNAPPED, LONGEST_SNAPPED = 60, 1 << 27


class KernelBuildError(RuntimeError):
    """Triton could not build or load a kernel."""


class Norm(NamedTuple):
    """One call of a norm, apart from its tensors."""

    kind: str  # "groupnorm", "layernorm" or "rmsnorm"
    size: int  # the number of groups, or of trailing dimensions that make a row
    eps: float
    activation: str | None
    unit_offset: bool  # scale by 1 + weight
    in_dtype: torch.dtype
    out_dtype: torch.dtype
    keep: str  # for backward: "input", or the normalised value as one of KEPT_DTYPES
    scale_rounding: str
    scale_dtype: torch.dtype

    @property
    def itemsize(self) -> int:
        """Of the narrower of input and output, which decides how many elements fill 128 bits."""
        return min(self.in_dtype.itemsize, self.out_dtype.itemsize)


class Saved(NamedTuple):
    """The normalised value, in the form that backward reads it."""

    values: Tensor  # in the input's shape and layout
    scales: Tensor | None  # one per block of 8-bit codes
    mean: Tensor | None  # flat fp32, one per row or group; None where nothing is to be subtracted
    rstd: Tensor
    raw: bool  # `values` is the input itself, still to be normalised


class Wanted(NamedTuple):
    input: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Geometry(NamedTuple):
    """An activation seen as (samples, lines, length).

    A line is a channel of a GroupNorm or a row of the other norms. Lines are `interleaved` in memory
    when the layout is channels-last.
    """

    samples: int
    lines: int
    length: int
    interleaved: bool


class Backend(Protocol):
    """Inputs are dense and not empty, dy has the input's layout, and parameters are contiguous."""

    def forward(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Saved]: ...

    def backward(
        self, dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
    ) -> Gradients: ...

    def rebuild(self, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
        """The output of `forward` again: bit for bit when `saved` is raw."""


class GroupStages(Backend, Protocol):
    """GroupNorm in stages, so that a caller can merge across devices in between."""

    def moments(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Each group's mean and sum of squared deviations (M2)."""

    def apply(
        self, source: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Saved]:
        """The output, from known statistics."""

    def sums(
        self, dy: Tensor, saved: Saved, weight: Tensor | None, bias: Tensor | None, norm: Norm, wanted: Wanted
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """A row (Σg, Σg·x̂) for each group, where g is the gradient of the normalised x̂; then dW and dB."""

    def input_gradient(
        self,
        dy: Tensor,
        saved: Saved,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: Norm,
        sums: Tensor,
        count: int,
    ) -> Tensor:
        """dx, from `sums` over whole groups of `count` elements."""


def geometry(x: Tensor, norm: Norm) -> Geometry:
    return geometry_of(x.shape, x.is_contiguous(), norm)


def geometry_of(shape: torch.Size, contiguous: bool, norm: Norm) -> Geometry:
    if norm.kind != "groupnorm":
        return Geometry(1, math.prod(shape[: -norm.size]), math.prod(shape[-norm.size :]), False)
    length = math.prod(shape[2:])
    return Geometry(shape[0], shape[1], length, length == 1 or not contiguous)


def memory_format(x: Tensor, kind: str) -> torch.memory_format:
    """The layout that a norm works in, and gives its output and input gradient."""
    if kind == "groupnorm" and not x.is_contiguous():
        layout = CHANNELS_LAST.get(x.dim())
        if layout is not None and x.is_contiguous(memory_format=layout):
            return layout
    return torch.contiguous_format


def vector_size(shape: Geometry, group: int, itemsize: int) -> int:
    """Elements per access: up to 128 bits, as far as every pixel, row or `group` of lines is aligned.

    Where a contiguous channel is no whole number of vectors, lines are *snapped*: each holds the vectors
    that begin in its channel, and so may end in the next channel of the same group. Blocks of 8-bit codes
    lie along these lines.
    """
    if shape.interleaved:
        return math.gcd(shape.lines, 16 // itemsize)
    snaps = SHORTEST_SNAPPED <= shape.length < LONGEST_SNAPPED and group * shape.length * itemsize % 16 == 0
    return 16 // itemsize if snaps else math.gcd(shape.length, 16 // itemsize)


def is_snapped(shape: Geometry, vector: int) -> bool:
    return not shape.interleaved and shape.length % vector > 0


def scale_block(length: int) -> int:
    """Elements per scale. A ragged line takes longer blocks, to stay within 1/32 scale per element."""
    return 32 if length % 32 == 0 else LONGEST_BLOCK


def smallest_scale(dtype: torch.dtype) -> float:
    """The least power of two that `dtype` holds and fp32 can invert. Blocks of zeros get it."""
    return 2.0**-24 if dtype == torch.float16 else 2.0**-126


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "normsurgery")


def has_memory(tensor: Tensor) -> bool:
    try:
        # Freed storage leaves the offset as the address.
        return tensor.data_ptr() > tensor.element_size() * tensor.storage_offset()
    except RuntimeError:  # it has no storage, as what escapes from torch.func
        return False


def new_floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(*shape, dtype=torch.float32)


def new_statistics(x: Tensor, norm: Norm) -> tuple[Tensor | None, Tensor]:
    count = x.shape[0] * norm.size if norm.kind == "groupnorm" else math.prod(x.shape[: -norm.size])
    rstd = new_floats(x, count)
    return None if norm.kind == "rmsnorm" else torch.empty_like(rstd), rstd


def new_saved(source: Saved, norm: Norm) -> Saved:
    """Room for what backward keeps of `source`; `source` itself if it is kept as it is."""
    if norm.keep == "input" or not source.raw:
        return source
    x, scales = source.values, None
    if norm.keep in LARGEST_CODE:
        samples, lines, length, interleaved = geometry(x, norm)
        block = scale_block(length)
        blocks = (length + block - 1) // block
        if interleaved:  # a fourth dimension says so even if a saved-tensor hook changes the strides
            scales = x.new_empty_strided(
                (samples, lines, blocks, 1), (lines * blocks, 1, lines, lines), dtype=norm.scale_dtype
            )
        else:
            scales = x.new_empty(samples, lines, blocks, dtype=norm.scale_dtype)
    return Saved(torch.empty_like(x, dtype=KEPT_DTYPES[norm.keep]), scales, None, source.rstd, False)


def new_gradient(parameter: Tensor | None, wanted: bool) -> Tensor | None:
    return torch.empty_like(parameter) if wanted and parameter is not None else None
