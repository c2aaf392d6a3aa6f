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
    operands: tuple[tuple[torch.dtype | None, int], ...]  # the dtype, unless any will do, and the size


def find(activation: Tensor, norm: Norm) -> Kernel | None:
    return _find(activation.shape, activation.is_contiguous(), norm) if type(activation) in _PLAIN else None


@functools.lru_cache(maxsize=1024)
def _find(size: torch.Size, contiguous: bool, norm: Norm) -> Kernel | None:
    shape, grouped, raw = geometry_of(size, contiguous, norm), norm.kind == "groupnorm", norm.keep != "half"
    in_dtype, out_dtype, kept_dtype = norm.in_dtype, norm.out_dtype, norm.in_dtype if raw else torch.float16
    library = build.library(
        "rows.cpp" if not grouped else "interleaved.cpp" if shape.interleaved else "planar.cpp",
        f"Input={str(in_dtype).removeprefix('torch.')}",
        f"Output={str(out_dtype).removeprefix('torch.')}",
        f"ACTIVATION={norm.activation or 'none'}",
        f"RAW={int(raw)}",
    )
    if library is None:
        return None
    numbers = (norm.eps, *shape[:3], norm.size, norm.kind != "rmsnorm", norm.unit_offset)
    parameter = (None, shape.lines if grouped else shape.length)
    statistic = (torch.float32, shape.samples * norm.size if grouped else shape.lines)
    activations = [(dtype, size.numel()) for dtype in (in_dtype, out_dtype, kept_dtype, out_dtype, in_dtype)]
    return Kernel(library.run_norm, numbers, (*[parameter] * 4, *activations, statistic, statistic))


def run(kernel: Kernel, tensors: tuple[Tensor | None, ...]) -> bool:
    """`tensors` are weight, bias, dW, dB, x, y, kept, dy, dx, mean and rstd, all dense.

    Returns False, having done nothing, unless each is plain memory of the dtype and size that the kernel
    expects. Saved-tensor hooks and sharding libraries can change those between forward and backward.
    """
    fields = [*kernel.numbers, torch.get_num_threads()]
    for tensor, (expected, size) in zip(tensors, kernel.operands):
        address, dtype = 0, expected or torch.float32
        if tensor is not None:
            address, dtype = _address(tensor), tensor.dtype
            if not address or tensor.numel() != size or dtype not in DTYPES or expected not in (None, dtype):
                return False
        fields += (address,) if expected else (address, DTYPES[dtype])
    if kernel.function(_CALL.pack(*fields)):
        raise MemoryError("out of memory for a norm's partial sums on the CPU.")
    return True


def _address(tensor: Tensor) -> int:
    """Where its values lie in CPU memory, or 0."""
    if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.is_neg():
        return 0
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # it has no storage, as what escapes from torch.func
        return 0
    return address if address > 4 * tensor.storage_offset() else 0  # freed storage leaves the offset alone
