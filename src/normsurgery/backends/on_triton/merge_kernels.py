"""The merge stage: small launches that combine the partials of many programs, in a fixed order."""

from typing import TypeAlias

import triton
import triton.language as tl

from normsurgery.backends.on_triton.arithmetic import merge_lanes
from normsurgery.backends.on_triton.tiles import load_vector, snap, store_vector

Pointer: TypeAlias = tl.tensor
LANES = tl.constexpr(256)


@triton.jit(do_not_specialize=["length", "span"])
def merge_moments(
    moments_ptr: Pointer,  # (N, splits, 2, C): the mean, then M2
    mean_ptr: Pointer,  # (N, G), or None to take the second moment about zero
    m2_ptr: Pointer,
    rstd_ptr: Pointer,
    length: tl.int64,
    span: tl.int64,
    eps: tl.float32,
    K: tl.constexpr,
) -> None:
    """One program for each group, with Chan's update in every lane."""
    group = tl.program_id(0)
    splits = ((length + span - 1) // span).to(tl.int32)
    count = tl.zeros((LANES,), tl.float32)
    mean = tl.zeros((LANES,), tl.float32)
    m2 = tl.zeros((LANES,), tl.float32)
    for start in range(0, splits * K.value.group, LANES):
        row, split, channel, live = _group_parts(group, start, splits, K)
        part = 2 * row * K.value.channels + channel
        begin, end = snap(channel, length, K.value.snap)
        added = tl.where(live, tl.minimum(end - begin - split.to(tl.int64) * span, span), 0).to(tl.float32)
        deviation = tl.where(live, load_vector(moments_ptr, part, live, 0.0) - mean, 0.0)
        share = tl.div_rn(added, tl.maximum(count + added, 1.0))
        mean += deviation * share
        part_m2 = load_vector(moments_ptr + K.value.channels, part, live, 0.0)
        m2 += part_m2 + deviation * (deviation * (count * share))
        count += added
    group_mean, group_m2 = merge_lanes(count, mean, m2)

    store_vector(mean_ptr, group, group_mean, None)
    store_vector(m2_ptr, group, group_m2, None)
    variance = group_m2 / (length.to(tl.float32) * K.value.group)
    if mean_ptr is None:
        variance += group_mean * group_mean
    store_vector(rstd_ptr, group, tl.rsqrt(variance + eps), None)


@triton.jit(do_not_specialize=["parts", "splits", "groups"])
def merge_sums(
    parts_ptr: Pointer,  # (parts, terms, C): dW, then dB, or only one; parts is N × splits for a GroupNorm
    weight_ptr: Pointer,
    sums_ptr: Pointer,  # (2, groups), or None
    dw_ptr: Pointer,
    db_ptr: Pointer,
    parts: tl.int32,
    splits: tl.int32,
    groups: tl.int32,
    K: tl.constexpr,
) -> None:
    """The last `groups` programs add up a group each, and the others add up columns into dW and dB."""
    program = tl.program_id(0)
    group = program - (tl.num_programs(0) - groups)
    if group < 0:
        _sum_columns(parts_ptr, dw_ptr, program, parts, K)
        _sum_columns(parts_ptr + (K.value.terms - 1) * K.value.channels, db_ptr, program, parts, K)
    elif sums_ptr is not None:
        shift = tl.zeros((LANES,), tl.float32)
        slope = tl.zeros((LANES,), tl.float32)
        for start in range(0, splits * K.value.group, LANES):
            row, _, channel, live = _group_parts(group, start, splits, K)
            part = 2 * row * K.value.channels + channel
            weight = load_vector(weight_ptr, channel, live, 1.0)
            shift += weight * load_vector(parts_ptr + K.value.channels, part, live, 0.0)
            slope += weight * load_vector(parts_ptr, part, live, 0.0)
        tl.store(sums_ptr + group, tl.sum(shift, 0))
        tl.store(sums_ptr + groups + group, tl.sum(slope, 0))


@triton.jit
def _group_parts(group: tl.tensor, start: tl.tensor, splits: tl.tensor, K: tl.constexpr) -> tuple:
    """A run of one group's partials: their rows, splits and channels, and which are real."""
    GROUPS: tl.constexpr = K.value.channels // K.value.group
    index = start + tl.arange(0, LANES)
    split = index // K.value.group
    channel = group % GROUPS * K.value.group + index % K.value.group
    return (group // GROUPS).to(tl.int64) * splits + split, split, channel, split < splits


@triton.jit
def _sum_columns(
    part_ptr: Pointer, out_ptr: Pointer, tile: tl.tensor, parts: tl.tensor, K: tl.constexpr
) -> None:
    if out_ptr is not None:
        column = tile.to(tl.int64) * K.value.steps + tl.arange(0, K.value.steps)
        real = column < K.value.channels
        total = tl.zeros((K.value.lines, K.value.steps), tl.float32)
        for start in range(0, parts, K.value.lines):
            row = (start + tl.arange(0, K.value.lines))[:, None]
            at = row.to(tl.int64) * K.value.terms * K.value.channels + column[None, :]
            total += tl.load(part_ptr + at, (row < parts) & real[None, :], other=0)
        store_vector(out_ptr, column, tl.sum(total, 0), real)
