"""Compiling and loading one kernel, and naming the cause when that fails."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from normsurgery.backends import settings
from normsurgery.backends.contract import KernelError, home_folder
from normsurgery.backends.plans import Tile

# Without Python's headers no kernel can be loaded, and each attempt would print the C compiler's complaint again.
_without_headers: list[KernelError] = []


def build(kernel: Any, arguments: tuple, tile: Tile) -> Any:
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


def _load(kernel: Any, arguments: tuple, warps: int, registers: int) -> Any:
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}  # see `arithmetic`
    if not settings.current.on_amd:
        options["maxnreg"] = registers
    compiled = kernel.run(*arguments, grid=(1,), warmup=True, **options)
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
