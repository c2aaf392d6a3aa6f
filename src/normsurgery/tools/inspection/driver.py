"""A Triton driver that compiles for a GPU that need not be there, and runs nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from normsurgery.backends.on_triton.constants import INTERPRETED
from normsurgery.backends.on_triton.launch import TRITON_VERSION, override
from normsurgery.backends.plans import Chip
from normsurgery.options import suggest
from normsurgery.tools.inspection.machine_code import registers_and_spills


class Target(NamedTuple):
    gpu: GPUTarget
    chip: Chip
    shared_bytes: int  # the most that one program may use
    warps: int = 64  # that an SM can hold
    programs: int = 32
    oldest_triton: tuple[int, int] = (3, 3)


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), Chip(108), 166912),  # A100
    "sm_89": Target(GPUTarget("cuda", 89, 32), Chip(142), 101376, 48, 24),  # L40S
    "sm_90": Target(GPUTarget("cuda", 90, 32), Chip(132), 232448),  # H100
    "sm_100": Target(GPUTarget("cuda", 100, 32), Chip(148), 232448),  # B200
    "gfx942": Target(
        GPUTarget("hip", "gfx942", 64), Chip(304, False, 64), 65536, oldest_triton=(3, 6)
    ),  # MI300X
}


@contextlib.contextmanager
def compile_only(name: str) -> Iterator[Target]:
    """Inside, `backend="triton"` compiles each launch on CPU or meta tensors, and leaves its outputs unset."""
    if name not in TARGETS:
        raise ValueError(f"unknown target {name!r}. {suggest(name, TARGETS)}")
    target = TARGETS[name]
    if TRITON_VERSION < target.oldest_triton:
        raise RuntimeError(f"{name} needs Triton {'.'.join(map(str, target.oldest_triton))} or newer.")
    with standing_in(Driver(target)), override(compiles_only=True):
        yield target


@contextlib.contextmanager
def standing_in(driver: Driver) -> Iterator[None]:
    if INTERPRETED:
        raise RuntimeError("kernels cannot be compiled in a process that has TRITON_INTERPRET=1.")
    # Triton's own reset would look for a real GPU.
    before = dict(vars(triton.runtime.driver))
    triton.runtime.driver.set_active(driver)
    try:
        with override(chip=driver.target.chip, on_amd=driver.target.gpu.backend == "hip"):
            yield
    finally:
        vars(triton.runtime.driver).update(before)


class Driver:
    def __init__(self, target: Target) -> None:
        self.target, self.utils, self.device = target, self, f"{type(self).__module__} {target.gpu.arch}"

    def get_current_target(self) -> GPUTarget:
        return self.target.gpu

    def get_current_device(self) -> str:
        """Triton keeps a cache of kernels for each device."""
        return self.device

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": self.target.shared_bytes, "multiprocessor_count": self.target.chip.sms}

    def load_binary(self, name: str, binary: bytes, *rest: Any) -> tuple:
        """Module, function, registers, spills and, in newer Tritons, the most threads in a program."""
        usage = registers_and_spills(binary) if self.target.gpu.backend == "cuda" else (0, 0)
        return (self, self, *usage) if TRITON_VERSION < (3, 4) else (self, self, *usage, 1024)

    def unload_module(self, module: object) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: object, metadata: object) -> Callable[..., None]:
        return lambda *arguments: None
