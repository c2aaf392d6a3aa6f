"""Where one tile of an activation lies, and the vectors that go with it.

A tile is [lines, steps] of the activation seen as (samples, lines, length). Its `place` is the tuple
(sample, first line, live lines, first step, length), and `K` holds the launch's constants. Triton 3.3
reaches those only through `.value`. See `contract.vector_size` for snapped lines.
"""

import triton
import triton.language as tl


@triton.jit
def aligned(size: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Let the compiler see that a runtime length is a whole number of vectors."""
    if not K.value.interleaved and not K.value.snapped:
        size = size // K.value.vector * K.value.vector
    return size


@triton.jit
def snap(line: tl.tensor, length: tl.tensor, VECTOR: tl.constexpr) -> tuple:
    """Where a line begins and ends, counted from an aligned line 0."""
    begin = line * length + (VECTOR - 1)
    return begin // VECTOR * VECTOR, (begin + length) // VECTOR * VECTOR


@triton.jit
def locate(place: tl.tuple, STEPS: tl.constexpr, VECTOR: tl.constexpr, K: tl.constexpr) -> tuple:
    """The tile's 64-bit base, its 32-bit offsets from there, and which of them lie inside."""
    sample, first, live, start, length = place
    line = tl.arange(0, K.value.lines)[:, None]
    step = tl.arange(0, STEPS)[None, :]
    room = tl.minimum(length - start, STEPS).to(tl.int32)
    if K.value.interleaved:
        base = (sample * length + start) * K.value.channels + first
        offsets = step * K.value.channels + line
        live = live // VECTOR * VECTOR
    elif K.value.snapped and VECTOR > 1:
        base = ((sample * K.value.channels + first) * length + start) // VECTOR * VECTOR
        begin, end = snap(line, length.to(tl.int32), VECTOR)
        offsets = begin + step
        room = (end - begin - start.to(tl.int32)) // VECTOR * VECTOR
    else:
        base = (sample * K.value.channels + first) * length + start
        offsets = line * length.to(tl.int32) + step
        room = room // VECTOR * VECTOR
    # This adds zero, but hides any alignment beyond one vector. Otherwise 8-bit stores would bring their
    # own thread layout, sums would run in another order, and the output would depend on what is kept.
    base += tl.program_id(1) * VECTOR
    return base, offsets, (line < live) & (step < room)


@triton.jit
def inside(place: tl.tuple, K: tl.constexpr) -> tl.tensor:
    _, _, mask = locate(place, K.value.steps, K.value.vector, K)
    return mask


@triton.jit
def in_next_channel(place: tl.tuple, K: tl.constexpr) -> tl.tensor:
    """Which elements of snapped lines lie past the end of the line's own channel."""
    _, _, _, start, length = place
    line = tl.arange(0, K.value.lines)[:, None]
    begin, _ = snap(line, length.to(tl.int32), K.value.vector)
    return tl.arange(0, K.value.steps)[None, :] >= (line + 1) * length.to(tl.int32) - begin - start.to(
        tl.int32
    )


@triton.jit
def load_vector(ptr: tl.tensor, index: tl.tensor, mask: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    """Parameters or statistics in fp32, or `ABSENT` throughout where there are none."""
    if ptr is None:
        values = tl.full(index.shape, ABSENT, tl.float32)
    else:
        values = tl.load(ptr + index, mask, other=0).to(tl.float32)
    return values


@triton.jit
def store_partials(
    parts_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    dw: tl.tensor,
    db: tl.tensor,
    mask: tl.tensor,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """A row of partial sums holds dW, then dB, or only the one that is wanted."""
    at = row * (K.value.sums_dw + K.value.sums_db) * COLUMNS + column
    if K.value.sums_dw:
        tl.store(parts_ptr + at, dw, mask)
    if K.value.sums_db:
        tl.store(parts_ptr + K.value.sums_dw * COLUMNS + at, db, mask)


@triton.jit
def store_vector(ptr: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if ptr is not None:
        tl.store(ptr + index, values.to(ptr.dtype.element_ty), mask)
