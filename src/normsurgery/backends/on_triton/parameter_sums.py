"""Partial dW and dB, as (rows, 1 or 2, parameters): a row holds dW, then dB, or only the one that is wanted."""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.tiles import Pointer, load_vector, store_vector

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


@triton.jit
def sum_modulated(
    parts_ptr: Pointer,
    dw_ptr: Pointer,
    db_ptr: Pointer,
    dgate_ptr: Pointer,
    dshift_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    gate_stride: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    samples: tl.tensor,
    parameters: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Act as `sum_columns`, where the partials are of a weight and a bias with each sample's scale and shift in them.

    A sample's tiles give the gradients of those two. The tiles after the last sample's give dW and dB, from all rows.
    """
    if parts_ptr is not None:
        ROWS: tl.constexpr = SUMMED_AT_ONCE // K.value.summed_columns
        tiles = (parameters + K.value.summed_columns - 1) // K.value.summed_columns
        sample = (tile // tiles).to(tl.int64)
        column = (tile % tiles).to(tl.int64) * K.value.summed_columns + tl.arange(0, K.value.summed_columns)
        real, is_shared = column < parameters, sample == samples
        first, count = tl.where(is_shared, 0, sample * rows), tl.where(is_shared, samples * rows, rows)
        dws = tl.zeros((ROWS, K.value.summed_columns), tl.float32)
        dbs = dws
        for start in range(0, count, ROWS):
            row = start + tl.arange(0, ROWS)[:, None]
            mask = (row < count) & real[None, :]
            gain = load_vector(
                gate_ptr, (row // rows).to(tl.int64) * gate_stride + column[None, :], mask & is_shared, 0.0
            )
            gain = tl.where(is_shared, gain + 1.0 if K.value.scale_offset else gain, 1.0)
            ptr = parts_ptr + (first + row) * 2 * parameters + column[None, :]
            dws = tl.fma(tl.load(ptr, mask, other=0), gain, dws)
            dbs = tl.fma(tl.load(ptr + parameters, mask, other=0), gain, dbs)
        dw, db = tl.sum(dws, 0), tl.sum(dbs, 0)
        store_vector(dw_ptr, column, dw, real & is_shared)
        store_vector(db_ptr, column, db, real & is_shared)
        weight = load_vector(weight_ptr, column, real, 1.0)
        if K.value.unit_offset:
            weight += 1.0
        dgate = dw * weight
        if bias_ptr is not None:
            dgate = tl.fma(db, load_vector(bias_ptr, column, real, 0.0), dgate)
        store_vector(dgate_ptr, sample * parameters + column, dgate, real & (sample < samples))
        store_vector(dshift_ptr, sample * parameters + column, db, real & (sample < samples))
