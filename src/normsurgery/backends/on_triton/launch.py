"""Starting kernels with little host time, on the input's device and stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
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
from normsurgery.backends.variants import Variant, launched

# Going straight to the launcher, as Inductor does, halves a launch's host time and skips Triton's
# launch hooks. Its arguments are private, so only versions that the tests cover do it.
_CALLS_LAUNCHER = TRITON_VERSION in ((3, 3), (3, 6), (3, 8))

Pointers = dict[str, Tensor | None]  # by the names in a kernel's signature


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


class Launcher:
    """A kernel with its device, its grid, its constants and its scalars."""

    # It returns the launches that are likely to come with this one, so that they can be compiled together.
    foresee: Callable[[], list[Order]] = list

    def __init__(
        self, kernel: JITFunction, device: torch.device, programs: int, fixed: Constants, **scalars: object
    ) -> None:
        self.kernel, self.programs, self.fixed, self.scalars = kernel, programs, fixed, scalars
        self.gpu, self.on_amd = device.index if device.type == "cuda" else None, settings.current.on_amd
        # A kernel takes its pointers, then its scalars, then its constants.
        self.names = [name for name in kernel.arg_names if name.endswith("_ptr")]
        self.trailing = (*(scalars[name] for name in kernel.arg_names[len(self.names) : -1]), fixed)
        self.variants = fixed.variants.setdefault((kernel.fn, self.gpu, settings.current.driver), {})
        # The parts of a launch, for each variant that needs no more looking after.
        self.ready: dict[tuple, tuple] = {}

    def start(self, pointers: Pointers) -> None:
        """The kernel takes the pointers that it names. One that is missing is None."""
        if self.gpu is not None and self.gpu != torch.cuda.current_device():
            with torch.cuda.device(self.gpu):
                return self.start(pointers)
        tensors = tuple(map(pointers.get, self.names))
        # Scalars have fixed types and are never specialised, and `spec.layouts` has aligned every tensor.
        key: tuple = tuple([None if tensor is None else tensor.dtype for tensor in tensors])
        arguments = tensors + self.trailing
        if self.on_amd:  # where operands under 2 GiB also get 32-bit addressing
            key += tuple(t.untyped_storage().nbytes() < 2**31 for t in tensors if t is not None)
        result, run, function, metadata = self.ready.get(key) or self._prepare(key, arguments)
        try:
            if run is not None:
                stream = 0 if self.gpu is None else raw_stream(self.gpu)
                run(self.programs, 1, 1, stream, function, metadata, None, None, None, *arguments)
            elif result is not None:
                result = self._start_slowly(result, arguments)
        except RuntimeError as error:  # CUDA may put off loading a kernel until its first launch
            building.raise_if_out_of_memory(error)
            raise
        for launches in RECORDS:
            given = {name: tensor for name, tensor in zip(self.names, tensors) if tensor is not None}
            launches.append(
                Launch(self.kernel.fn.__name__, self.programs, given, self.scalars, self.fixed, result)
            )

    def _prepare(self, key: tuple, arguments: tuple) -> tuple:
        """Return the compiled kernel, and the parts of it that a direct launch needs."""
        if not settings.current.builds:
            return None, None, None, None
        variant = self.variants.get(key) or self.variants.setdefault(key, Variant(self._description(key)))
        if not variant.is_proven:
            launched.unproven.append(variant)
        variant.require(lambda: self.kernel if INTERPRETED else self._build(arguments))
        compiled = variant.compiled
        parts = (compiled, None, None, None)
        if _CALLS_LAUNCHER and not INTERPRETED:
            parts = compiled, compiled.run, compiled.function, compiled.packed_metadata
        if variant.is_proven or not settings.checks_results():
            self.ready[key] = parts
        return parts

    def order(self, pointers: Pointers) -> Order:
        return Order(self.kernel, (*map(pointers.get, self.names), *self.trailing), self.fixed.tile)

    def _build(self, arguments: tuple) -> CompiledKernel:
        with building.reporter.building():
            orders = self.foresee()
            # A rebuild, or a stage of a sharded norm, is not followed by the launches of a whole call.
            if any(order.kernel is self.kernel and order.arguments[-1] is self.fixed for order in orders[:1]):
                building.compile_together(orders, self.gpu)
            return building.build(self.kernel, arguments, self.fixed.tile)

    def _description(self, dtypes: tuple) -> str:
        given = [f"{name}={dtype}" for name, dtype in zip(self.names, dtypes) if dtype is not None]
        return f"{self.kernel.fn.__name__}({', '.join(given)}, {self.fixed!r})"

    def _start_slowly(self, compiled: CompiledKernel, arguments: tuple) -> object:
        if INTERPRETED:
            from normsurgery.backends.on_triton.interpreter import interpret

            return interpret(self.kernel, self.programs, arguments)
        compiled[self.programs, 1, 1](*arguments)
        return compiled
