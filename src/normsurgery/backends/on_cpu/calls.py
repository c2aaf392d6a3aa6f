"""Choosing the C++ kernel for a call, and handing it tensors."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.backends.contract import Norm, geometry_of
from normsurgery.backends.on_cpu import build

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CALL = struct.Struct("d7q" + "Pq" * 4 + "7P")  # `Call` in norm.h
_PLAIN = (Tensor, torch.nn.Parameter)


class Kernel(NamedTuple):
    function: Callable[[bytes], int]
    numbers: tuple  # the start of a `Call`
    dtypes: tuple[torch.dtype | None, ...]  # that it was built for; None for parameters, which may have any


def find(activation: Tensor, norm: Norm) -> Kernel | None:
    return _find(activation.shape, activation.is_contiguous(), norm) if type(activation) in _PLAIN else None


@functools.lru_cache(maxsize=1024)
def _find(size: torch.Size, contiguous: bool, norm: Norm) -> Kernel | None:
    shape, raw = geometry_of(size, contiguous, norm), norm.keep != "half"
    in_dtype, out_dtype, kept_dtype = norm.in_dtype, norm.out_dtype, norm.in_dtype if raw else torch.float16
    library = build.library(
        "rows.cpp" if norm.kind != "groupnorm" else "interleaved.cpp" if shape.interleaved else "planar.cpp",
        f"Input={str(in_dtype).removeprefix('torch.')}",
        f"Output={str(out_dtype).removeprefix('torch.')}",
        f"ACTIVATION={norm.activation or 'none'}",
        f"RAW={int(raw)}",
    )
    if library is None:
        return None
    numbers = (norm.eps, *shape[:3], norm.size, norm.kind != "rmsnorm", norm.unit_offset)
    dtypes = (*[None] * 4, in_dtype, out_dtype, kept_dtype, out_dtype, in_dtype, *[torch.float32] * 2)
    return Kernel(library.run_norm, numbers, dtypes)


def run(kernel: Kernel, tensors: tuple[Tensor | None, ...]) -> bool:
    """`tensors` are weight, bias, dW, dB, x, y, kept, dy, dx, mean and rstd. False if one cannot be read.

    That goes for fake tensors, for what saved-tensor hooks have given another dtype, and for storage that a
    sharding library has freed, whose address is then its offset alone.
    """
    fields = [*kernel.numbers, torch.get_num_threads()]
    for tensor, expected in zip(tensors, kernel.dtypes):
        if tensor is None:
            fields += (0,) if expected else (0, 0)
            continue
        if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.is_neg():
            return False
        address, dtype = tensor.data_ptr(), tensor.dtype
        if address <= 4 * tensor.storage_offset() or dtype not in DTYPES or expected not in (None, dtype):
            return False
        fields += (address,) if expected else (address, DTYPES[dtype])
    if kernel.function(_CALL.pack(*fields)):
        raise MemoryError("out of memory for a norm's partial sums on the CPU.")
    return True
