"""Between a GroupNorm's channels and a tile's lines, which differ only where lines are snapped."""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.tiles import in_next_channel, load_vector, store_partials


@triton.jit
def next_channel(channel: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The channel that a line may end in. A group's last line ends with the group, so it can wrap round."""
    return channel - channel % K.value.group + (channel + 1) % K.value.group


@triton.jit
def load_affine(
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, channel: tl.tensor, live: tl.tensor, K: tl.constexpr
) -> tuple:
    """The weight and bias of each line's own channel, then of the next."""
    weight = load_vector(weight_ptr, channel, live, 1.0)[:, None]
    bias = load_vector(bias_ptr, channel, live, 0.0)[:, None]
    next_weight, next_bias = weight, bias
    if K.value.snapped:
        next_weight = load_vector(weight_ptr, next_channel(channel, K), live, 1.0)[:, None]
        next_bias = load_vector(bias_ptr, next_channel(channel, K), live, 0.0)[:, None]
    return weight, bias, next_weight, next_bias


@triton.jit
def over_tile(affine: tl.tuple, place: tl.tuple, K: tl.constexpr) -> tuple:
    """The weight and bias of each element."""
    weight, bias, next_weight, next_bias = affine
    if K.value.snapped:
        beyond = in_next_channel(place, K)
        weight, bias = tl.where(beyond, next_weight, weight), tl.where(beyond, next_bias, bias)
    return weight, bias


@triton.jit
def line_sums(dz: tl.tensor, normalised: tl.tensor, place: tl.tuple, K: tl.constexpr) -> tuple:
    """What each line adds to dW and dB of its own channel, then of the next."""
    if K.value.snapped:
        beyond = in_next_channel(place, K)
        # One reduction for all four: taken in turn, their terms would wait in registers.
        parts = tl.join(tl.where(beyond, 0.0, dz), tl.where(beyond, dz, 0.0))
        both_dw, both_db = tl.split(tl.sum(tl.join(parts * normalised[:, :, None], parts), 1))
        dw, next_dw = tl.split(both_dw)
        db, next_db = tl.split(both_db)
    else:
        db = tl.sum(dz, 1)
        dw = tl.sum(dz * normalised, 1)
        next_dw, next_db = tl.zeros_like(dw), tl.zeros_like(db)
    return dw, db, next_dw, next_db


@triton.jit
def store_sums(
    parts_ptr: tl.tensor, row: tl.tensor, sums: tl.tuple, channel: tl.tensor, live: tl.tensor, K: tl.constexpr
) -> None:
    """What `line_sums` returns, in two rows where lines are snapped. The merge adds them."""
    dw, db, next_dw, next_db = sums
    if K.value.snapped:
        row *= 2
        store_partials(
            parts_ptr, row + 1, next_channel(channel, K), next_dw, next_db, live, K.value.channels, K
        )
    store_partials(parts_ptr, row, channel, dw, db, live, K.value.channels, K)
