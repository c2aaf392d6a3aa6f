"""Starting kernels with little host time, on the input's device and stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import JITFunction
from triton.compiler import CompiledKernel

from normsurgery._compat import raw_stream
from normsurgery.backends import settings
from normsurgery.backends.on_triton import building
from normsurgery.backends.on_triton.building import TRITON_VERSION, Order
from normsurgery.backends.on_triton.constants import INTERPRETED, Constants
from normsurgery.backends.variants import Variant

# Going straight to the launcher, as Inductor does, halves a launch's host time and skips Triton's
# launch hooks. Its arguments are private, so only versions that the tests cover do it.
_CALLS_LAUNCHER = TRITON_VERSION in ((3, 3), (3, 6), (3, 8))

Pointers = dict[str, Any]  # a `Blank` or None for each of the names in a kernel's signature


class Launch(NamedTuple):
    name: str
    programs: int
    operands: dict[str, Tensor]
    scalars: dict[str, Any]
    constants: Constants
    result: object  # the compiled kernel, or the bytes that the interpreter moved for each operand


RECORDS: list[list[Launch]] = []


@contextlib.contextmanager
def recording(launches: list[Launch] | None = None) -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. The list keeps their tensors alive."""
    RECORDS.append([] if launches is None else launches)
    try:
        yield RECORDS[-1]
    finally:
        RECORDS.pop()


class Blank:
    """Stands for a tensor while a stage is planned. Triton compiles for it as for any aligned tensor of its dtype."""

    def __init__(self, dtype: torch.dtype, most_bytes: int) -> None:
        self.dtype, self.most_bytes = dtype, most_bytes

    def data_ptr(self) -> int:
        return 0

    def ptr_range(self) -> int:
        """On AMD's GPUs, operands under 2 GiB get 32-bit addressing."""
        return self.most_bytes


class Launcher:
    """One variant of a kernel, with its device, its grid and its scalars."""

    _run: Any = None  # the compiled launcher, once there is one that can be called directly

    def __init__(
        self,
        kernel: JITFunction,
        gpu: int | None,
        programs: int,
        fixed: Constants,
        pointers: Pointers,
        scalars: dict,
    ) -> None:
        """The kernel takes the pointers and the scalars that it names. A pointer that is missing is None."""
        self.kernel, self.gpu, self.programs, self.fixed, self.scalars = kernel, gpu, programs, fixed, scalars
        # A kernel takes its pointers, then its scalars, then its constants.
        self.names = [name for name in kernel.arg_names if name.endswith("_ptr")]
        self.operands = tuple(map(pointers.get, self.names))
        self.trailing = (*(scalars[name] for name in kernel.arg_names[len(self.names) : -1]), fixed)
        self.order = Order(kernel, self.operands + self.trailing, fixed.tile, gpu)
        # Scalars have fixed types and are never specialised, and `spec.layouts` has aligned every tensor.
        given = {name: blank for name, blank in zip(self.names, self.operands) if blank is not None}
        dtypes = ", ".join(f"{name}={blank.dtype}" for name, blank in given.items())
        is_large = settings.current.on_amd and any(blank.most_bytes >= 2**31 for blank in given.values())
        key = kernel.fn, gpu, settings.current.driver, dtypes, is_large
        self.variant = fixed.variants.setdefault(key, Variant(f"{kernel.fn.__name__}({dtypes}, {fixed!r})"))

    def compile_in_background(self) -> None:
        variant = self.variant
        if settings.current.builds and not (
            INTERPRETED or variant.compiling or variant.compiled or variant.error
        ):
            variant.compiling = building.compile_in_background(self.order)

    def build(self) -> None:
        if not settings.current.builds:
            return
        variant = self.variant
        variant.require(lambda: self.kernel if INTERPRETED else building.build(self.order, variant.compiling))
        if _CALLS_LAUNCHER and not INTERPRETED:
            compiled: Any = variant.compiled
            self._function, self._metadata = compiled.function, compiled.packed_metadata
            self._run = compiled.run

    def start(self, tensors: tuple) -> None:
        result = self.variant.compiled
        try:
            if self._run is not None:
                stream = 0 if self.gpu is None else raw_stream(self.gpu)
                self._run(
                    self.programs,
                    1,
                    1,
                    stream,
                    self._function,
                    self._metadata,
                    None,
                    None,
                    None,
                    *tensors,
                    *self.trailing,
                )
            elif settings.current.builds:
                result = self._start_slowly(result, tensors + self.trailing)
        except RuntimeError as error:  # CUDA may put off loading a kernel until its first launch
            building.raise_if_out_of_memory(error)
            raise
        for launches in RECORDS:
            given = {name: tensor for name, tensor in zip(self.names, tensors) if tensor is not None}
            launches.append(
                Launch(self.kernel.fn.__name__, self.programs, given, self.scalars, self.fixed, result)
            )

    def _start_slowly(self, compiled: CompiledKernel, arguments: tuple) -> object:
        if INTERPRETED:
            from normsurgery.backends.on_triton.interpreter import interpret

            return interpret(self.kernel, self.programs, arguments)
        compiled[self.programs, 1, 1](*arguments)
        return compiled
