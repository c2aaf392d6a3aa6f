"""The epilogue that keeps the normalised value for backward, and the prologue that reads it again.

int8 and fp8 (e4m3) codes are made with fp32 and integer arithmetic alone, so they are the same on
every GPU and in the interpreter.
"""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.activation_io import store_chunk, widen
from normsurgery.backends.on_triton.tiles import Place, Pointer, inside, locate, whole_vectors

EXPONENT = tl.constexpr(0x7F800000)
MANTISSA = tl.constexpr(0x007FFFFF)


@triton.jit
def keep(
    kept_ptr: Pointer,
    scale_ptr: Pointer,
    normalised: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    place: Place,
    K: tl.constexpr,
) -> None:
    if scale_ptr is not None:
        normalised = tl.where(inside(place, K), normalised, 0.0)
        blocks = tl.reshape(normalised, (K.value.lines, K.value.blocks, K.value.block))
        scales = _scales(blocks, K).to(scale_ptr.dtype.element_ty)
        base, offsets, mask = _locate_scales(place, K)
        tl.store(scale_ptr + base + offsets, scales, mask)
        scales = scales.to(tl.float32)
        codes = _encode(_times(normalised, 1.0 / scales, K), K)
        if K.value.keeps_mask:
            # Where the nearest code gives a ReLU's input the wrong sign, the one beyond the true value cannot.
            nearest = _decode(codes, K)
            read = _times(nearest, scales, K)
            is_wrong = (tl.fma(read, weight, bias) > 0) != (tl.fma(normalised, weight, bias) > 0)
            # A twelfth of an fp8 value rounds to its neighbour, in either direction.
            step = 1.0 if K.value.keep == "int8" else tl.maximum(tl.abs(nearest) * (1 / 12), 0.001953125)
            codes = tl.where(is_wrong, _encode(nearest + tl.where(normalised > read, step, -step), K), codes)
        store_chunk(kept_ptr, codes, place, K)
    elif kept_ptr is not None:
        store_chunk(kept_ptr, normalised, place, K)


@triton.jit
def normalise(x: tl.tensor, mean: tl.tensor, rstd: tl.tensor) -> tl.tensor:
    """Every kernel's x̂ comes from here, with the statistics as they are stored, so that all agree to the bit."""
    return (widen(x) - mean) * rstd


@triton.jit
def read_normalised(
    stored: tl.tensor,
    scale_ptr: Pointer,
    mean: tl.tensor,
    rstd: tl.tensor,
    place: Place,
    K: tl.constexpr,
) -> tl.tensor:
    """Return x̂ in fp32, from a chunk of whichever form was kept. It is not zero outside the chunk."""
    if K.value.raw:
        normalised = normalise(stored, mean, rstd)
    elif scale_ptr is None:
        normalised = widen(stored)
    else:
        base, offsets, mask = _locate_scales(place, K)
        scales = tl.load(scale_ptr + base + offsets, mask, other=0).to(tl.float32)
        normalised = _times(_decode(stored, K), scales, K)
    return normalised


@triton.jit
def _times(values: tl.tensor, by_block: tl.tensor, K: tl.constexpr) -> tl.tensor:
    blocks = tl.reshape(values, (K.value.lines, K.value.blocks, K.value.block))
    return tl.reshape(blocks * by_block[:, :, None], (K.value.lines, K.value.positions))


@triton.jit
def _locate_scales(place: Place, K: tl.constexpr) -> tuple:
    start = whole_vectors(place.start, K.value.block) // K.value.block
    length = (place.length + (K.value.block - 1)) // K.value.block
    left = (place.positions_left + (K.value.block - 1)) // K.value.block
    blocks = Place(
        place.sample,
        place.first_line,
        place.lines_left,
        start,
        left,
        length,
        place.rows,
        place.channels,
        place.group,
    )
    return locate(blocks, K.value.blocks, 1, K)


@triton.jit
def _scales(blocks: tl.tensor, K: tl.constexpr) -> tl.tensor:
    # As integers, NaN and inf rank above every number; a float maximum would drop NaN.
    largest = tl.max(blocks.to(tl.int32, bitcast=True) & (EXPONENT | MANTISSA), 2)
    absmax = largest.to(tl.float32, bitcast=True)
    scale = tl.maximum(absmax * (1.0 / K.value.code_of_absmax), K.value.smallest_scale)
    if K.value.rounding != "none":
        bits = scale.to(tl.int32, bitcast=True)
        if K.value.rounding == "up":
            bits += MANTISSA
        scale = (bits & EXPONENT).to(tl.float32, bitcast=True)
    return tl.where(largest >= EXPONENT, absmax * 0.0, scale)


@triton.jit
def _encode(scaled: tl.tensor, K: tl.constexpr) -> tl.tensor:
    scaled = tl.minimum(tl.maximum(scaled, -K.value.largest_code), K.value.largest_code)
    if K.value.keep == "int8":
        # Adding 1.5 × 2²³ leaves the nearest integer in the low bits.
        codes = (scaled + 12582912.0).to(tl.int32, bitcast=True)
    else:
        # Adding 2²⁰ times the leading power of two rounds to e4m3's three mantissa bits, and leaves the
        # significand in the low bits. Below 2⁻⁶ (biased exponent 121) e4m3 is subnormal.
        bits = scaled.to(tl.int32, bitcast=True)
        exponent = tl.maximum((bits & EXPONENT) >> 23, 121)
        rounder = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        significand = (tl.abs(scaled) + rounder).to(tl.int32, bitcast=True) & 31
        codes = (((exponent - 121) << 3) + significand) | ((bits >> 24) & 128)
    return codes


@triton.jit
def _decode(codes: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if K.value.keep == "int8":
        values = codes.to(tl.int8).to(tl.float32)
    else:
        # e4m3's fields, moved into fp16's, read as 1/256 of the value, subnormals included.
        wide = codes.to(tl.uint16)
        half = (((wide & 128) << 8) | ((wide & 127) << 7)).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 256.0
    return values
