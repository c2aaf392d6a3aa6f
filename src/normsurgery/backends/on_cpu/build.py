"""Compiling a C++ kernel on first use, into a cache that processes share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from normsurgery.backends.contract import KernelError, cache_folder

SWITCH = "NORMSURGERY_CPU_KERNELS"
SOURCES = Path(__file__).parent
# Named instructions, not -march=native: machines may share a home folder, and so the cache. Without
# contraction, forward and backward round a ReLU's input alike.
FLAGS = "-std=c++17 -O3 -shared -fPIC -fopenmp -mavx2 -mfma -mf16c -ffp-contract=off -fno-math-errno".split()
SECONDS = 120

_failures: list[str] = []


def why_not() -> str:
    """Return why no kernel can be built in this process, or an empty string."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (sys.platform == "linux" and platform.machine() == "x86_64" and has_avx2):
        return "they need Linux on x86-64 with AVX2"
    if shutil.which(_compiler()[0]) is None:
        return f"there is no C++ compiler {_compiler()[0]!r}"
    return _failures[0] if _failures else ""


@functools.cache
def library(source: str, *definitions: str) -> ctypes.CDLL | None:
    """Return `source`, compiled with these macros and loaded."""
    if why_not():
        return None
    try:
        return _load([*_compiler(), *FLAGS, *(f"-D{macro}" for macro in definitions)], source)
    except (OSError, subprocess.SubprocessError, KernelError) as error:
        _failures.append(f"building one failed: {error}")
    # Logged, because a warning could be raised as an error, and nothing that was asked for is missing.
    logging.getLogger("normsurgery").warning("normsurgery runs without its CPU kernels: %s", _failures[0])
    return None


def _compiler() -> list[str]:
    return os.environ.get("CXX", "").split() or ["g++"]


def _load(command: list[str], source: str) -> ctypes.CDLL:
    digest = hashlib.sha256(repr((command, platform.libc_ver())).encode())
    for file in (SOURCES / source, *sorted(SOURCES.glob("*.h"))):
        digest.update(file.read_bytes())
    name = f"{Path(source).stem}-{digest.hexdigest()[:16]}.so"
    command = [*command, str(SOURCES / source)]
    if (cache := cache_folder()) is not None:
        with contextlib.suppress(OSError):  # not there yet, or built for another system
            if _is_whole((cache / name).read_bytes()):
                return ctypes.CDLL(str(cache / name))
        with contextlib.suppress(OSError):  # such as a read-only home
            cache.mkdir(parents=True, exist_ok=True)
            return _build(command, cache / name)
    with tempfile.TemporaryDirectory() as folder:
        return _build(command, Path(folder, name))


def _build(command: list[str], target: Path) -> ctypes.CDLL:
    # Renamed into place, so that ranks which start together never load half a file.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        built = Path(folder, target.name)
        done = subprocess.run(
            [*command, "-o", str(built)], capture_output=True, text=True, errors="replace", timeout=SECONDS
        )
        if done.returncode:
            raise KernelError(f"{command[0]} exited with {done.returncode}", done.stderr.strip()[:500])
        code = built.read_bytes()
        built.write_bytes(code + hashlib.sha256(code).digest())
        built.replace(target)
    return ctypes.CDLL(str(target))


def _is_whole(content: bytes) -> bool:
    """A built file ends with its checksum, because loading one that was cut short kills the process."""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]
