"""Choosing the C++ kernel for a call, and handing it tensors."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, get_num_threads

from normsurgery.backends.contract import PLAIN_TYPES, Norm, geometry_of, has_memory
from normsurgery.backends.on_cpu import build

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CALL = struct.Struct("d9q11P")  # `Call` in norm.h

Tensors = tuple[Tensor | None, ...]
Runner = Callable[[Tensors], None]


class Kernel(NamedTuple):
    function: Callable[[bytes], int]
    numbers: tuple  # the start of a `Call`
    operands: tuple[tuple[torch.dtype | None, int], ...]  # the dtype, unless any will do, and the size


def find(activation: Tensor, norm: Norm) -> Kernel | None:
    return (
        _find(activation.shape, activation.is_contiguous(), norm) if type(activation) in PLAIN_TYPES else None
    )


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


def try_to_run(kernel: Kernel, tensors: Tensors) -> bool:
    """Returns False, having done nothing, unless `tensors` fit."""
    if not fits(kernel, tensors):
        return False
    runner(kernel, *tensors[:2])(tensors)
    return True


def fits(kernel: Kernel, tensors: Tensors) -> bool:
    """Whether each of the first few operands of `runner` is plain memory of the right dtype and size.

    Saved-tensor hooks and sharding libraries can change those between forward and backward.
    """
    for tensor, (expected, size) in zip(tensors, kernel.operands):
        if tensor is not None and not (
            _is_readable(tensor)
            and tensor.numel() == size
            and (tensor.dtype == expected if expected else tensor.dtype in DTYPES)
        ):
            return False
    return True


def runner(kernel: Kernel, weight: Tensor | None, bias: Tensor | None) -> Runner:
    """Runs `kernel`, with parameters of these dtypes, on tensors that are dense and that fit."""
    dtypes = (0 if parameter is None else DTYPES[parameter.dtype] for parameter in (weight, bias))
    function, pack = kernel.function, functools.partial(_CALL.pack, *kernel.numbers, *dtypes)

    def run(tensors: Tensors) -> None:
        weight, bias, dw, db, x, y, kept, dy, dx, mean, rstd = tensors
        packed = pack(  # a loop would add 1% to a small norm
            get_num_threads(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if dw is None else dw.data_ptr(),
            0 if db is None else db.data_ptr(),
            0 if x is None else x.data_ptr(),
            0 if y is None else y.data_ptr(),
            0 if kept is None else kept.data_ptr(),
            0 if dy is None else dy.data_ptr(),
            0 if dx is None else dx.data_ptr(),
            0 if mean is None else mean.data_ptr(),
            0 if rstd is None else rstd.data_ptr(),
        )
        if function(packed):
            raise MemoryError("out of memory for a norm's partial sums on the CPU.")

    return run


def _is_readable(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.is_cpu and not tensor.is_neg() and has_memory(tensor)
