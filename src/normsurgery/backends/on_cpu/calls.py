"""Choosing the C++ kernel for a call, and handing it tensors."""

from __future__ import annotations

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from normsurgery.backends.on_cpu import build
from normsurgery.spec import Saved, Spec

DTYPES = {None: 0, torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CALL = struct.Struct("d9q11P")  # `Call` in norm.h, which ends with these
POINTERS = ("weight", "bias", "dw", "db", "x", "y", "kept", "dy", "dx", "mean", "rstd")


class Kernel:
    def __init__(self, spec: Spec, function: Callable[[bytes], int]) -> None:
        self.function, shape = function, spec.geometry
        sizes = shape.samples, shape.lines, shape.length, spec.size
        dtypes = DTYPES[spec.weight_dtype], DTYPES[spec.bias_dtype]
        self.numbers = (spec.eps, *sizes, spec.kind != "rmsnorm", spec.unit_offset, *dtypes)

    def run(self, saved: Saved, **tensors: Tensor | None) -> None:
        """Run it with the parameters and statistics of `saved`, and the other `POINTERS` by name."""
        tensors.update(weight=saved.weight, bias=saved.bias, mean=saved.mean, rstd=saved.rstd)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in map(tensors.get, POINTERS)]
        if self.function(_CALL.pack(*self.numbers, torch.get_num_threads(), *addresses)):
            raise MemoryError("out of memory for a norm's partial sums on the CPU.")


def find(spec: Spec) -> Kernel | None:
    """Return the kernel for that call, or None if it cannot be built."""
    interleaved = spec.geometry.interleaved
    library = build.library(
        "rows.cpp" if spec.kind != "groupnorm" else "interleaved.cpp" if interleaved else "planar.cpp",
        f"Input={str(spec.in_dtype).removeprefix('torch.')}",
        f"Output={str(spec.out_dtype).removeprefix('torch.')}",
        f"ACTIVATION={spec.activation or 'none'}",
        f"RAW={int(spec.keep != 'half')}",
    )
    return None if library is None else Kernel(spec, library.run_norm)
