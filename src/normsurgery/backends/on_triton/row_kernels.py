"""LayerNorm and RMSNorm kernels. Tiles are [rows, columns]; `K.centred` tells the two norms apart."""

from typing import TypeAlias

import triton
import triton.language as tl

from normsurgery.backends.on_triton.activation_io import load_tile, store_tile
from normsurgery.backends.on_triton.arithmetic import divide
from normsurgery.backends.on_triton.storage import keep, load_normalised
from normsurgery.backends.on_triton.tiles import inside, load_vector, store_partials

Pointer: TypeAlias = tl.tensor


@triton.jit(do_not_specialize=["rows"])
def row_forward(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    rows: tl.int64,
    eps: tl.float32,
    K: tl.constexpr,
) -> None:
    """Whole rows on chip: one read and one write."""
    place, row, live = _rows(tl.program_id(0), 0, rows, K)
    x = load_tile(x_ptr, place, K).to(tl.float32)
    if K.value.centred:
        mask = inside(place, K)
        mean = divide(tl.sum(x, 1), K.value.width)
        x = tl.where(mask, x - mean[:, None], 0.0)
        if x_ptr.dtype.element_ty == tl.float32:
            # 16-bit values add up almost exactly in fp32. These do not, so correct the mean.
            correction = tl.sum(x, 1) / K.value.width
            x = tl.where(mask, x - correction[:, None], 0.0)
            mean += correction
        tl.store(mean_ptr + row, mean, live)
    rstd = tl.rsqrt(tl.sum(x * x, 1) / K.value.width + eps)
    tl.store(rstd_ptr + row, rstd, live)

    normalised = x * rstd[:, None]
    store_tile(y_ptr, _affine(normalised, weight_ptr, bias_ptr, 0, K), place, K)
    keep(kept_ptr, scale_ptr, normalised, place, K)


@triton.jit(do_not_specialize=["rows"])
def row_apply(
    values_ptr: Pointer,
    values_scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    rows: tl.int64,
    K: tl.constexpr,
) -> None:
    """Retraces the first pass from its end, which is the part still in L2."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = program % K.value.column_tiles
    place, row, live = _rows(program // K.value.column_tiles, tile, rows, K)
    mean, rstd = _statistics(mean_ptr, rstd_ptr, row, live)
    normalised = load_normalised(values_ptr, values_scale_ptr, mean, rstd, place, K)
    store_tile(y_ptr, _affine(normalised, weight_ptr, bias_ptr, tile, K), place, K)
    keep(kept_ptr, scale_ptr, normalised, place, K)


@triton.jit(do_not_specialize=["rows"])
def row_partial_sums(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    sums_ptr: Pointer,  # (2, rows, splits)
    rows: tl.int64,
    K: tl.constexpr,
) -> None:
    """For rows too wide for `row_backward` to hold: the sums that dx needs, over every `splits`-th tile."""
    program = tl.program_id(0)
    shift = tl.zeros((1, K.value.steps), tl.float32)
    slope = tl.zeros((1, K.value.steps), tl.float32)
    for tile in range(program % K.value.splits, K.value.column_tiles, K.value.splits):
        place, row, live = _rows(program // K.value.splits, tile, rows, K)
        mean, rstd = _statistics(mean_ptr, rstd_ptr, row, live)
        gradient = load_tile(dy_ptr, place, K).to(tl.float32) * _weight(weight_ptr, tile, 1, K)
        shift += gradient
        slope += gradient * load_normalised(values_ptr, scale_ptr, mean, rstd, place, K)
    tl.store(sums_ptr + program, tl.sum(shift))
    tl.store(sums_ptr + rows * K.value.splits + program, tl.sum(slope))


@triton.jit(do_not_specialize=["rows"])
def row_backward(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    sums_ptr: Pointer,  # from `row_partial_sums`, or None where a tile holds whole rows
    dx_ptr: Pointer,
    parts_ptr: Pointer,  # (stripes, 1 or 2, width)
    rows: tl.int64,
    K: tl.constexpr,
) -> None:
    """Each program walks its stripe of rows from the end, adding up dW and dB in registers."""
    tile = tl.program_id(0) % K.value.column_tiles
    stripe = tl.program_id(0) // K.value.column_tiles
    stripes = tl.num_programs(0) // K.value.column_tiles
    blocks = ((rows + (K.value.lines - 1)) // K.value.lines).to(tl.int32)
    weight = _weight(weight_ptr, tile, 1, K)
    dw = tl.zeros((K.value.lines, K.value.steps), tl.float32)
    db = tl.zeros((K.value.lines, K.value.steps), tl.float32)
    for block in tl.range(stripe, blocks, stripes, num_stages=K.value.stages):
        place, row, live = _rows(blocks - 1 - block, tile, rows, K)
        mean, rstd = _statistics(mean_ptr, rstd_ptr, row, live)
        dy = load_tile(dy_ptr, place, K).to(tl.float32)
        normalised = load_normalised(values_ptr, scale_ptr, mean, rstd, place, K)
        dw += dy * normalised
        db += dy
        if dx_ptr is not None:
            gradient = dy * weight
            dx = gradient - normalised * _row_mean(gradient * normalised, sums_ptr, rows + row, K)
            if K.value.centred:
                dx -= _row_mean(gradient, sums_ptr, row, K)
            store_tile(dx_ptr, dx * rstd, place, K)
    column, real = _columns(tile, K)
    store_partials(
        parts_ptr, stripe.to(tl.int64), column, tl.sum(dw, 0), tl.sum(db, 0), real, K.value.width, K
    )


@triton.jit
def _row_mean(values: tl.tensor, sums_ptr: Pointer, sums_row: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if sums_ptr is None:
        total = tl.sum(values, 1)
    else:
        total = tl.sum(
            tl.load(sums_ptr + sums_row[:, None] * K.value.splits + tl.arange(0, K.value.splits)), 1
        )
    return total[:, None] * (1.0 / K.value.width)


@triton.jit
def _rows(block: tl.tensor, tile: tl.tensor, rows: tl.tensor, K: tl.constexpr) -> tuple:
    """A tile's place, its rows, and which of them are real."""
    first = tl.cast(block, tl.int64) * K.value.lines
    live = tl.minimum(rows - first, K.value.lines).to(tl.int32)
    start = tl.cast(tile, tl.int64) * K.value.steps
    line = tl.arange(0, K.value.lines)
    place = (tl.full((), 0, tl.int64), first, live, start, tl.full((), K.value.width, tl.int64))
    return place, first + line, line < live


@triton.jit
def _columns(tile: tl.tensor, K: tl.constexpr) -> tuple:
    column = tl.cast(tile, tl.int64) * K.value.steps + tl.arange(0, K.value.steps)
    return column, column < K.value.width


@triton.jit
def _statistics(mean_ptr: Pointer, rstd_ptr: Pointer, row: tl.tensor, live: tl.tensor) -> tuple:
    return load_vector(mean_ptr, row, live, 0.0)[:, None], load_vector(rstd_ptr, row, live, 1.0)[:, None]


@triton.jit
def _weight(weight_ptr: Pointer, tile: tl.tensor, LINES: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    column, real = _columns(tile, K)
    column = tl.broadcast_to(column[None, :], (LINES, K.value.steps))
    weight = load_vector(weight_ptr, column, real[None, :], 1.0)
    if K.value.unit_offset:
        weight += 1.0
    return weight


@triton.jit
def _affine(
    normalised: tl.tensor, weight_ptr: Pointer, bias_ptr: Pointer, tile: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    # Loaded in the tile's shape, parameters arrive in its thread layout and skip shared memory.
    column, real = _columns(tile, K)
    bias = load_vector(bias_ptr, tl.broadcast_to(column[None, :], normalised.shape), real[None, :], 0.0)
    return normalised * _weight(weight_ptr, tile, K.value.lines, K) + bias
