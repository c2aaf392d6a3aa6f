"""Every load and store of an activation. `inspect` knows them by this file's name."""

import triton
import triton.language as tl

from normsurgery.backends.on_triton.tiles import locate


@triton.jit
def load_tile(ptr: tl.tensor, place: tl.tuple, K: tl.constexpr) -> tl.tensor:
    """In the tensor's own dtype, with zeros outside."""
    base, offsets, mask = locate(place, K.value.steps, K.value.vector, K)
    return tl.load(ptr + base + offsets, mask, other=0)


@triton.jit
def store_tile(ptr: tl.tensor, values: tl.tensor, place: tl.tuple, K: tl.constexpr) -> None:
    base, offsets, mask = locate(place, K.value.steps, K.value.vector, K)
    tl.store(ptr + base + offsets, values.to(ptr.dtype.element_ty), mask)
