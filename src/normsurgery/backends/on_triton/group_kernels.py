"""GroupNorm with whole groups on chip. A program's channels are cut into chunks of [channels, positions].

Activations are (N, C, length) in either layout, and statistics (N, G).
"""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.activation_io import load_chunk, store_chunk, widen
from normsurgery.backends.on_triton.arithmetic import activate, divide, through_activation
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
from normsurgery.backends.on_triton.slots import Slots, by_slot, per_line, slots_of
from normsurgery.backends.on_triton.storage import keep, normalise, read_normalised
from normsurgery.backends.on_triton.tiles import Place, Pointer, below, inside, load_vector


@triton.jit(do_not_specialize=["length", "gate_stride", "shift_stride"])
def group_forward(
    x_ptr: Pointer,
    add_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    length: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    eps: tl.float32,
    K: tl.constexpr,
) -> None:
    """Normalise whole groups with one read and one write."""
    tile, slots = _whole_groups(length, K)
    count = length.to(tl.float32) * K.value.group
    xs = _load_groups(x_ptr, tile, K)
    mean = divide(_group_sums(xs, slots, K), count)
    if add_ptr is not None:
        mean += _mean_added(add_ptr, tile, slots, K)
    if x_ptr.dtype.element_ty == tl.float32:
        # 16-bit values add up almost exactly in fp32. These do not, so correct the mean.
        mean += _group_sums(_deviations(xs, add_ptr, mean, tile, slots, False, K), slots, K) / count
    rstd = tl.rsqrt(_group_sums(_deviations(xs, add_ptr, mean, tile, slots, True, K), slots, K) / count + eps)
    tl.store(mean_ptr + slots.group, mean)
    tl.store(rstd_ptr + slots.group, rstd)

    for chunk in tl.static_range(K.value.chunks):
        place = below(tile, chunk * K.value.lines)
        normalised = normalise(
            xs[chunk],
            _centre(add_ptr, mean, tile, slots, chunk, K),
            per_line(rstd, slots, chunk * K.value.lines, K),
        )
        weight, bias = load_affine(
            weight_ptr, bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, place, K
        )
        write_output(y_ptr, kept_ptr, scale_ptr, normalised, weight, bias, place, K)


@triton.jit(do_not_specialize=["length", "gate_stride", "shift_stride"])
def group_backward(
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
    parts_ptr: Pointer,
    add_parts_ptr: Pointer,
    length: tl.int32,
    gate_stride: tl.int32,
    shift_stride: tl.int32,
    K: tl.constexpr,
) -> None:
    """Make the gradients with two reads and one write. The sums and dx share each chunk's fp32 values."""
    tile, slots = _whole_groups(length, K)
    mean, rstd = load_vector(mean_ptr, slots.group, slots.real, 0.0), tl.load(rstd_ptr + slots.group)
    dys, stored = _load_groups(dy_ptr, tile, K), _load_groups(values_ptr, tile, K)
    read: tl.tuple = ()
    for chunk in tl.static_range(K.value.chunks):
        place = below(tile, chunk * K.value.lines)
        weight, bias = load_affine(
            weight_ptr, bias_ptr, gate_ptr, shift_ptr, gate_stride, shift_stride, place, K
        )
        centres = _centre(add_ptr, mean, tile, slots, chunk, K)
        rstds = per_line(rstd, slots, chunk * K.value.lines, K)
        dz, normalised = read_gradient(
            dys[chunk], stored[chunk], values_scale_ptr, centres, rstds, weight, bias, place, K
        )
        read += (
            (dz, normalised, weight.own, weight.next),
        )  # flat, since Triton 3.6 drops a nested tuple's names

    g_term = tl.zeros((K.value.slots, K.value.lines), tl.float32)
    g_xhat_term = tl.zeros((K.value.slots, K.value.lines), tl.float32)
    for chunk in tl.static_range(K.value.chunks):
        place = below(tile, chunk * K.value.lines)
        dz, normalised, weight = read[chunk][0], read[chunk][1], ByChannel(read[chunk][2], read[chunk][3])
        terms = by_channel(dz, place, K)
        dw, db = line_sums(ByChannel(terms.own * normalised, terms.next * normalised), terms, K)
        store_line_sums(parts_ptr, tile.sample, dw, db, place, K)
        g_term += by_slot(weighted(db, weight, K), slots, chunk * K.value.lines, K)
        g_xhat_term += by_slot(weighted(dw, weight, K), slots, chunk * K.value.lines, K)

    if dx_ptr is not None or add_parts_ptr is not None:
        share = -1.0 / (length.to(tl.float32) * K.value.group)
        g_terms, g_xhat_terms = tl.sum(g_term, 1) * share, tl.sum(g_xhat_term, 1) * share
        for chunk in tl.static_range(K.value.chunks):
            place = below(tile, chunk * K.value.lines)
            dx = write_input_gradient(
                dx_ptr,
                read[chunk][0],
                read[chunk][1],
                ByChannel(read[chunk][2], read[chunk][3]),
                per_line(g_terms, slots, chunk * K.value.lines, K),
                per_line(g_xhat_terms, slots, chunk * K.value.lines, K),
                per_line(rstd, slots, chunk * K.value.lines, K),
                place,
                K,
            )
            if add_parts_ptr is not None:
                store_added_gradient(add_parts_ptr, tile.sample, dx, place, K)


@triton.jit
def write_output(
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    normalised: tl.tensor,
    weight: ByChannel,
    bias: ByChannel,
    place: Place,
    K: tl.constexpr,
) -> None:
    weights, biases = over_chunk(weight, 1.0, place, K), over_chunk(bias, 1.0, place, K)
    store_chunk(y_ptr, activate(tl.fma(normalised, weights, biases), K), place, K)
    keep(kept_ptr, scale_ptr, normalised, weights, biases, place, K)


@triton.jit
def read_gradient(
    dy: tl.tensor,
    stored: tl.tensor,
    scale_ptr: Pointer,
    mean: tl.tensor,
    rstd: tl.tensor,
    weight: ByChannel,
    bias: ByChannel,
    place: Place,
    K: tl.constexpr,
) -> tuple:
    """Return the gradient before the activation, and x̂."""
    normalised = read_normalised(stored, scale_ptr, mean, rstd, place, K)
    z = tl.fma(normalised, over_chunk(weight, 1.0, place, K), over_chunk(bias, 1.0, place, K))
    return through_activation(widen(dy), z, K), normalised


@triton.jit
def write_input_gradient(
    dx_ptr: Pointer,
    dz: tl.tensor,
    normalised: tl.tensor,
    weight: ByChannel,
    g_term: tl.tensor,
    g_xhat_term: tl.tensor,
    rstd: tl.tensor,
    place: Place,
    K: tl.constexpr,
) -> ByChannel:
    """Store dx if it is wanted, and return it with zeros for padding.

    `g_term` and `g_xhat_term` are the group's means of g and g·x̂, negated, where g is dz times the weight.
    """
    dx = tl.fma(normalised, g_xhat_term * rstd, tl.fma(dz, over_chunk(weight, rstd, place, K), g_term * rstd))
    if dx_ptr is not None:
        store_chunk(dx_ptr, dx, place, K)
    return by_channel(tl.where(inside(place, K), dx, 0.0), place, K)


@triton.jit
def _whole_groups(length: tl.tensor, K: tl.constexpr) -> tuple:
    TILES: tl.constexpr = K.value.channels // K.value.tile_channels
    program = tl.program_id(0).to(tl.uint32)
    first = (program % TILES).to(tl.int32) * K.value.tile_channels
    lines = tl.full((), K.value.tile_channels, tl.int32)
    zero = tl.full((), 0, tl.int64)
    channels, group = tl.full((), K.value.channels, tl.int32), tl.full((), K.value.group, tl.int32)
    tile = Place(
        (program // TILES).to(tl.int64),
        first,
        lines,
        zero,
        length,
        length.to(tl.int64),
        zero,
        channels,
        group,
    )
    return tile, slots_of(tile, K)


@triton.jit
def _load_groups(ptr: Pointer, tile: Place, K: tl.constexpr) -> tl.tuple:
    chunks: tl.tuple = ()
    for chunk in tl.static_range(K.value.chunks):
        chunks += (load_chunk(ptr, below(tile, chunk * K.value.lines), K),)
    return chunks


@triton.jit
def _centre(
    add_ptr: Pointer, mean: tl.tensor, tile: Place, slots: Slots, CHUNK: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    place = below(tile, CHUNK * K.value.lines)
    return centre(per_line(mean, slots, CHUNK * K.value.lines, K), load_added(add_ptr, place, K), place, K)


@triton.jit
def _mean_added(add_ptr: Pointer, tile: Place, slots: Slots, K: tl.constexpr) -> tl.tensor:
    total = tl.zeros((K.value.slots, K.value.lines), tl.float32)
    for chunk in tl.static_range(K.value.chunks):
        added = load_added(add_ptr, below(tile, chunk * K.value.lines), K)
        total += by_slot(added.own, slots, chunk * K.value.lines, K)
    return divide(tl.sum(total, 1), K.value.group)


@triton.jit
def _deviations(
    xs: tl.tuple,
    add_ptr: Pointer,
    mean: tl.tensor,
    tile: Place,
    slots: Slots,
    SQUARED: tl.constexpr,
    K: tl.constexpr,
) -> tuple:
    deviations: tl.tuple = ()
    for chunk in tl.static_range(K.value.chunks):
        deviation = widen(xs[chunk]) - _centre(add_ptr, mean, tile, slots, chunk, K)
        if SQUARED:
            deviation *= deviation
        deviations += (tl.where(inside(below(tile, chunk * K.value.lines), K), deviation, 0.0),)
    return deviations


@triton.jit
def _group_sums(chunks: tl.tuple, slots: Slots, K: tl.constexpr) -> tl.tensor:
    """Add up each group, in chunks that hold zeros in their padding."""
    if K.value.slots == 1:
        # Within each thread first, so that threads exchange their sums once.
        total = widen(chunks[0])
        for chunk in tl.static_range(1, K.value.chunks):
            total += widen(chunks[chunk])
        sums = tl.zeros((1,), tl.float32) + tl.sum(total)
    else:
        total = by_slot(tl.sum(widen(chunks[0]), 1), slots, 0, K)
        for chunk in tl.static_range(1, K.value.chunks):
            total += by_slot(tl.sum(widen(chunks[chunk]), 1), slots, chunk * K.value.lines, K)
        sums = tl.sum(total, 1)
    return sums
