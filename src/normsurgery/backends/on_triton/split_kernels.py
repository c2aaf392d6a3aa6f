"""GroupNorm in two passes, for groups that are split over programs.

A program walks one span of positions in one tile of channels. The first pass writes partials for each group
(see `slots`). The second merges them itself if it is handed them, and otherwise reads merged values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from normsurgery.backends.on_triton.activation_io import load_trip, widen
from normsurgery.backends.on_triton.arithmetic import merge_lanes, reciprocal
from normsurgery.backends.on_triton.channels import (
    ByChannel,
    by_channel,
    centre,
    line_sums,
    load_added,
    load_affine,
    over_chunk,
    store_added_gradient,
    store_line_sums,
    weighted,
)
from normsurgery.backends.on_triton.group_kernels import read_gradient, write_input_gradient, write_output
from normsurgery.backends.on_triton.parameter_sums import sum_columns, sum_modulated
from normsurgery.backends.on_triton.slots import (
    by_slot,
    first_group,
    load_group_partials,
    per_line,
    slots_of,
    store_group_partials,
    whole_groups,
)
from normsurgery.backends.on_triton.storage import read_normalised
from normsurgery.backends.on_triton.tiles import (
    Place,
    Pointer,
    along,
    inside,
    line_lengths,
    lines_of,
    load_vector,
    whole_vectors,
)

# These are arguments, so that all shapes share a few variants.
SIZES = ["length", "span_length", "splits", "channels", "group", "reach", "gate_stride", "shift_stride"]


class Span(NamedTuple):
    place: Place  # of its first trip
    tile: tl.tensor
    split: tl.tensor
    trips: tl.tensor


@triton.jit(do_not_specialize=SIZES)
def group_partial_moments(
    x_ptr: Pointer,
    add_ptr: Pointer,
    moments_ptr: Pointer,  # group partials: count, mean and M2
    length: tl.int64,
    span_length: tl.int32,
    splits: tl.int32,
    channels: tl.int32,
    group: tl.int32,
    reach: tl.int32,
    K: tl.constexpr,
) -> None:
    """Run Welford's update in every lane, so that the loop needs no exchange between threads."""
    span = _span(tl.program_id(0), length, span_length, splits, channels, group, K)
    mean = tl.zeros((K.value.lines, K.value.positions), tl.float32)
    m2 = tl.zeros((K.value.lines, K.value.positions), tl.float32)
    seen, added = tl.zeros((), tl.float32), load_added(add_ptr, span.place, K)
    for trip in range(span.trips):
        first = _trip(span, trip, K)
        xs = load_trip(x_ptr, first, K)
        for chunk in tl.static_range(K.value.chunks):
            place, x = along(first, chunk * K.value.positions), widen(xs[chunk])
            if add_ptr is not None:
                x += over_chunk(added, 1.0, place, K)
            x = tl.where(inside(place, K), x, mean)
            deviation = x - mean
            seen += 1.0
            # The first share must be exactly 1, or the first M2 would grow with the square of the mean.
            share = 1.0 / seen if chunk == 0 else reciprocal(seen)
            mean = tl.fma(deviation, share, mean)
            m2 = tl.fma(deviation, x - mean, m2)
    # Lines that are padding have counts too, but belong to no group.
    lengths = line_lengths(span.place, K)
    lane = tl.arange(0, K.value.positions)[None, :]
    count = (lengths[:, None] - lane + (K.value.positions - 1)).to(tl.uint32) // K.value.positions
    line_mean, line_m2 = merge_lanes(count.to(tl.float32), mean, m2, lengths.to(tl.float32))
    slots = slots_of(span.place, K)
    counts = by_slot(lengths.to(tl.float32), slots, 0, K)
    total = tl.sum(counts, 1)
    group_mean, group_m2 = merge_lanes(
        counts, by_slot(line_mean, slots, 0, K), by_slot(line_m2, slots, 0, K), total
    )
    moments = total, group_mean, group_m2
    store_group_partials(moments_ptr, moments, slots, span.tile, span.split, splits, reach, K)


@triton.jit(do_not_specialize=SIZES)
def group_apply(
    values_ptr: Pointer,
    values_scale_ptr: Pointer,
    add_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    moments_ptr: Pointer,  # if given, the statistics are written, not read
    length: tl.int64,
    span_length: tl.int32,
    splits: tl.int32,
    channels: tl.int32,
    group: tl.int32,
    reach: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    eps: tl.float32,
    K: tl.constexpr,
) -> None:
    """Retrace the first pass from its end, which is the part still in L2."""
    span = _span(tl.num_programs(0) - 1 - tl.program_id(0), length, span_length, splits, channels, group, K)
    weight, bias = load_affine(
        weight_ptr, bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, span.place, K
    )
    added = load_added(add_ptr, span.place, K)
    if moments_ptr is None:
        mean, rstd = _gather(mean_ptr, span.place, K), _gather(rstd_ptr, span.place, K)
    else:
        # Every program of a group does the same sums in the same order, and the first stores the result.
        slots = slots_of(span.place, K)
        counts, means, m2s = load_group_partials(
            moments_ptr, 3, slots, tl.arange(0, K.value.merged), splits, reach, K
        )
        count = tl.sum(counts, 1)
        group_mean, m2 = merge_lanes(counts, means, m2s, count)
        mean = per_line(group_mean, slots, 0, K)
        rstd = per_line(tl.rsqrt(m2 / tl.maximum(count, 1.0) + eps), slots, 0, K)
        _scatter(mean_ptr, mean, span, K)
        _scatter(rstd_ptr, rstd, span, K)
    for trip in range(span.trips):
        first = _trip(span, span.trips - 1 - trip, K)
        stored = load_trip(values_ptr, first, K)
        for chunk in tl.static_range(K.value.chunks):
            place = along(first, chunk * K.value.positions)
            normalised = read_normalised(
                stored[chunk], values_scale_ptr, centre(mean, added, place, K), rstd, place, K
            )
            write_output(y_ptr, kept_ptr, scale_ptr, normalised, weight, bias, place, K)


@triton.jit(do_not_specialize=SIZES)
def group_partial_sums(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    values_scale_ptr: Pointer,
    add_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    parts_ptr: Pointer,  # partial dW and dB
    group_parts_ptr: Pointer,  # group partials: Σg and Σg·x̂
    length: tl.int64,
    span_length: tl.int32,
    splits: tl.int32,
    channels: tl.int32,
    group: tl.int32,
    reach: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    K: tl.constexpr,
) -> None:
    span = _span(tl.program_id(0), length, span_length, splits, channels, group, K)
    mean, rstd = _gather(mean_ptr, span.place, K), _gather(rstd_ptr, span.place, K)
    weight, bias = load_affine(
        weight_ptr, bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, span.place, K
    )
    added = load_added(add_ptr, span.place, K)
    dw = tl.zeros((K.value.lines, K.value.positions), tl.float32)
    db, next_dw, next_db = dw, dw, dw
    for trip in range(span.trips):
        first = _trip(span, trip, K)
        dys, stored = load_trip(dy_ptr, first, K), load_trip(values_ptr, first, K)
        for chunk in tl.static_range(K.value.chunks):
            place = along(first, chunk * K.value.positions)
            dz, normalised = read_gradient(
                dys[chunk],
                stored[chunk],
                values_scale_ptr,
                centre(mean, added, place, K),
                rstd,
                weight,
                bias,
                place,
                K,
            )
            terms = by_channel(dz, place, K)
            dw, db = tl.fma(terms.own, normalised, dw), db + terms.own
            if K.value.snapped:
                next_dw, next_db = tl.fma(terms.next, normalised, next_dw), next_db + terms.next
    line_dw, line_db = line_sums(ByChannel(dw, next_dw), ByChannel(db, next_db), K)
    store_line_sums(parts_ptr, span.place.sample * splits + span.split, line_dw, line_db, span.place, K)
    if group_parts_ptr is not None:
        slots = slots_of(span.place, K)
        g_term = tl.sum(by_slot(weighted(line_db, weight, K), slots, 0, K), 1)
        g_xhat_term = tl.sum(by_slot(weighted(line_dw, weight, K), slots, 0, K), 1)
        store_group_partials(
            group_parts_ptr, (g_term, g_xhat_term), slots, span.tile, span.split, splits, reach, K
        )


@triton.jit(do_not_specialize=[*SIZES, "summers", "part_rows", "part_samples"])
def group_input_gradient(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    values_scale_ptr: Pointer,
    add_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    dx_ptr: Pointer,
    sums_ptr: Pointer,  # (N, G, 2), or None to merge `group_parts_ptr`
    group_parts_ptr: Pointer,
    parts_ptr: Pointer,
    dw_ptr: Pointer,
    db_ptr: Pointer,
    dgate_ptr: Pointer,
    dshift_ptr: Pointer,
    add_parts_ptr: Pointer,
    length: tl.int64,
    span_length: tl.int32,
    splits: tl.int32,
    channels: tl.int32,
    group: tl.int32,
    reach: tl.int32,
    summers: tl.int32,
    part_rows: tl.int32,
    part_samples: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    share: tl.float32,  # one over the size of a group
    K: tl.constexpr,
) -> None:
    """Retrace the first pass from its end. The first `summers` programs add up dW and dB, to save a launch."""
    if tl.program_id(0) < summers:
        if K.value.modulates:
            sum_modulated(
                parts_ptr,
                dw_ptr,
                db_ptr,
                dgate_ptr,
                dshift_ptr,
                weight_ptr,
                bias_ptr,
                gate_ptr,
                gate_stride,
                tl.program_id(0),
                part_rows,
                part_samples,
                channels,
                K,
            )
        else:
            sum_columns(parts_ptr, dw_ptr, db_ptr, tl.program_id(0), part_rows, channels, K)
    else:
        span = _span(
            tl.num_programs(0) - 1 - tl.program_id(0), length, span_length, splits, channels, group, K
        )
        mean, rstd = _gather(mean_ptr, span.place, K), _gather(rstd_ptr, span.place, K)
        weight, bias = load_affine(
            weight_ptr, bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, span.place, K
        )
        added, slots = load_added(add_ptr, span.place, K), slots_of(span.place, K)
        if sums_ptr is None:
            g_terms, g_xhat_terms = load_group_partials(
                group_parts_ptr, 2, slots, tl.arange(0, K.value.merged), splits, reach, K
            )
            sum_g, sum_g_xhat = tl.sum(g_terms, 1), tl.sum(g_xhat_terms, 1)
        else:
            sum_g = load_vector(sums_ptr, 2 * slots.group, slots.real, 0.0)
            sum_g_xhat = load_vector(sums_ptr, 2 * slots.group + 1, slots.real, 0.0)
        g_term, g_xhat_term = (
            per_line(sum_g * -share, slots, 0, K),
            per_line(sum_g_xhat * -share, slots, 0, K),
        )
        own_dx = tl.zeros((K.value.lines, K.value.positions), tl.float32)
        next_dx = own_dx
        for trip in range(span.trips):
            first = _trip(span, span.trips - 1 - trip, K)
            dys, stored = load_trip(dy_ptr, first, K), load_trip(values_ptr, first, K)
            for chunk in tl.static_range(K.value.chunks):
                place = along(first, chunk * K.value.positions)
                dz, normalised = read_gradient(
                    dys[chunk],
                    stored[chunk],
                    values_scale_ptr,
                    centre(mean, added, place, K),
                    rstd,
                    weight,
                    bias,
                    place,
                    K,
                )
                dx = write_input_gradient(dx_ptr, dz, normalised, weight, g_term, g_xhat_term, rstd, place, K)
                if add_parts_ptr is not None:
                    own_dx, next_dx = own_dx + dx.own, next_dx + dx.next
        if add_parts_ptr is not None:
            row = span.place.sample * splits + span.split
            store_added_gradient(add_parts_ptr, row, ByChannel(own_dx, next_dx), span.place, K)


@triton.jit
def _span(
    program: tl.tensor,
    length: tl.tensor,
    span_length: tl.tensor,
    splits: tl.tensor,
    channels: tl.tensor,
    group: tl.tensor,
    K: tl.constexpr,
) -> Span:
    if K.value.interleaved:  # where every address depends on them, so they pay as constants
        channels, group = tl.full((), K.value.channels, tl.int32), tl.full((), K.value.group, tl.int32)
    # Unsigned division takes fewer instructions. Neighbouring programs take neighbouring memory.
    index, count = program.to(tl.uint32), splits.to(tl.uint32)
    tiles = (channels + (K.value.lines - 1)).to(tl.uint32) // K.value.lines
    if K.value.interleaved:
        tile, split, sample = index % tiles, index // tiles % count, index // tiles // count
    else:
        tile, split, sample = index // count % tiles, index % count, index // count // tiles
    TRIP: tl.constexpr = K.value.chunks * K.value.positions
    first, start = tile.to(tl.int32) * K.value.lines, split.to(tl.int64) * whole_vectors(span_length, TRIP)
    left = tl.minimum(length - start, span_length).to(tl.int32)
    trips = ((left + (TRIP - 1)).to(tl.uint32) // TRIP).to(tl.int32)
    place = Place(sample.to(tl.int64), first, channels - first, start, left, length, length, channels, group)
    return Span(place, tile.to(tl.int32), split.to(tl.int32), trips)


@triton.jit
def _trip(span: Span, trip: tl.tensor, K: tl.constexpr) -> Place:
    return along(span.place, trip * (K.value.chunks * K.value.positions))


@triton.jit
def _scatter(ptr: Pointer, values: tl.tensor, span: Span, K: tl.constexpr) -> None:
    """Store each group's value from its first line, so that what is stored is the very value that was used."""
    channel, real = lines_of(span.place, K)
    group = whole_groups(channel, span.place.group)
    stores = real & (group * span.place.group == channel) & (span.split == 0)
    ptr += first_group(span.place)
    tl.store(ptr + group[:, None], values, stores[:, None])


@triton.jit
def _gather(ptr: Pointer, place: Place, K: tl.constexpr) -> tl.tensor:
    """Return a value for each group, spread over the tile's channels."""
    channel, real = lines_of(place, K)
    group = whole_groups(channel, place.group)
    if ptr is not None:
        ptr += first_group(place)
    return load_vector(ptr, group, real, 0.0)[:, None]
