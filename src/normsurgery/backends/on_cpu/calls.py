"""Choosing the C++ kernel for a call, and handing it tensors."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.backends.contract import PLAIN_TYPES, has_memory
from normsurgery.backends.on_cpu import build
from normsurgery.spec import Spec

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CALL = struct.Struct("d9q11P")  # `Call` in norm.h

Tensors = tuple[Tensor | None, ...]  # weight, bias, dW, dB, x, y, kept, dy, dx, mean and rstd


class Kernel(NamedTuple):
    function: Callable[[bytes], int]
    numbers: tuple  # the start of a `Call`
    operands: tuple[tuple[torch.dtype | None, int], ...]  # the dtype, unless any will do, and the size


def try_to_run(spec: Spec, tensors: Tensors) -> bool:
    """Returns False, having done nothing, unless there is a kernel and `tensors` fit it.

    Saved-tensor hooks and sharding libraries can change a tensor's dtype or free it between forward and backward.
    """
    kernel = find(spec)
    if kernel is None:
        return False
    for tensor, (dtype, size) in zip(tensors, kernel.operands):
        if tensor is not None and not (
            type(tensor) in PLAIN_TYPES
            and tensor.is_cpu
            and has_memory(tensor)
            and tensor.numel() == size
            and (tensor.dtype == dtype if dtype else tensor.dtype in DTYPES)
        ):
            return False
    run(kernel, tensors)
    return True


@functools.lru_cache(maxsize=1024)
def find(spec: Spec) -> Kernel | None:
    shape, raw = spec.geometry, spec.keep != "half"
    in_dtype, out_dtype, kept_dtype = spec.in_dtype, spec.out_dtype, spec.in_dtype if raw else torch.float16
    library = build.library(
        "rows.cpp" if spec.kind != "groupnorm" else "interleaved.cpp" if shape.interleaved else "planar.cpp",
        f"Input={str(in_dtype).removeprefix('torch.')}",
        f"Output={str(out_dtype).removeprefix('torch.')}",
        f"ACTIVATION={spec.activation or 'none'}",
        f"RAW={int(raw)}",
    )
    if library is None:
        return None
    numbers = (spec.eps, *shape[:3], spec.size, spec.kind != "rmsnorm", spec.unit_offset)
    parameter, statistic = (None, math.prod(spec.parameter_shape)), (torch.float32, spec.statistics)
    activations = [
        (dtype, math.prod(spec.shape)) for dtype in (in_dtype, out_dtype, kept_dtype, out_dtype, in_dtype)
    ]
    return Kernel(library.run_norm, numbers, (*[parameter] * 4, *activations, statistic, statistic))


def run(kernel: Kernel, tensors: Tensors) -> None:
    dtypes = [0 if parameter is None else DTYPES[parameter.dtype] for parameter in tensors[:2]]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if kernel.function(_CALL.pack(*kernel.numbers, *dtypes, torch.get_num_threads(), *addresses)):
        raise MemoryError("out of memory for a norm's partial sums on the CPU.")
