"""Between a GroupNorm's channels and a chunk's lines, which differ only where lines are snapped.

A channel of 26 × 38 has 988 values, or 123½ vectors of 8, so the first line also takes 4 values of the second
channel. The statistics cover the whole group and do not change. But those 4 values get the next channel's weight and
bias, and their share of dW and dB goes to a second row of partial sums.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from normsurgery.backends.on_triton.parameter_sums import store_partials
from normsurgery.backends.on_triton.tiles import (
    Place,
    Pointer,
    in_next_channel,
    lines_of,
    load_vector,
    store_vector,
)


class ByChannel(NamedTuple):
    """A value for each line's own channel, and one for the channel that a snapped line may end in."""

    own: tl.tensor
    next: tl.tensor


@triton.jit
def _next_channel(channel: tl.tensor, place: Place) -> tl.tensor:
    """A group's last line ends with the group, so it can wrap round."""
    following = channel.to(tl.uint32) + 1
    return tl.where(following % place.group.to(tl.uint32) == 0, channel + 1 - place.group, channel + 1)


@triton.jit
def load_affine(
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    shift_ptr: Pointer,
    gate_stride: tl.tensor,
    shift_stride: tl.tensor,
    place: Place,
    K: tl.constexpr,
) -> tuple:
    """Return the weight and the bias, with the sample's scale and shift folded in."""
    stride = place.channels if K.value.per_sample else 0
    weight = _load_channels(weight_ptr, stride, place, 1.0, K)
    bias = _load_channels(bias_ptr, stride, place, 0.0, K)
    if K.value.modulates:
        gain = _load_channels(gate_ptr, gate_stride, place, 0.0, K)
        if K.value.scale_offset:
            gain = ByChannel(gain.own + 1.0, gain.next + 1.0)
        shift = _load_channels(shift_ptr, shift_stride, place, 0.0, K)
        weight = ByChannel(weight.own * gain.own, weight.next * gain.next)
        bias = ByChannel(bias.own * gain.own + shift.own, bias.next * gain.next + shift.next)
    return weight, bias


@triton.jit
def load_added(ptr: Pointer, place: Place, K: tl.constexpr) -> ByChannel:
    """Load what is added to each of the sample's channels before the norm."""
    return _load_channels(ptr, place.channels, place, 0.0, K)


@triton.jit
def centre(mean: tl.tensor, added: ByChannel, place: Place, K: tl.constexpr) -> tl.tensor:
    """Return what to subtract from the input. Taking the added value off the mean saves a sum for each element."""
    if K.value.adds:
        mean = mean - over_chunk(added, 1.0, place, K)
    return mean


@triton.jit
def _load_channels(
    ptr: Pointer, stride: tl.tensor, place: Place, ABSENT: tl.constexpr, K: tl.constexpr
) -> ByChannel:
    """Each sample's values lie `stride` after the last one's."""
    if ptr is not None:
        ptr += place.sample * stride
    channel, real = lines_of(place, K)
    own = load_vector(ptr, channel, real, ABSENT)
    following = own
    if K.value.snapped:
        following = load_vector(ptr, _next_channel(channel, place), real, ABSENT)
    return ByChannel(own, following)


@triton.jit
def over_chunk(parameter: ByChannel, factor: tl.tensor, place: Place, K: tl.constexpr) -> tl.tensor:
    """Each element's parameter, times a factor for its line."""
    values = parameter.own[:, None] * factor
    if K.value.snapped:
        values = tl.where(in_next_channel(place, K), parameter.next[:, None] * factor, values)
    return values


@triton.jit
def by_channel(terms: tl.tensor, place: Place, K: tl.constexpr) -> ByChannel:
    own, following = terms, tl.zeros_like(terms)
    if K.value.snapped:
        beyond = in_next_channel(place, K)
        own, following = tl.where(beyond, 0.0, terms), tl.where(beyond, terms, 0.0)
    return ByChannel(own, following)


@triton.jit
def line_sums(dw: ByChannel, db: ByChannel, K: tl.constexpr) -> tuple:
    """Add up each line's dW and dB in one reduction, so that warps wait for each other once."""
    own = tl.join(dw.own, db.own)
    if K.value.snapped:
        own, following = tl.split(tl.sum(tl.join(own, tl.join(dw.next, db.next)), 1))
    else:
        own = tl.sum(own, 1)
        following = own
    own_dw, own_db = tl.split(own)
    next_dw, next_db = tl.split(following)
    return ByChannel(own_dw, next_dw), ByChannel(own_db, next_db)


@triton.jit
def weighted(sums: ByChannel, weight: ByChannel, K: tl.constexpr) -> tl.tensor:
    """A line's share of dW or dB, times the weight, is its share of a sum that dx needs."""
    total = sums.own * weight.own
    if K.value.snapped:
        total = tl.fma(sums.next, weight.next, total)
    return total


@triton.jit
def store_line_sums(
    parts_ptr: Pointer, row: tl.tensor, dw: ByChannel, db: ByChannel, place: Place, K: tl.constexpr
) -> None:
    """Store a row of partial dW and dB, or two rows where lines are snapped."""
    channel, real = lines_of(place, K)
    if K.value.snapped:
        row *= 2
        store_partials(
            parts_ptr, row + 1, _next_channel(channel, place), dw.next, db.next, real, place.channels, K
        )
    store_partials(parts_ptr, row, channel, dw.own, db.own, real, place.channels, K)


@triton.jit
def store_added_gradient(ptr: Pointer, row: tl.tensor, dx: ByChannel, place: Place, K: tl.constexpr) -> None:
    """Store each channel's sum of dx in that row of (rows, C), or in two rows where lines are snapped."""
    channel, real = lines_of(place, K)
    if K.value.snapped:
        row *= 2
        store_vector(
            ptr + (row + 1) * place.channels, _next_channel(channel, place), tl.sum(dx.next, 1), real
        )
    store_vector(ptr + row * place.channels, channel, tl.sum(dx.own, 1), real)
