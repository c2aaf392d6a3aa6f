"""Choosing the C++ kernel for a call, and handing it tensors."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from normsurgery.backends.contract import PLAIN_TYPES, has_memory
from normsurgery.backends.on_cpu import build
from normsurgery.spec import Saved, Spec

DTYPES = {None: 0, torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CALL = struct.Struct("d9q11P")  # `Call` in norm.h


class Kernel:
    def __init__(self, spec: Spec, function: Callable[[bytes], int]) -> None:
        self.function, shape = function, spec.geometry
        sizes = shape.samples, shape.lines, shape.length, spec.size
        dtypes = DTYPES[spec.weight_dtype], DTYPES[spec.bias_dtype]
        self.numbers = (spec.eps, *sizes, spec.kind != "rmsnorm", spec.unit_offset, *dtypes)
        parameter, activation = math.prod(spec.parameter_shape), math.prod(spec.shape)
        # The dtype and size behind each pointer, in the order of `Call`.
        self.pointers = {
            "weight": (spec.weight_dtype, parameter),
            "bias": (spec.bias_dtype, parameter),
            "dw": (spec.weight_dtype, parameter),
            "db": (spec.bias_dtype, parameter),
            "x": (spec.in_dtype, activation),
            "y": (spec.out_dtype, activation),
            "kept": (torch.float16 if spec.keep == "half" else spec.in_dtype, activation),
            "dy": (spec.out_dtype, activation),
            "dx": (spec.in_dtype, activation),
            "mean": (torch.float32, spec.statistics),
            "rstd": (torch.float32, spec.statistics),
        }

    def try_to_run(self, saved: Saved, **tensors: Tensor | None) -> bool:
        """With the parameters and statistics of `saved`. Returns False, having done nothing, unless all fit.

        Saved-tensor hooks and sharding libraries can change a tensor's dtype or free it between forward and backward.
        """
        tensors.update(weight=saved.weight, bias=saved.bias, mean=saved.mean, rstd=saved.rstd)
        for name, tensor in tensors.items():
            if tensor is not None and not _fits(tensor, *self.pointers[name]):
                return False
        self.run(tensors)
        return True

    def run(self, tensors: dict[str, Tensor | None]) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in map(tensors.get, self.pointers)]
        if self.function(_CALL.pack(*self.numbers, torch.get_num_threads(), *addresses)):
            raise MemoryError("out of memory for a norm's partial sums on the CPU.")


def _fits(tensor: Tensor, dtype: torch.dtype | None, size: int) -> bool:
    is_readable = type(tensor) in PLAIN_TYPES and tensor.is_cpu and has_memory(tensor)
    return is_readable and tensor.dtype == dtype and tensor.numel() == size


def find(spec: Spec) -> Kernel | None:
    """None if it cannot be built."""
    interleaved = spec.geometry.interleaved
    library = build.library(
        "rows.cpp" if spec.kind != "groupnorm" else "interleaved.cpp" if interleaved else "planar.cpp",
        f"Input={str(spec.in_dtype).removeprefix('torch.')}",
        f"Output={str(spec.out_dtype).removeprefix('torch.')}",
        f"ACTIVATION={spec.activation or 'none'}",
        f"RAW={int(spec.keep != 'half')}",
    )
    return None if library is None else Kernel(spec, library.run_norm)
