"""Compiling and loading kernels, and naming the cause when that fails."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.compiler import CompiledKernel
from triton.compiler.errors import CompilationError
from triton.runtime import JITFunction
from triton.runtime.errors import OutOfResources

from normsurgery.backends import settings
from normsurgery.backends.contract import KernelError, home_folder
from normsurgery.backends.plans import Tile

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
MOST_THREADS = 16
SECONDS_BETWEEN_REPORTS = 5
# Without Python's headers no kernel can be loaded, and each attempt would print the C compiler's complaint again.
_without_headers: list[KernelError] = []


class Order(NamedTuple):
    """One variant of a kernel. Its tensors serve only to give their dtypes."""

    kernel: JITFunction
    arguments: tuple
    tile: Tile


def compile_together(orders: Sequence[Order], gpu: int | None) -> None:
    """Fill Triton's cache on several cores. `build` then finds each kernel there, or reports why it failed."""

    def compile_one(order: Order) -> None:
        with (
            contextlib.suppress(Exception),
            contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu),
        ):
            _compile(order.kernel, order.arguments, order.tile.warps, order.tile.registers)

    # An older compiler holds the GIL, and is not safe in threads.
    if len(orders) > 1 and TRITON_VERSION >= (3, 6) and not _without_headers:
        with _with_a_cache_folder(), ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
            list(pool.map(compile_one, orders))


class _Reporter:
    """It tells the user, on one rank, why a step is taking so long."""

    kernels, seconds, reported_seconds = 0, 0.0, 0.0

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.kernels, self.seconds = self.kernels + 1, self.seconds + time.monotonic() - start
        is_due = self.seconds >= self.reported_seconds + SECONDS_BETWEEN_REPORTS
        if is_due and _is_first_rank() and not settings.current.compiles_only:
            self.reported_seconds = self.seconds
            done = f"{self.kernels} so far, in {self.seconds:.0f} s"
            print(
                f"normsurgery is compiling kernels, which Triton keeps for later runs: {done}",
                file=sys.stderr,
            )


reporter = _Reporter()


def _is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def build(kernel: JITFunction, arguments: tuple, tile: Tile) -> CompiledKernel:
    """Return the compiled and loaded kernel, or raise a `KernelError`."""
    if _without_headers:
        raise _without_headers[0].without_traceback()
    try:
        # Without a limit, ptxas aims at an occupancy that the plan has no programs for, and saves registers
        # by moving each load down to its use. A variant that spills at the limit gets more.
        most, allowed = tile._replace(occupancy=1).registers, tile.registers
        with _with_a_cache_folder():
            compiled = _load(kernel, arguments, tile.warps, allowed)
            while compiled.n_spills and allowed < most and not settings.current.on_amd:
                allowed = min(most, allowed + 16)
                compiled = _load(kernel, arguments, tile.warps, allowed)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise _explained(error) from error
    return compiled


def raise_if_out_of_memory(error: Exception) -> None:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        raise error
    if "out of memory" in str(error).lower():
        # Composer's auto-microbatching, and accelerate's batch size finder, know it by these first words.
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Triton could not load a kernel: {error}"
        ) from error


def _compile(kernel: JITFunction, arguments: tuple, warps: int, registers: int) -> CompiledKernel:
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}  # see `arithmetic`
    if not settings.current.on_amd:
        options["maxnreg"] = registers
    return kernel.run(*arguments, grid=(1,), warmup=True, **options)


def _load(kernel: JITFunction, arguments: tuple, warps: int, registers: int) -> CompiledKernel:
    compiled = _compile(kernel, arguments, warps, registers)
    compiled[1, 1, 1]  # loads it, and checks that it fits the device
    return compiled


def _explained(error: BaseException) -> KernelError:
    """The cause has no file name or size in it, so that it reads the same for every kernel."""
    is_final = isinstance(error, CompilationError | OutOfResources)
    while error.__cause__ is not None:
        error = error.__cause__
    failure = f"Triton {triton.__version__} could not build a kernel"
    if isinstance(error, subprocess.CalledProcessError) and _lacks_python_headers(error.cmd):
        remedy = "Install Python's development files, such as python3-dev, and start again."
        _without_headers.append(KernelError(f"{failure}, because Python.h is missing", remedy))
        return _without_headers[0].without_traceback()
    kind = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return KernelError(f"{failure} ({kind})", str(error), is_final)


def _lacks_python_headers(command: list[str]) -> bool:
    """Triton compiles its launcher from C, and does not pass on what the compiler printed."""
    folders = [Path(word[2:]) for word in map(str, command) if word.startswith("-I")]
    return bool(folders) and not any((folder / "Python.h").exists() for folder in folders)


@contextlib.contextmanager
def _with_a_cache_folder() -> Iterator[None]:
    """For a user without a home, Triton would make a folder named ~ in the working directory."""
    if home_folder() is not None or {"TRITON_HOME", "TRITON_CACHE_DIR"} & os.environ.keys():
        yield
        return
    os.environ["TRITON_CACHE_DIR"] = _temporary_cache().name
    try:
        yield
    finally:
        os.environ.pop("TRITON_CACHE_DIR", None)


@functools.cache
def _temporary_cache() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="normsurgery-")
