"""LayerNorm and RMSNorm kernels. A program's columns are cut into chunks of [rows, columns].

Chunks are added up within each thread first, so that threads exchange a row's sum only once.
"""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.activation_io import load_trip, store_chunk, widen
from normsurgery.backends.on_triton.arithmetic import divide
from normsurgery.backends.on_triton.parameter_sums import store_partials
from normsurgery.backends.on_triton.storage import keep, normalise, read_normalised
from normsurgery.backends.on_triton.tiles import Place, Pointer, along, lines_of, load_vector, zero_chunks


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
    tile = _tile(tl.program_id(0), 0, rows, K)
    row, real = lines_of(tile, K)
    xs = load_trip(x_ptr, tile, K)
    mean = tl.zeros((K.value.lines,), tl.float32)
    if K.value.centred:
        total = widen(xs[0])
        for chunk in tl.static_range(1, K.value.chunks):
            total += widen(xs[chunk])
        mean = divide(tl.sum(total, 1), K.value.width)
        if x_ptr.dtype.element_ty == tl.float32:
            # 16-bit values add up almost exactly in fp32. These do not, so correct the mean.
            total = _deviation(xs, 0, mean, K)
            for chunk in tl.static_range(1, K.value.chunks):
                total += _deviation(xs, chunk, mean, K)
            mean += tl.sum(total, 1) * (1.0 / K.value.width)
        tl.store(mean_ptr + row, mean, real)
    squares = tl.zeros((K.value.lines, K.value.positions), tl.float32)
    for chunk in tl.static_range(K.value.chunks):
        deviation = _deviation(xs, chunk, mean, K)
        squares = tl.fma(deviation, deviation, squares)
    rstd = tl.rsqrt(tl.fma(tl.sum(squares, 1), 1.0 / K.value.width, eps))
    tl.store(rstd_ptr + row, rstd, real)

    for chunk in tl.static_range(K.value.chunks):
        normalised = normalise(xs[chunk], mean[:, None], rstd[:, None])
        place = along(tile, chunk * K.value.positions)
        _write_output(y_ptr, kept_ptr, scale_ptr, normalised, weight_ptr, bias_ptr, place, K)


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
    tile = _tile(program // K.value.column_tiles, program % K.value.column_tiles, rows, K)
    mean, rstd = _statistics(mean_ptr, rstd_ptr, tile, K)
    stored = load_trip(values_ptr, tile, K)
    for chunk in tl.static_range(K.value.chunks):
        place = along(tile, chunk * K.value.positions)
        normalised = read_normalised(stored[chunk], values_scale_ptr, mean, rstd, place, K)
        _write_output(y_ptr, kept_ptr, scale_ptr, normalised, weight_ptr, bias_ptr, place, K)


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
    row_tile, split = tl.program_id(0) // K.value.splits, tl.program_id(0) % K.value.splits
    first = _tile(row_tile, 0, rows, K)
    mean, rstd = _statistics(mean_ptr, rstd_ptr, first, K)
    shift = tl.zeros((K.value.lines, K.value.positions), tl.float32)
    slope = shift
    for column_tile in range(split, K.value.column_tiles, K.value.splits):
        tile = _tile(row_tile, column_tile, rows, K)
        dys, stored = load_trip(dy_ptr, tile, K), load_trip(values_ptr, tile, K)
        for chunk in tl.static_range(K.value.chunks):
            place = along(tile, chunk * K.value.positions)
            gradient = widen(dys[chunk]) * _weight(weight_ptr, place, K)
            shift += gradient
            slope = tl.fma(gradient, read_normalised(stored[chunk], scale_ptr, mean, rstd, place, K), slope)
    row, real = lines_of(first, K)
    tl.store(sums_ptr + row * K.value.splits + split, tl.sum(slope, 1), real)
    if K.value.centred:
        tl.store(sums_ptr + (rows + row) * K.value.splits + split, tl.sum(shift, 1), real)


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
    parts_ptr: Pointer,  # partial dW and dB, a row for each stripe
    rows: tl.int64,
    K: tl.constexpr,
) -> None:
    """Each program walks its stripe of rows from the end, adding up dW and dB in registers."""
    column_tile = tl.program_id(0) % K.value.column_tiles
    stripe = tl.program_id(0) // K.value.column_tiles
    stripes = tl.num_programs(0) // K.value.column_tiles
    row_tiles = ((rows + (K.value.lines - 1)) // K.value.lines).to(tl.int32)
    first = _tile(0, column_tile, rows, K)
    weights: tl.tuple = ()
    for chunk in tl.static_range(K.value.chunks):
        weights += (_weight(weight_ptr, along(first, chunk * K.value.positions), K),)
    dws, dbs = zero_chunks(K), zero_chunks(K)
    for row_tile in tl.range(stripe, row_tiles, stripes, num_stages=K.value.stages):
        tile = _tile(row_tiles - 1 - row_tile, column_tile, rows, K)
        mean, rstd = _statistics(mean_ptr, rstd_ptr, tile, K)
        shift = tl.zeros((K.value.lines, K.value.positions), tl.float32)
        slope = shift
        dys, stored = load_trip(dy_ptr, tile, K), load_trip(values_ptr, tile, K)
        normaliseds: tl.tuple = ()
        new_dws: tl.tuple = ()
        new_dbs: tl.tuple = ()
        for chunk in tl.static_range(K.value.chunks):
            place = along(tile, chunk * K.value.positions)
            dy = widen(dys[chunk])
            normalised = read_normalised(stored[chunk], scale_ptr, mean, rstd, place, K)
            new_dws += (tl.fma(dy, normalised, dws[chunk]),)
            new_dbs += (dbs[chunk] + dy,)
            shift, slope = tl.fma(dy, weights[chunk], shift), tl.fma(dy * normalised, weights[chunk], slope)
            normaliseds += (normalised,)
        dws, dbs = new_dws, new_dbs
        if dx_ptr is not None:
            row_slope, row_shift = _negated_mean(slope, sums_ptr, 0, tile, K), 0.0
            if K.value.centred:
                row_shift = _negated_mean(shift, sums_ptr, rows, tile, K)
            for chunk in tl.static_range(K.value.chunks):
                centred = tl.fma(widen(dys[chunk]), weights[chunk], row_shift)
                dx = tl.fma(normaliseds[chunk], row_slope, centred)
                store_chunk(dx_ptr, dx * rstd, along(tile, chunk * K.value.positions), K)
    for chunk in tl.static_range(K.value.chunks):
        column, real = _columns(along(first, chunk * K.value.positions), K)
        store_partials(
            parts_ptr, stripe.to(tl.int64), column, tl.sum(dws[chunk], 0), tl.sum(dbs[chunk], 0), real, K
        )


@triton.jit
def _negated_mean(
    terms: tl.tensor, sums_ptr: Pointer, first_row: tl.tensor, tile: Place, K: tl.constexpr
) -> tl.tensor:
    """Over whole rows: of `terms` if the tile holds them, and otherwise from the first pass."""
    if sums_ptr is not None:
        row, real = lines_of(tile, K)
        index = (first_row + row)[:, None] * K.value.splits + tl.arange(0, K.value.splits)[None, :]
        terms = load_vector(sums_ptr, index, real[:, None], 0.0)
    return tl.sum(terms, 1)[:, None] * (-1.0 / K.value.width)


@triton.jit
def _tile(row_tile: tl.tensor, column_tile: tl.tensor, rows: tl.tensor, K: tl.constexpr) -> Place:
    COLUMNS: tl.constexpr = K.value.chunks * K.value.positions
    first, start = tl.cast(row_tile, tl.int64) * K.value.lines, tl.cast(column_tile, tl.int64) * COLUMNS
    width = tl.full((), K.value.width, tl.int64)
    lines, columns = tl.minimum(rows - first, K.value.lines), tl.minimum(width - start, COLUMNS)
    return Place(tl.full((), 0, tl.int64), first, lines.to(tl.int32), start, columns.to(tl.int32), width)


@triton.jit
def _columns(place: Place, K: tl.constexpr) -> tuple:
    column = tl.arange(0, K.value.positions)
    return place.start + column, column < place.positions_left


@triton.jit
def _deviation(xs: tl.tuple, CHUNK: tl.constexpr, mean: tl.tensor, K: tl.constexpr) -> tl.tensor:
    deviation = widen(xs[CHUNK]) - mean[:, None]
    if K.value.centred and (CHUNK + 1) * K.value.positions > K.value.width:
        real = CHUNK * K.value.positions + tl.arange(0, K.value.positions) < K.value.width
        deviation = tl.where(real[None, :], deviation, 0.0)
    return deviation


@triton.jit
def _statistics(mean_ptr: Pointer, rstd_ptr: Pointer, place: Place, K: tl.constexpr) -> tuple:
    row, real = lines_of(place, K)
    return load_vector(mean_ptr, row, real, 0.0)[:, None], load_vector(rstd_ptr, row, real, 1.0)[:, None]


@triton.jit
def _parameter(ptr: Pointer, place: Place, ABSENT: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    # Loaded in the chunk's shape, parameters arrive in its thread layout and skip shared memory.
    column, real = _columns(place, K)
    return load_vector(
        ptr, tl.broadcast_to(column[None, :], (K.value.lines, K.value.positions)), real[None, :], ABSENT
    )


@triton.jit
def _weight(weight_ptr: Pointer, place: Place, K: tl.constexpr) -> tl.tensor:
    weight = _parameter(weight_ptr, place, 1.0, K)
    if K.value.unit_offset:
        weight += 1.0
    return weight


@triton.jit
def _write_output(
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    normalised: tl.tensor,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    place: Place,
    K: tl.constexpr,
) -> None:
    store_chunk(
        y_ptr,
        tl.fma(normalised, _weight(weight_ptr, place, K), _parameter(bias_ptr, place, 0.0, K)),
        place,
        K,
    )
    keep(kept_ptr, scale_ptr, normalised, place, K)
