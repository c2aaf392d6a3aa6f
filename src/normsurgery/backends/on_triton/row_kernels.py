"""LayerNorm and RMSNorm kernels. A program's columns are cut into chunks of [rows, columns].

Chunks are added up within each thread first, so that threads exchange a row's sum only once.
`rows` is the number in each of `samples`, and a program stays within one sample. All rows count as one sample
unless each has its own weight, or rows run along dimension 1. Each group of a row counts as a sample too.
"""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.activation_io import load_slice, load_trip, store_chunk, widen
from normsurgery.backends.on_triton.arithmetic import (
    activate,
    divide,
    gate_factor,
    through_activation,
    through_gate,
)
from normsurgery.backends.on_triton.parameter_sums import store_partials
from normsurgery.backends.on_triton.storage import keep, normalise, read_normalised
from normsurgery.backends.on_triton.tiles import Place, Pointer, along, lines_of, load_vector, whole_vectors

SIZES = ["rows", "samples", "gate_stride", "shift_stride"]


@triton.jit(do_not_specialize=SIZES)
def row_forward(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    residual_ptr: Pointer,  # if given, it is added to the input, and that sum is written too
    sum_ptr: Pointer,
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    rows: tl.int64,
    samples: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    eps: tl.float32,
    K: tl.constexpr,
) -> None:
    """Normalise whole rows on chip, with one read and one write."""
    sample, program, _ = _in_sample(tl.program_id(0), samples, K)
    tile = _tile(sample, program, 0, rows, K)
    row, real = lines_of(tile, K)
    xs = load_trip(x_ptr, tile, K)
    gates = load_slice(gate_ptr, tile, gate_stride, K)
    shifts = load_slice(shift_ptr, tile, shift_stride, K)
    xs = _gated_first(xs, gates, K)
    if residual_ptr is not None:
        residuals = load_trip(residual_ptr, tile, K)
        sums: tl.tuple = ()
        for chunk in tl.static_range(K.value.chunks):
            sums += ((widen(xs[chunk]) + widen(residuals[chunk])).to(x_ptr.dtype.element_ty),)
            store_chunk(sum_ptr, sums[chunk], along(tile, chunk * K.value.positions), K)
        xs = sums
    mean = tl.zeros((K.value.lines,), tl.float32)
    if K.value.centred:
        total = widen(xs[0])
        for chunk in tl.static_range(1, K.value.chunks):
            total += widen(xs[chunk])
        mean = divide(tl.sum(total, 1), K.value.width)
        if xs[0].dtype == tl.float32:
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
        weight = _weight(weight_ptr, gate_ptr, gate_stride, place, K)
        bias = _bias(bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, place, K)
        store_chunk(
            y_ptr, _output(tl.fma(normalised, weight, bias), gates[chunk], shifts[chunk], K), place, K
        )
        keep(kept_ptr, scale_ptr, normalised, weight, bias, place, K)


@triton.jit(do_not_specialize=SIZES)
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
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    rows: tl.int64,
    samples: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    K: tl.constexpr,
) -> None:
    """Retrace the first pass from its end, which is the part still in L2."""
    sample, program, _ = _in_sample(tl.num_programs(0) - 1 - tl.program_id(0), samples, K)
    tile = _tile(sample, program // K.value.column_tiles, program % K.value.column_tiles, rows, K)
    mean, rstd = _statistics(mean_ptr, rstd_ptr, tile, K)
    stored = load_trip(values_ptr, tile, K)
    gates = load_slice(gate_ptr, tile, gate_stride, K)
    shifts = load_slice(shift_ptr, tile, shift_stride, K)
    stored = _gated_first(stored, gates, K)
    for chunk in tl.static_range(K.value.chunks):
        place = along(tile, chunk * K.value.positions)
        normalised = read_normalised(stored[chunk], values_scale_ptr, mean, rstd, place, K)
        weight = _weight(weight_ptr, gate_ptr, gate_stride, place, K)
        bias = _bias(bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, place, K)
        store_chunk(
            y_ptr, _output(tl.fma(normalised, weight, bias), gates[chunk], shifts[chunk], K), place, K
        )
        keep(kept_ptr, scale_ptr, normalised, weight, bias, place, K)


@triton.jit(do_not_specialize=SIZES)
def row_partial_sums(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    values_scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    sums_ptr: Pointer,  # (2, samples, rows, splits)
    rows: tl.int64,
    samples: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    K: tl.constexpr,
) -> None:
    """Make the sums that dx needs, over every `splits`-th tile of rows that are too wide for `row_backward`."""
    sample, program, _ = _in_sample(tl.program_id(0), samples, K)
    row_tile, split = program // K.value.splits, program % K.value.splits
    first = _tile(sample, row_tile, 0, rows, K)
    mean, rstd = _statistics(mean_ptr, rstd_ptr, first, K)
    shift = tl.zeros((K.value.lines, K.value.positions), tl.float32)
    slope = shift
    for column_tile in range(split, K.value.column_tiles, K.value.splits):
        tile = _tile(sample, row_tile, column_tile, rows, K)
        dys, stored = load_trip(dy_ptr, tile, K), load_trip(values_ptr, tile, K)
        gates = load_slice(gate_ptr, tile, gate_stride, K)
        stored = _gated_first(stored, gates, K)
        for chunk in tl.static_range(K.value.chunks):
            place = along(tile, chunk * K.value.positions)
            weight = _weight(weight_ptr, gate_ptr, gate_stride, place, K)
            normalised = read_normalised(stored[chunk], values_scale_ptr, mean, rstd, place, K)
            bias = _bias(bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, place, K)
            dz = _before_activation(dys[chunk], gates[chunk], normalised, weight, bias, K)
            gradient = widen(dz) * weight
            shift += gradient
            slope = tl.fma(gradient, normalised, slope)
    row, real = lines_of(first, K)
    tl.store(sums_ptr + row * K.value.splits + split, tl.sum(slope, 1), real)
    if K.value.centred:
        tl.store(sums_ptr + (samples * rows + row) * K.value.splits + split, tl.sum(shift, 1), real)


@triton.jit(do_not_specialize=SIZES)
def row_backward(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    values_scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,  # only with an activation, or a gate after the norm
    gate_ptr: Pointer,
    shift_ptr: Pointer,  # only for each sample, before an activation
    onto_ptr: Pointer,  # added to dx
    sums_ptr: Pointer,  # from `row_partial_sums`, or None where a tile holds whole rows
    dx_ptr: Pointer,
    dgate_ptr: Pointer,
    parts_ptr: Pointer,  # partial dW and dB, a row for each stripe
    rows: tl.int64,
    samples: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    K: tl.constexpr,
) -> None:
    """Each program walks its stripe of rows from the end, adding up dW and dB in registers."""
    sample, program, programs = _in_sample(tl.program_id(0), samples, K)
    column_tile, stripe = program % K.value.column_tiles, program // K.value.column_tiles
    stripes = programs // K.value.column_tiles
    row_tiles = ((rows + (K.value.lines - 1)) // K.value.lines).to(tl.int32)
    first = _tile(sample, 0, column_tile, rows, K)
    weights: tl.tuple = ()
    for chunk in tl.static_range(K.value.chunks):
        weights += (_weight(weight_ptr, gate_ptr, gate_stride, along(first, chunk * K.value.positions), K),)
    dws: tl.tuple = ()
    for _ in tl.static_range(K.value.chunks):
        dws += (_within_thread(tl.zeros((K.value.lines, K.value.positions), tl.float32), K),)
    dbs = dws
    for row_tile in tl.range(stripe, row_tiles, stripes, num_stages=K.value.stages):
        tile = _tile(sample, row_tiles - 1 - row_tile, column_tile, rows, K)
        mean, rstd = _statistics(mean_ptr, rstd_ptr, tile, K)
        shift = tl.zeros((K.value.lines, K.value.positions), tl.float32)
        slope = shift
        dys, inputs = load_trip(dy_ptr, tile, K), load_trip(values_ptr, tile, K)
        gates = load_slice(gate_ptr, tile, gate_stride, K)
        stored = _gated_first(inputs, gates, K)
        dzs: tl.tuple = ()
        normaliseds: tl.tuple = ()
        by_gate: tl.tuple = ()  # of a product with a gate that comes first: its derivative by the gate
        new_dws: tl.tuple = ()
        new_dbs: tl.tuple = ()
        for chunk in tl.static_range(K.value.chunks):
            place = along(tile, chunk * K.value.positions)
            normalised = read_normalised(stored[chunk], values_scale_ptr, mean, rstd, place, K)
            # Held in registers like the weight, the bias would spill. So each stage prefetches it again.
            bias = _bias(bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, place, K)
            dzs += (_before_activation(dys[chunk], gates[chunk], normalised, weights[chunk], bias, K),)
            if K.value.gate_first:
                by_gate += (through_gate(widen(inputs[chunk]), widen(gates[chunk]), K),)
            elif dgate_ptr is not None:
                of_factor = widen(dys[chunk]) * tl.fma(normalised, weights[chunk], bias)
                store_chunk(dgate_ptr, through_gate(of_factor, widen(gates[chunk]), K), place, K)
            dz = widen(dzs[chunk])
            if K.value.interleaved:
                new_dws += (dws[chunk] + _within_thread(dz * normalised, K),)
            else:
                new_dws += (tl.fma(dz, normalised, dws[chunk]),)
            new_dbs += (dbs[chunk] + _within_thread(dz, K),)
            shift, slope = tl.fma(dz, weights[chunk], shift), tl.fma(dz * normalised, weights[chunk], slope)
            normaliseds += (normalised,)
        dws, dbs = new_dws, new_dbs
        if dx_ptr is not None or (dgate_ptr is not None and K.value.gate_first):
            row_slope, row_shift = _negated_mean(slope, sums_ptr, 0, tile, K), 0.0
            if K.value.centred:
                row_shift = _negated_mean(shift, sums_ptr, samples * rows, tile, K)
            if onto_ptr is not None:
                ontos = load_trip(onto_ptr, tile, K)
            for chunk in tl.static_range(K.value.chunks):
                centred = tl.fma(widen(dzs[chunk]), weights[chunk], row_shift)
                dx = tl.fma(normaliseds[chunk], row_slope, centred)
                dx = dx * rstd if onto_ptr is None else tl.fma(dx, rstd, widen(ontos[chunk]))
                place = along(tile, chunk * K.value.positions)
                if K.value.gate_first:
                    if dgate_ptr is not None:
                        store_chunk(dgate_ptr, dx * by_gate[chunk], place, K)
                    dx *= gate_factor(widen(gates[chunk]), K)
                if dx_ptr is not None:
                    store_chunk(dx_ptr, dx, place, K)
    for chunk in tl.static_range(K.value.chunks):
        column, real = _columns(along(first, chunk * K.value.positions), K)
        part = sample * stripes + stripe
        dw, db = _column_sums(dws[chunk]), _column_sums(dbs[chunk])
        store_partials(parts_ptr, part, column, dw, db, real, K.value.width, K)


@triton.jit
def _gated_first(xs: tl.tuple, gates: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """Return what is normalised."""
    if K.value.gate_first:
        products: tl.tuple = ()
        for chunk in tl.static_range(K.value.chunks):
            products += (widen(xs[chunk]) * gate_factor(widen(gates[chunk]), K),)
        xs = products
    return xs


@triton.jit
def _before_activation(
    dy: tl.tensor, gate: tl.tensor, normalised: tl.tensor, weight: tl.tensor, bias: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Return the gradient before the activation or the gate.

    Without either it keeps its dtype, which takes fewer registers.
    """
    if K.value.activation != "none":
        dy = through_activation(widen(dy), tl.fma(normalised, weight, bias), K)
    elif K.value.gate_activation != "none" and not K.value.gate_first:
        dy = widen(dy) * gate_factor(widen(gate), K)
    return dy


@triton.jit
def _column_sums(terms: tl.tensor) -> tl.tensor:
    """Add up the lines in pairs, so that each thread gets whole columns in one exchange.

    `tl.sum` would go across warps, with five times the instructions and barriers, at the end of every program.
    """
    terms = tl.trans(terms)
    for _ in tl.static_range(9):  # enough for the 512 lines of the narrowest rows
        if terms.shape[1] > 1:
            even, odd = tl.split(tl.reshape(terms, (terms.shape[0], terms.shape[1] // 2, 2)))
            terms = even + odd
    return tl.reshape(terms, (terms.shape[0],))


@triton.jit
def _within_thread(terms: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Where rows are interleaved, a thread holds a vector of them, and needs only one sum for it."""
    if K.value.interleaved:
        terms = tl.sum(
            tl.reshape(terms, (K.value.lines // K.value.vector, K.value.vector, K.value.positions)), 1
        )
    return terms


@triton.jit
def _in_sample(program: tl.tensor, samples: tl.tensor, K: tl.constexpr) -> tuple:
    """Return the program's sample, its number among that sample's programs, and how many those are."""
    sample, programs = tl.full((), 0, tl.int64), tl.num_programs(0)
    if (K.value.per_sample or K.value.modulates) or K.value.interleaved:  # Triton 3.3 takes no chain of three
        # Unsigned division takes fewer instructions.
        programs = (programs.to(tl.uint32) // samples.to(tl.uint32)).to(tl.int32)
        index = (program.to(tl.uint32) // programs.to(tl.uint32)).to(tl.int32)
        sample, program = index.to(tl.int64), program - index * programs
    return sample, program, programs


@triton.jit
def _negated_mean(
    terms: tl.tensor, sums_ptr: Pointer, first_row: tl.tensor, tile: Place, K: tl.constexpr
) -> tl.tensor:
    """Take it over whole rows: from `terms` if the tile holds them, and otherwise from the first pass."""
    if sums_ptr is not None:
        row, real = lines_of(tile, K)
        index = (first_row + row)[:, None] * K.value.splits + tl.arange(0, K.value.splits)[None, :]
        terms = load_vector(sums_ptr, index, real[:, None], 0.0)
    return tl.sum(terms, 1)[:, None] * (-1.0 / K.value.width)


@triton.jit
def _tile(
    sample: tl.tensor, row_tile: tl.tensor, column_tile: tl.tensor, rows: tl.tensor, K: tl.constexpr
) -> Place:
    COLUMNS: tl.constexpr = K.value.chunks * K.value.positions
    first, start = tl.cast(row_tile, tl.int64) * K.value.lines, tl.cast(column_tile, tl.int64) * COLUMNS
    width = tl.full((), K.value.width, tl.int64)
    lines, columns = tl.minimum(rows - first, K.value.lines), tl.minimum(width - start, COLUMNS)
    rows = tl.cast(rows, tl.int64)
    first = first * K.value.row_groups + sample if K.value.row_groups > 1 else sample * rows + first
    zero = tl.full((), 0, tl.int32)
    return Place(sample, first, lines.to(tl.int32), start, columns.to(tl.int32), width, rows, zero, zero)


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
def _parameter(
    ptr: Pointer, stride: tl.tensor, place: Place, ABSENT: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Each sample's values lie `stride` after the last one's."""
    # Loaded in the chunk's shape, parameters arrive in its thread layout and skip shared memory.
    column, real = _columns(place, K)
    if ptr is not None:
        ptr += whole_vectors(place.sample * stride, K.value.stride_multiple)
    return load_vector(
        ptr, tl.broadcast_to(column[None, :], (K.value.lines, K.value.positions)), real[None, :], ABSENT
    )


@triton.jit
def _gain(gate_ptr: Pointer, gate_stride: tl.tensor, place: Place, K: tl.constexpr) -> tl.tensor:
    gain = _parameter(gate_ptr, gate_stride, place, 0.0, K)
    return gain + 1.0 if K.value.scale_offset else gain


@triton.jit
def _weight(
    weight_ptr: Pointer, gate_ptr: Pointer, gate_stride: tl.tensor, place: Place, K: tl.constexpr
) -> tl.tensor:
    weight = _parameter(weight_ptr, K.value.width if K.value.per_sample else 0, place, 1.0, K)
    if K.value.unit_offset:
        weight += 1.0
    if K.value.modulates:
        weight *= _gain(gate_ptr, gate_stride, place, K)
    return weight


@triton.jit
def _bias(
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    gate_stride: tl.tensor,
    shift_stride: tl.tensor,
    place: Place,
    K: tl.constexpr,
) -> tl.tensor:
    bias = _parameter(bias_ptr, K.value.width if K.value.per_sample else 0, place, 0.0, K)
    if K.value.modulates:
        shift = _parameter(shift_ptr, shift_stride, place, 0.0, K)
        bias = shift if bias_ptr is None else bias * _gain(gate_ptr, gate_stride, place, K) + shift
    return bias


@triton.jit
def _output(z: tl.tensor, gate: tl.tensor, shift: tl.tensor, K: tl.constexpr) -> tl.tensor:
    y = activate(z, K)
    if K.value.gate_activation != "none" and not K.value.gate_first:
        y *= gate_factor(widen(gate), K)
    if K.value.shifts:
        y += widen(shift)
    return y
