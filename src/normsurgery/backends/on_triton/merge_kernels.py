"""Small launches that combine the partials of many programs, in a fixed order."""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.arithmetic import merge_lanes
from normsurgery.backends.on_triton.parameter_sums import sum_columns, sum_modulated
from normsurgery.backends.on_triton.slots import Slots, load_group_partials
from normsurgery.backends.on_triton.tiles import Pointer, store_vector

LANES = tl.constexpr(256)
SIZES = ["splits", "channels", "group", "reach"]


@triton.jit(do_not_specialize=SIZES)
def merge_moments(
    moments_ptr: Pointer,  # group partials: count, mean and M2
    mean_ptr: Pointer,  # (N, G), or None to take the second moment about zero
    m2_ptr: Pointer,
    rstd_ptr: Pointer,
    splits: tl.int32,
    channels: tl.int32,
    group: tl.int32,
    reach: tl.int32,
    eps: tl.float32,
    K: tl.constexpr,
) -> None:
    """Merge one group in each program, with Chan's update in every lane."""
    slot = _one_group(tl.program_id(0), channels, group)
    count = tl.zeros((1, LANES), tl.float32)
    mean, m2 = count, count
    for first in range(0, reach * splits, LANES):
        added, part_mean, part_m2 = load_group_partials(
            moments_ptr, 3, slot, first + tl.arange(0, LANES), splits, reach, K
        )
        deviation = tl.where(added > 0, part_mean - mean, 0.0)
        share = tl.div_rn(added, tl.maximum(count + added, 1.0))
        mean = tl.fma(deviation, share, mean)
        m2 += tl.fma(deviation, deviation * (count * share), part_m2)
        count += added
    total = tl.sum(count, 1)
    group_mean, group_m2 = merge_lanes(count, mean, m2, total)

    store_vector(mean_ptr, slot.group, group_mean, None)
    store_vector(m2_ptr, slot.group, group_m2, None)
    variance = group_m2 / total
    if mean_ptr is None:
        variance += group_mean * group_mean
    store_vector(rstd_ptr, slot.group, tl.rsqrt(variance + eps), None)


@triton.jit(do_not_specialize=[*SIZES, "part_rows", "part_samples", "parameters", "gate_stride", "groups"])
def merge_sums(
    parts_ptr: Pointer,  # partial dW and dB
    dw_ptr: Pointer,
    db_ptr: Pointer,
    dgate_ptr: Pointer,  # these five only for a scale and a shift for each sample
    dshift_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    gate_ptr: Pointer,
    group_parts_ptr: Pointer,  # group partials: Σg and Σg·x̂
    sums_ptr: Pointer,  # (N, G, 2)
    part_rows: tl.int32,
    part_samples: tl.int32,
    gate_stride: tl.int32,
    parameters: tl.int64,  # not a constant, so that norms of all widths share this kernel
    splits: tl.int32,
    channels: tl.int32,
    group: tl.int32,
    reach: tl.int32,
    groups: tl.int32,
    K: tl.constexpr,
) -> None:
    """The first `groups` programs add up a group each, and the others add up columns into dW and dB."""
    program = tl.program_id(0)
    if program >= groups:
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
                program - groups,
                part_rows,
                part_samples,
                parameters,
                K,
            )
        else:
            sum_columns(parts_ptr, dw_ptr, db_ptr, program - groups, part_rows, parameters, K)
    elif sums_ptr is not None:
        slot = _one_group(program, channels, group)
        g_term = tl.zeros((1, LANES), tl.float32)
        g_xhat_term = g_term
        for first in range(0, reach * splits, LANES):
            g_terms, g_xhat_terms = load_group_partials(
                group_parts_ptr, 2, slot, first + tl.arange(0, LANES), splits, reach, K
            )
            g_term, g_xhat_term = g_term + g_terms, g_xhat_term + g_xhat_terms
        tl.store(sums_ptr + 2 * slot.group, tl.sum(g_term, 1))
        tl.store(sums_ptr + 2 * slot.group + 1, tl.sum(g_xhat_term, 1))


@triton.jit
def _one_group(program: tl.tensor, channels: tl.tensor, size: tl.tensor) -> Slots:
    group = program + tl.arange(0, 1)
    first_channel = group % (channels // size) * size
    return Slots(group.to(tl.int64), first_channel, group >= 0, tl.full((), 0, tl.int32), size)
