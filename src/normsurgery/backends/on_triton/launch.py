"""Starting kernels with little host time, on the input's device and stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from normsurgery._compat import raw_stream
from normsurgery.backends import settings
from normsurgery.backends.contract import KernelBuildError
from normsurgery.backends.on_triton.constants import INTERPRETED, Constants
from normsurgery.backends.plans import Tile

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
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
    result: Any  # the compiled kernel, or the bytes that the interpreter moved for each operand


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

    def __init__(
        self, kernel: Any, device: torch.device, programs: int, fixed: Constants, **scalars: Any
    ) -> None:
        self.kernel, self.programs, self.fixed, self.scalars = kernel, programs, fixed, scalars
        self.gpu, self.on_amd = device.index if device.type == "cuda" else None, settings.current.on_amd
        # A kernel takes its pointers, then its scalars, then its constants.
        self.names = [name for name in kernel.arg_names if name.endswith("_ptr")]
        self.trailing = (*(scalars[name] for name in kernel.arg_names[len(self.names) : -1]), fixed)
        self.built = fixed.built.setdefault((kernel.fn, self.gpu, settings.current.driver), {})
        self.ready: dict[tuple, tuple] = {}

    def start(self, pointers: Pointers) -> None:
        """The kernel takes the pointers that it names. One that is missing is None."""
        if self.gpu is not None and self.gpu != torch.cuda.current_device():
            with torch.cuda.device(self.gpu):
                return self.start(pointers)
        tensors = tuple(map(pointers.get, self.names))
        # Scalars have fixed types and are never specialised, and `spec.layouts` has seen to dtypes and alignment.
        # So only which pointers are given can change from call to call.
        key: tuple = tuple(map(type, tensors))
        arguments = tensors + self.trailing
        if self.on_amd:  # where operands under 2 GiB also get 32-bit addressing
            key += tuple(t.untyped_storage().nbytes() < 2**31 for t in tensors if t is not None)
        result, run, function, metadata = self.ready.get(key) or self._prepare(key, arguments)
        try:
            if run is not None:
                stream = 0 if self.gpu is None else raw_stream(self.gpu)
                run(self.programs, 1, 1, stream, function, metadata, None, None, None, *arguments)
            else:
                result = self._start_slowly(result, arguments)
        except RuntimeError as error:  # CUDA may put off loading a kernel until its first launch
            _raise_if_out_of_memory(error)
            raise
        for launches in RECORDS:
            given = {name: tensor for name, tensor in zip(self.names, tensors) if tensor is not None}
            launches.append(
                Launch(self.kernel.fn.__name__, self.programs, given, self.scalars, self.fixed, result)
            )

    def _prepare(self, key: tuple, arguments: tuple) -> tuple:
        """The compiled kernel, and the parts of it that a direct launch needs."""
        variant = (
            *key[len(self.names) :],
            *(t if t is None else t.dtype for t in arguments[: len(self.names)]),
        )
        if variant not in self.built:
            self.built[variant] = None if INTERPRETED else _build(self.kernel, arguments, self.fixed.tile)
        compiled = self.built[variant]
        is_direct = _CALLS_LAUNCHER and not isinstance(compiled, str | None)
        parts = (
            (compiled.run, compiled.function, compiled.packed_metadata) if is_direct else (None, None, None)
        )  # type: ignore[union-attr]
        return self.ready.setdefault(key, (compiled, *parts))

    def _start_slowly(self, compiled: Any, arguments: tuple) -> Any:
        if INTERPRETED:
            from normsurgery.backends.on_triton.interpreter import interpret

            return interpret(self.kernel, self.programs, arguments)
        if isinstance(compiled, str):
            raise KernelBuildError(compiled)
        compiled[self.programs, 1, 1](*arguments)
        return compiled


def _raise_if_out_of_memory(error: Exception) -> None:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        raise error
    if "out of memory" in str(error).lower():
        # Composer's auto-microbatching, and accelerate's batch size finder, know it by these first words.
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Triton could not load a kernel: {error}"
        ) from error


def _build(kernel: Any, arguments: tuple, tile: Tile) -> Any:
    """The compiled and loaded kernel, or the reason why there is none."""
    try:
        # Without a limit, ptxas aims at an occupancy that the plan has no programs for, and saves registers
        # by moving each load down to its use. A variant that spills at the limit gets more.
        most, allowed = tile._replace(occupancy=1).registers, tile.registers
        compiled = _load(kernel, arguments, tile.warps, allowed)
        while compiled.n_spills and allowed < most and not settings.current.on_amd:
            allowed = min(most, allowed + 16)
            compiled = _load(kernel, arguments, tile.warps, allowed)
    except Exception as error:
        _raise_if_out_of_memory(error)
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        return f"Triton {triton.__version__} could not build a kernel: {type(cause).__name__}: {cause}"
    return compiled


def _load(kernel: Any, arguments: tuple, warps: int, registers: int) -> Any:
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}  # see `arithmetic`
    if not settings.current.on_amd:
        options["maxnreg"] = registers
    compiled = kernel.run(*arguments, grid=(1,), warmup=True, **options)
    compiled[1, 1, 1]  # loads it, and checks that it fits the device
    return compiled
