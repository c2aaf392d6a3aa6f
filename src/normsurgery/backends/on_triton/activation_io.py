"""Every load and store of an activation. `inspect` knows them by this file's name."""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.tiles import Place, Pointer, along, locate, locate_in_slice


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
def load_slice(ptr: Pointer, place: Place, stride: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Act as `load_trip`, for a gate or a shift. Where there is none, each chunk is a zero that nothing reads."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(K.value.chunks):
        if ptr is None or K.value.modulates:
            chunks += (tl.full((), 0, tl.float32),)
        else:
            base, offsets, mask = locate_in_slice(along(place, chunk * K.value.positions), stride, K)
            chunks += (tl.load(ptr + base + offsets, mask, other=0),)
    return chunks


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Cast to fp32. Written as a shift, the upper half of a pair of bf16 takes one instruction, not two."""
    if values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)
