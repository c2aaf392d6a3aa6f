"""Where one chunk of an activation lies, and the vectors that go with it.

A chunk is [lines, positions] of the activation seen as (samples, lines, length). `K` holds the launch's
constants, which `constants.py` declares. See `geometry.vector_size` for snapped lines.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor


class Place(NamedTuple):
    sample: tl.tensor  # int64
    first_line: tl.tensor
    lines_left: tl.tensor  # int32: lines from there on that are not padding
    start: tl.tensor  # int64: the first position
    positions_left: tl.tensor  # int32
    length: tl.tensor  # int64: of a whole line
    rows: tl.tensor  # int64: in a sample, for a row norm; its `first_line` counts from the first sample
    channels: tl.tensor  # int32: of a GroupNorm, or else zero
    group: tl.tensor  # int32: channels in a group


@triton.jit
def along(place: Place, positions: tl.tensor) -> Place:
    start, left = place.start + positions, place.positions_left - positions
    return Place(
        place.sample,
        place.first_line,
        place.lines_left,
        start,
        left,
        place.length,
        place.rows,
        place.channels,
        place.group,
    )


@triton.jit
def below(place: Place, lines: tl.tensor) -> Place:
    first, left = place.first_line + lines, place.lines_left - lines
    return Place(
        place.sample,
        first,
        left,
        place.start,
        place.positions_left,
        place.length,
        place.rows,
        place.channels,
        place.group,
    )


@triton.jit
def lines_of(place: Place, K: tl.constexpr) -> tuple:
    """Return the chunk's rows or channels, and which of them are not padding."""
    line = tl.arange(0, K.value.lines)
    return place.first_line + line * K.value.row_groups, line < place.lines_left


@triton.jit
def whole_vectors(size: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Rounded down, in a form that the compiler knows for a multiple and that costs one instruction."""
    return (size & -VECTOR) // VECTOR * VECTOR


@triton.jit
def opaque_zero() -> tl.tensor:
    """Return a zero that no Triton from 3.3 to 3.8 sees through: every grid has one dimension."""
    return tl.program_id(1)


@triton.jit
def snapped_bounds(place: Place, K: tl.constexpr) -> tuple:
    """Return where each line begins, where its channel ends and where it ends, from the vector that the first is in."""
    length = place.length.to(tl.int32)
    phase = (place.first_line & (K.value.vector - 1)) * (length & (K.value.vector - 1)) & (K.value.vector - 1)
    channel = phase + tl.arange(0, K.value.lines) * length
    begin = whole_vectors(channel + (K.value.vector - 1), K.value.vector)
    return begin, channel + length, whole_vectors(channel + length + (K.value.vector - 1), K.value.vector)


@triton.jit
def locate(place: Place, POSITIONS: tl.constexpr, VECTOR: tl.constexpr, K: tl.constexpr) -> tuple:
    """Return the chunk's 64-bit base, its 32-bit offsets from there, and which of them lie inside."""
    line = tl.arange(0, K.value.lines)[:, None]
    position = tl.arange(0, POSITIONS)[None, :]
    lines_left, left, length = place.lines_left, place.positions_left, place.length
    if K.value.interleaved and K.value.channels == 0:
        # Rows along dimension 1. One chunk can span more than 32 bits.
        rows = whole_vectors(place.rows, VECTOR)
        base = (place.sample * (length - 1) + place.start) * rows + whole_vectors(place.first_line, VECTOR)
        offsets = position * rows + line
        lines_left = whole_vectors(lines_left, VECTOR)
    elif K.value.interleaved:
        base = (place.sample * length + place.start) * K.value.channels + place.first_line
        offsets = position * K.value.channels + line
        lines_left = whole_vectors(lines_left, VECTOR)
    elif K.value.snapped and VECTOR > 1:
        base = whole_vectors((place.sample * place.channels + place.first_line) * length, VECTOR)
        base += place.start
        begin, _, end = snapped_bounds(place, K)
        offsets = begin[:, None] + position
        left = (end - begin - place.start.to(tl.int32))[:, None]
    else:
        length = whole_vectors(length, VECTOR)
        base = (place.sample * place.channels + place.first_line) * length + place.start
        offsets = line * (length.to(tl.int32) * K.value.row_groups) + position
        left = whole_vectors(left, VECTOR)
    # Hides any alignment beyond one vector. Otherwise 8-bit stores would bring their own thread layout, and
    # sums would run in another order (test_what_is_kept_does_not_change_the_order_of_sums).
    base += opaque_zero() * VECTOR
    return base, offsets, (line < lines_left) & (position < left)


@triton.jit
def locate_in_slice(place: Place, stride: tl.tensor, K: tl.constexpr) -> tuple:
    """Act as `locate`, for rows that lie `stride` apart. The groups of one row lie together."""
    stride = whole_vectors(stride, K.value.stride_multiple)
    row, group = place.first_line // K.value.row_groups, place.first_line % K.value.row_groups
    base = whole_vectors(row * stride + group * K.value.width + place.start, K.value.vector)
    offsets = tl.arange(0, K.value.lines)[:, None] * stride + tl.arange(0, K.value.positions)[None, :]
    return base + opaque_zero() * K.value.vector, offsets, inside(place, K)


@triton.jit
def inside(place: Place, K: tl.constexpr) -> tl.tensor:
    _, _, mask = locate(place, K.value.positions, K.value.vector, K)
    return mask


@triton.jit
def line_lengths(place: Place, K: tl.constexpr) -> tl.tensor:
    """Return how many of the positions left each line has. A snapped one may have a vector more or less."""
    lengths = tl.zeros((K.value.lines,), tl.int32) + place.positions_left
    if K.value.snapped:
        begin, _, end = snapped_bounds(place, K)
        most = whole_vectors(place.positions_left + (K.value.vector - 1), K.value.vector)
        lengths = tl.minimum(end - begin - place.start.to(tl.int32), most)
    return lengths


@triton.jit
def in_next_channel(place: Place, K: tl.constexpr) -> tl.tensor:
    """Return which elements of snapped lines lie past the end of the line's own channel."""
    begin, channel_end, _ = snapped_bounds(place, K)
    return (
        tl.arange(0, K.value.positions)[None, :] >= (channel_end - begin - place.start.to(tl.int32))[:, None]
    )


@triton.jit
def load_vector(ptr: Pointer, index: tl.tensor, mask: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    """Load parameters or statistics in fp32, or `ABSENT` throughout where there are none."""
    if ptr is None:
        values = tl.full(index.shape, ABSENT, tl.float32)
    else:
        values = tl.load(ptr + index, mask, other=0).to(tl.float32)
    return values


@triton.jit
def store_vector(ptr: Pointer, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if ptr is not None:
        tl.store(ptr + index, values.to(ptr.dtype.element_ty), mask)
