"""Partial dW and dB, as (rows, 1 or 2, parameters): a row holds dW, then dB, or only the one that is wanted."""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.tiles import Pointer, store_vector

SUMMED_AT_ONCE = tl.constexpr(1024)


@triton.jit
def store_partials(
    parts_ptr: Pointer,
    row: tl.tensor,
    column: tl.tensor,
    dw: tl.tensor,
    db: tl.tensor,
    mask: tl.tensor,
    parameters: tl.tensor,
    K: tl.constexpr,
) -> None:
    first = row * (K.value.sums_dw + K.value.sums_db) * parameters
    if K.value.sums_dw:
        tl.store(parts_ptr + first + column, dw, mask)
    if K.value.sums_db:
        tl.store(parts_ptr + first + K.value.sums_dw * parameters + column, db, mask)


@triton.jit
def sum_columns(
    parts_ptr: Pointer,
    dw_ptr: Pointer,
    db_ptr: Pointer,
    tile: tl.tensor,
    rows: tl.tensor,
    parameters: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Add up one tile of columns, in a fixed order. Where each sample has its own parameters, it has `rows`."""
    if parts_ptr is not None:
        columns, first_db = (K.value.sums_dw + K.value.sums_db) * parameters, K.value.sums_dw * parameters
        ROWS: tl.constexpr = SUMMED_AT_ONCE // K.value.summed_columns
        if K.value.per_sample:
            tiles = (columns + K.value.summed_columns - 1) // K.value.summed_columns
            sample, tile = (tile // tiles).to(tl.int64), tile % tiles
            parts_ptr += sample * rows * columns
            if dw_ptr is not None:
                dw_ptr += sample * parameters
            if db_ptr is not None:
                db_ptr += sample * parameters
        column = tile.to(tl.int64) * K.value.summed_columns + tl.arange(0, K.value.summed_columns)
        total = tl.zeros((ROWS, K.value.summed_columns), tl.float32)
        row = tl.arange(0, ROWS)[:, None]
        ptr = parts_ptr + row.to(tl.int64) * columns + column[None, :]
        for left in range(rows, 0, -ROWS):
            total += tl.load(ptr, (row < left) & (column < columns)[None, :], other=0)
            ptr += ROWS * columns
        sums = tl.sum(total, 0)
        store_vector(dw_ptr, column, sums, column < first_db)
        store_vector(db_ptr, column - first_db, sums, (column >= first_db) & (column < columns))
