"""Compiling and loading kernels, and naming the cause when that fails."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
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
PARSES_IN_THREADS = not (3, 11) <= sys.version_info < (3, 11, 8)  # see CPython's issue 106905
SECONDS_BETWEEN_REPORTS = 5
# Without Python's headers no kernel can be loaded, and each attempt would print the C compiler's complaint again.
_without_headers: list[KernelError] = []


class Order(NamedTuple):
    """One variant of a kernel. Its operands serve only to give their dtypes."""

    kernel: JITFunction
    arguments: tuple
    tile: Tile
    gpu: int | None


_in_background: weakref.WeakSet[Future] = weakref.WeakSet()


def compile_in_background(order: Order) -> Future | None:
    """Fill Triton's cache on another core. `build` then finds the kernel there, or reports why it failed."""

    def compile_it() -> None:
        with _on_device(order.gpu):
            _compile(order, order.tile.registers)

    # An older compiler holds the GIL, and is not safe in threads.
    if TRITON_VERSION < (3, 6) or _without_headers or not _has_cache_folder():
        return None
    future = _pool(os.getpid()).submit(compile_it)
    _in_background.add(future)
    return future


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads, so each process gets its own."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS), "normsurgery-compiler")


def leave_background(*futures: Future | None) -> None:
    """Wait for those that have begun, and cancel the others. Without arguments, it is all of them."""
    wait([future for future in futures or list(_in_background) if future and not future.cancel()])


def wait_unless_threads_are_safe() -> None:
    """On these Pythons, our threads could make the user's own `ast.parse` raise, and so any other Triton kernel."""
    if not PARSES_IN_THREADS:
        wait(list(_in_background))


def _on_device(gpu: int | None) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu)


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


def build(order: Order, in_background: Future | None) -> CompiledKernel:
    """Return the compiled and loaded kernel, or raise a `KernelError`."""
    if _without_headers:
        raise _without_headers[0].without_traceback()
    try:
        # Without a limit, ptxas aims at an occupancy that the plan has no programs for, and saves registers
        # by moving each load down to its use. A variant that spills at the limit gets more.
        most, allowed = order.tile._replace(occupancy=1).registers, order.tile.registers
        with reporter.building(), _with_a_cache_folder(), _on_device(order.gpu):
            leave_background(in_background)
            compiled = _load(order, allowed)
            while compiled.n_spills and allowed < most and not settings.current.on_amd:
                allowed = min(most, allowed + 16)
                compiled = _load(order, allowed)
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


def _compile(order: Order, registers: int) -> CompiledKernel:
    options = {"num_warps": order.tile.warps, "num_stages": 1, "enable_fp_fusion": False}  # see `arithmetic`
    if not settings.current.on_amd:
        options["maxnreg"] = registers
    return order.kernel.run(*order.arguments, grid=(1,), warmup=True, **options)


def _load(order: Order, registers: int) -> CompiledKernel:
    compiled = _compile(order, registers)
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


def _has_cache_folder() -> bool:
    return home_folder() is not None or bool({"TRITON_HOME", "TRITON_CACHE_DIR"} & os.environ.keys())


@contextlib.contextmanager
def _with_a_cache_folder() -> Iterator[None]:
    """For a user without a home, Triton would make a folder named ~ in the working directory."""
    if _has_cache_folder():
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
