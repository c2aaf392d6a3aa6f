"""Every load and store of an activation. `inspect` knows them by this file's name."""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.tiles import Place, Pointer, along, locate, locate_in_slice, opaque_zero

IS_COMPILED = tl.constexpr(isinstance(locate, triton.JITFunction))  # the interpreter runs no assembly


@triton.jit
def load_chunk(ptr: Pointer, place: Place, K: tl.constexpr) -> tl.tensor:
    """Load a chunk in the tensor's own dtype, with zeros outside."""
    base, offsets, mask = locate(place, K.value.positions, K.value.vector, K)
    return tl.load(
        ptr + base + offsets, mask, other=0, eviction_policy="evict_first" if K.value.evicts else ""
    )


@triton.jit
def store_chunk(ptr: Pointer, values: tl.tensor, place: Place, K: tl.constexpr) -> None:
    base, offsets, mask = locate(place, K.value.positions, K.value.vector, K)
    tl.store(ptr + base + offsets, values.to(ptr.dtype.element_ty), mask)


@triton.jit
def load_trip(ptr: Pointer, place: Place, K: tl.constexpr) -> tl.tuple:
    """Load all the chunks along the lines from `place`. The compiler would move no load ahead of a store."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(K.value.chunks):
        chunks += (load_chunk(ptr, along(place, chunk * K.value.positions), K),)
    return chunks


@triton.jit
def load_slice(ptr: Pointer, place: Place, STRIDE: tl.constexpr, K: tl.constexpr) -> tl.tuple:
    """Act as `load_trip`, for a gate or a shift. Where there is none, each chunk is a zero that nothing reads."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(K.value.chunks):
        if ptr is None:
            chunks += (tl.full((), 0, tl.float32),)
        else:
            base, offsets, mask = locate_in_slice(along(place, chunk * K.value.positions), STRIDE, K)
            chunks += (tl.load(ptr + base + offsets, mask, other=0),)
    return chunks


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Cast to fp32. Written as a shift, the upper half of a pair of bf16 takes one instruction, not two."""
    if values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def afresh(values: tl.tensor, after: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Return the same values of a packed tile, in a form that the compiler takes for new ones that depend on `after`.

    It would otherwise keep their fp32 copies from the pass before, or make them early, in twice the registers.
    """
    if K.value.packed and IS_COMPILED:
        zero = tl.sum(after.to(tl.int32, bitcast=True)) & opaque_zero()
        if values.dtype == tl.bfloat16:
            widening: tl.constexpr = "prmt.b32 $0, $3, $2, 0x5410; prmt.b32 $1, $3, $2, 0x7610;"
            values = tl.inline_asm_elementwise(widening, "=&r,=r,r,r,r", [values, zero], tl.float32, True, 2)
        else:
            IN_WORD: tl.constexpr = 32 // values.dtype.primitive_bitwidth
            operands: tl.constexpr = "=r,r" + ",r" * IN_WORD
            values = tl.inline_asm_elementwise(
                "xor.b32 $0, $1, $2;", operands, [values, zero], values.dtype, True, IN_WORD
            )
    return values
