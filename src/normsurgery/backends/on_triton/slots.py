"""Between a program's lines and its groups, each of which has a *slot*.

A split group has a partial for each tile of channels that it lies in, and each span of positions. They are
stored as (N, G, terms, reach × splits), where a group that lies in fewer tiles leaves its end unused.
`reach` is the most tiles that one group lies in.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from normsurgery.backends.on_triton.tiles import Place, Pointer


class Slots(NamedTuple):
    group: tl.tensor  # int64: counted through the whole batch
    first_channel: tl.tensor  # int32: of the group, in its sample
    real: tl.tensor
    phase: tl.tensor  # how far into its group the program's first line is
    size: tl.tensor  # int32: channels in a group


@triton.jit
def slots_of(place: Place, K: tl.constexpr) -> Slots:
    first = whole_groups(place.first_line, place.group)
    index = first + tl.arange(0, K.value.slots)
    first_channel = index * place.group
    real = first_channel < place.first_line + tl.minimum(place.lines_left, K.value.tile_channels)
    phase = place.first_line - first * place.group
    if K.value.tile_channels == K.value.slots * K.value.group:  # the tile holds whole groups
        phase = tl.full((), 0, tl.int32)
    return Slots(first_group(place) + index, first_channel, real, phase, place.group)


@triton.jit
def whole_groups(channels: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Divide without a sign, which takes fewer instructions."""
    return (channels.to(tl.uint32) // group.to(tl.uint32)).to(tl.int32)


@triton.jit
def first_group(place: Place) -> tl.tensor:
    """Return the number of the sample's first group in the whole batch."""
    return place.sample * whole_groups(place.channels, place.group)


@triton.jit
def members(slots: Slots, first_line: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """[slots, lines]: which lines belong to each group, for the chunk that begins `first_line` into the tile."""
    within = slots.phase + first_line + tl.arange(0, K.value.lines)[None, :]
    within -= tl.arange(0, K.value.slots)[:, None] * slots.size
    return within.to(tl.uint32) < slots.size.to(tl.uint32)


@triton.jit
def by_slot(line_values: tl.tensor, slots: Slots, first_line: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Spread the values over [slots, lines], with zeros for the lines of other groups."""
    return tl.where(members(slots, first_line, K), line_values[None, :], 0.0)


@triton.jit
def per_line(slot_values: tl.tensor, slots: Slots, first_line: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if K.value.slots == 1:
        line_values = tl.sum(slot_values, 0)
    else:
        line_values = tl.sum(tl.where(members(slots, first_line, K), slot_values[:, None], 0.0), 0)[:, None]
    return line_values


@triton.jit
def tiles_of(slots: Slots, K: tl.constexpr) -> tuple:
    """Return the first tile that each group lies in, and how many it does."""
    first = slots.first_channel.to(tl.uint32) // K.value.tile_channels
    last = (slots.first_channel + slots.size - 1).to(tl.uint32) // K.value.tile_channels
    return first.to(tl.int32), (last - first + 1).to(tl.int32)


@triton.jit
def store_group_partials(
    ptr: Pointer,
    terms: tl.tuple,
    slots: Slots,
    tile: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    reach: tl.tensor,
    K: tl.constexpr,
) -> None:
    first_tile, _ = tiles_of(slots, K)
    room = reach * splits
    ptr += slots.group * len(terms) * room + ((tile - first_tile) * splits + split)
    for term in tl.static_range(len(terms)):
        tl.store(ptr + term * room, terms[term], slots.real)


@triton.jit
def load_group_partials(
    ptr: Pointer,
    TERMS: tl.constexpr,
    slots: Slots,
    index: tl.tensor,
    splits: tl.tensor,
    reach: tl.tensor,
    K: tl.constexpr,
) -> tuple:
    """Each term as [slots, index], with zeros where a group has no more."""
    _, tiles = tiles_of(slots, K)
    mask = index[None, :] < tl.where(slots.real, tiles * splits, 0)[:, None]
    room = reach * splits
    ptr += (slots.group * TERMS * room)[:, None] + index[None, :]
    terms: tl.tuple = ()
    for term in tl.static_range(TERMS):
        terms += (tl.load(ptr + term * room, mask, other=0),)
    return terms
