"""GroupNorm kernels. Tiles are [channels, positions] in either layout.

Activations are (N, C, length), statistics (N, G), sums (2, N, G) and partial sums (N, rows, 1 or 2, C).
"""

from typing import TypeAlias

import triton
import triton.language as tl

from normsurgery.backends.on_triton.activation_io import load_tile, store_tile
from normsurgery.backends.on_triton.arithmetic import activate, divide, merge_lanes, through_activation
from normsurgery.backends.on_triton.channels import (
    line_sums,
    load_affine,
    next_channel,
    over_tile,
    store_sums,
)
from normsurgery.backends.on_triton.storage import keep, load_normalised
from normsurgery.backends.on_triton.tiles import aligned, in_next_channel, inside, load_vector

Pointer: TypeAlias = tl.tensor


@triton.jit(do_not_specialize=["length"])
def group_forward(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    length: tl.int64,
    eps: tl.float32,
    K: tl.constexpr,
) -> None:
    """Whole groups on chip: one read and one write."""
    place, channel, live, group = _whole_groups(length, K)
    count = length.to(tl.float32) * K.value.group
    mask = inside(place, K)
    x = load_tile(x_ptr, place, K).to(tl.float32)
    mean = divide(_per_group(tl.sum(x, 1), K), count)
    centred = tl.where(mask, x - _per_line(mean, K), 0.0)
    if x_ptr.dtype.element_ty == tl.float32:
        # 16-bit values add up almost exactly in fp32. These do not, so correct the mean.
        correction = _per_group(tl.sum(centred, 1), K) / count
        centred = tl.where(mask, centred - _per_line(correction, K), 0.0)
        mean += correction
    rstd = tl.rsqrt(_per_group(tl.sum(centred * centred, 1), K) / count + eps)
    tl.store(mean_ptr + group, mean)
    tl.store(rstd_ptr + group, rstd)

    normalised = centred * _per_line(rstd, K)
    weight, bias = over_tile(load_affine(weight_ptr, bias_ptr, channel, live, K), place, K)
    store_tile(y_ptr, activate(normalised * weight + bias, K), place, K)
    keep(kept_ptr, scale_ptr, normalised, place, K)


@triton.jit(do_not_specialize=["length"])
def group_backward(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    dx_ptr: Pointer,
    parts_ptr: Pointer,
    length: tl.int64,
    K: tl.constexpr,
) -> None:
    """Whole groups on chip: two reads and one write."""
    place, channel, live, group = _whole_groups(length, K)
    mean = _per_line(load_vector(mean_ptr, group, group >= 0, 0.0), K)
    rstd = _per_line(tl.load(rstd_ptr + group), K)
    affine = load_affine(weight_ptr, bias_ptr, channel, live, K)
    dz, normalised, _ = _load_backward(dy_ptr, values_ptr, scale_ptr, mean, rstd, affine, place, K)

    dw, db, next_dw, next_db = line_sums(dz, normalised, place, K)
    store_sums(parts_ptr, place[0], (dw, db, next_dw, next_db), channel, live, K)
    if dx_ptr is not None:
        count = length.to(tl.float32) * K.value.group
        share = load_vector(weight_ptr, channel, live, 1.0) / count
        shift, slope = db * share, dw * share
        if K.value.snapped:
            share = load_vector(weight_ptr, next_channel(channel, K), live, 1.0) / count
            shift += next_db * share
            slope += next_dw * share
        shift, slope = _per_line(_per_group(shift, K), K), _per_line(_per_group(slope, K), K)
        # A zero that the compiler cannot see. It would otherwise hold every element's offset, mask and
        # weight in registers through the sums, and spill.
        zero = tl.program_id(1) * K.value.vector
        place = _advance(place, zero, K)
        weight, _ = over_tile(load_affine(weight_ptr, None, channel + zero, live, K), place, K)
        store_tile(dx_ptr, (dz * weight - shift - normalised * slope) * rstd, place, K)


@triton.jit(do_not_specialize=["length", "span"])
def group_partial_moments(
    x_ptr: Pointer,
    moments_ptr: Pointer,  # (N, splits, 2, C): the mean, then M2
    length: tl.int64,
    span: tl.int64,
    K: tl.constexpr,
) -> None:
    """Welford's update in every lane, so that the loop needs no exchange between threads."""
    strip, channel, live, row = _strip(tl.program_id(0), length, span, K)
    mean = tl.zeros((K.value.lines, K.value.steps), tl.float32)
    m2 = tl.zeros((K.value.lines, K.value.steps), tl.float32)
    chunks = _chunks(strip, span, K)
    for chunk in range(chunks):
        place = _advance(strip, chunk, K)
        x = tl.where(inside(place, K), load_tile(x_ptr, place, K).to(tl.float32), mean)
        deviation = x - mean
        mean += deviation * (1.0 / (chunk + 1))
        m2 += deviation * (x - mean)
    count = (chunks - 1 + inside(_advance(strip, chunks - 1, K), K).to(tl.int32)).to(tl.float32)
    line_mean, line_m2 = merge_lanes(count, mean, m2)
    tl.store(moments_ptr + 2 * row * K.value.channels + channel, line_mean, live)
    tl.store(moments_ptr + (2 * row + 1) * K.value.channels + channel, line_m2, live)


@triton.jit(do_not_specialize=["length", "span"])
def group_apply(
    values_ptr: Pointer,
    values_scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    y_ptr: Pointer,
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    length: tl.int64,
    span: tl.int64,
    K: tl.constexpr,
) -> None:
    """Retraces the first pass from its end, which is the part still in L2."""
    strip, channel, live, _ = _strip(tl.num_programs(0) - 1 - tl.program_id(0), length, span, K)
    mean, rstd = _gather(mean_ptr, strip, channel, live, K), _gather(rstd_ptr, strip, channel, live, K)
    affine = load_affine(weight_ptr, bias_ptr, channel, live, K)
    chunks = _chunks(strip, span, K)
    for chunk in range(chunks):
        place = _advance(strip, chunks - 1 - chunk, K)
        weight, bias = over_tile(affine, place, K)
        normalised = load_normalised(values_ptr, values_scale_ptr, mean, rstd, place, K)
        store_tile(y_ptr, activate(normalised * weight + bias, K), place, K)
        keep(kept_ptr, scale_ptr, normalised, place, K)


@triton.jit(do_not_specialize=["length", "span"])
def group_partial_sums(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    parts_ptr: Pointer,
    length: tl.int64,
    span: tl.int64,
    K: tl.constexpr,
) -> None:
    """Partial dW and dB. Weighted by the channel's weight, they are also the sums that dx needs."""
    strip, channel, live, row = _strip(tl.program_id(0), length, span, K)
    mean, rstd = _gather(mean_ptr, strip, channel, live, K), _gather(rstd_ptr, strip, channel, live, K)
    affine = load_affine(weight_ptr, bias_ptr, channel, live, K)
    dw = tl.zeros((K.value.lines, K.value.steps), tl.float32)
    db = tl.zeros((K.value.lines, K.value.steps), tl.float32)
    next_dw = tl.zeros((K.value.lines,), tl.float32)
    next_db = tl.zeros((K.value.lines,), tl.float32)
    for chunk in range(_chunks(strip, span, K)):
        place = _advance(strip, chunk, K)
        dz, normalised, _ = _load_backward(dy_ptr, values_ptr, scale_ptr, mean, rstd, affine, place, K)
        if K.value.snapped:
            # Only a line's last vector can leave its channel, so other chunks need no sum across threads.
            if place[3] + K.value.steps + K.value.vector > length:
                beyond = in_next_channel(place, K)
                next_dw += tl.sum(tl.where(beyond, dz * normalised, 0.0), 1)
                next_db += tl.sum(tl.where(beyond, dz, 0.0), 1)
                dz = tl.where(beyond, 0.0, dz)
        dw += dz * normalised
        db += dz
    store_sums(parts_ptr, row, (tl.sum(dw, 1), tl.sum(db, 1), next_dw, next_db), channel, live, K)


@triton.jit(do_not_specialize=["length", "span", "groups"])
def group_input_gradient(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    scale_ptr: Pointer,
    mean_ptr: Pointer,
    rstd_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    sums_ptr: Pointer,
    dx_ptr: Pointer,
    length: tl.int64,
    span: tl.int64,
    groups: tl.int64,
    share: tl.float32,
    K: tl.constexpr,
) -> None:
    """Retraces the first pass from its end. `share` is one over the size of a group."""
    strip, channel, live, _ = _strip(tl.num_programs(0) - 1 - tl.program_id(0), length, span, K)
    mean, rstd = _gather(mean_ptr, strip, channel, live, K), _gather(rstd_ptr, strip, channel, live, K)
    shift = _gather(sums_ptr, strip, channel, live, K) * share
    slope = _gather(sums_ptr + groups, strip, channel, live, K) * share
    affine = load_affine(weight_ptr, bias_ptr, channel, live, K)
    chunks = _chunks(strip, span, K)
    for chunk in range(chunks):
        place = _advance(strip, chunks - 1 - chunk, K)
        dz, normalised, weight = _load_backward(dy_ptr, values_ptr, scale_ptr, mean, rstd, affine, place, K)
        store_tile(dx_ptr, (dz * weight - shift - normalised * slope) * rstd, place, K)


@triton.jit
def _load_backward(
    dy_ptr: Pointer,
    values_ptr: Pointer,
    scale_ptr: Pointer,
    mean: tl.tensor,
    rstd: tl.tensor,
    affine: tl.tuple,
    place: tl.tuple,
    K: tl.constexpr,
) -> tuple:
    """The gradient before the activation, x̂, and the weight."""
    # First, or the compiler leaves this load until after the activation, where nothing hides its latency.
    dy = load_tile(dy_ptr, place, K)
    normalised = load_normalised(values_ptr, scale_ptr, mean, rstd, place, K)
    weight, bias = over_tile(affine, place, K)
    return through_activation(dy.to(tl.float32), normalised * weight + bias, K), normalised, weight


@triton.jit
def _whole_groups(length: tl.tensor, K: tl.constexpr) -> tuple:
    """This program's place, its channels, which of them are real, and its groups."""
    LINES: tl.constexpr = K.value.tile_groups * K.value.group
    TILES: tl.constexpr = K.value.channels // LINES
    program = tl.program_id(0)
    first = program % TILES * LINES
    line = tl.arange(0, K.value.lines)
    sample = (program // TILES).to(tl.int64)
    place = (sample, first, tl.full((), LINES, tl.int32), tl.full((), 0, tl.int32), aligned(length, K))
    group = program.to(tl.int64) * K.value.tile_groups + tl.arange(0, K.value.tile_groups)
    return place, first + line, line < LINES, group


@triton.jit
def _membership(K: tl.constexpr) -> tl.tensor:
    return tl.arange(0, K.value.tile_groups)[:, None] == tl.arange(0, K.value.lines)[None, :] // K.value.group


@triton.jit
def _per_group(line_sums: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(_membership(K), line_sums[None, :], 0.0), 1)


@triton.jit
def _per_line(group_values: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if K.value.tile_groups > 1:
        line_values = tl.sum(tl.where(_membership(K), group_values[:, None], 0.0), 0)[:, None]
    else:
        line_values = tl.sum(group_values, 0)
    return line_values


@triton.jit
def _strip(program: tl.tensor, length: tl.tensor, span: tl.tensor, K: tl.constexpr) -> tuple:
    """The place where a program's span begins, its channels, which are real, and its row of partials."""
    TILES: tl.constexpr = (K.value.channels + K.value.lines - 1) // K.value.lines
    splits = ((length + span - 1) // span).to(tl.int32)
    # Neighbouring programs take neighbouring memory.
    if K.value.interleaved:
        tile, split = program % TILES, program // TILES % splits
    else:
        tile, split = program // splits % TILES, program % splits
    sample = (program // (splits * TILES)).to(tl.int64)
    first = tile * K.value.lines
    channel = first + tl.arange(0, K.value.lines)
    start = split.to(tl.int64) * (span // K.value.steps) * K.value.steps
    place = (sample, first, K.value.channels - first, start, aligned(length, K))
    return place, channel, channel < K.value.channels, sample * splits + split


@triton.jit
def _chunks(strip: tl.tuple, span: tl.tensor, K: tl.constexpr) -> tl.tensor:
    _, _, _, start, length = strip
    return ((tl.minimum(length - start, span) + (K.value.steps - 1)) // K.value.steps).to(tl.int32)


@triton.jit
def _advance(strip: tl.tuple, chunk: tl.tensor, K: tl.constexpr) -> tuple:
    sample, first, live, start, length = strip
    return sample, first, live, start + tl.cast(chunk, tl.int64) * K.value.steps, length


@triton.jit
def _gather(ptr: Pointer, strip: tl.tuple, channel: tl.tensor, live: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A value for each group, spread over the tile's channels."""
    group = strip[0] * (K.value.channels // K.value.group) + channel // K.value.group
    return load_vector(ptr, group, live, 0.0)[:, None]
