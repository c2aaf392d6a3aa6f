"""A Triton driver that compiles for a GPU that need not be there. It checks each launch's tensors, and runs nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from normsurgery.backends.on_triton.building import TRITON_VERSION, leave_background
from normsurgery.backends.on_triton.constants import INTERPRETED
from normsurgery.backends.plans import Chip
from normsurgery.backends.settings import override
from normsurgery.kernel_tools.inspection.machine_code import registers_and_spills
from normsurgery.options import suggest
from normsurgery.spec.layouts import ALIGNMENT


class Target(NamedTuple):
    gpu: GPUTarget
    chip: Chip
    warps: int = 64  # that an SM can hold
    programs: int = 32
    oldest_triton: tuple[int, int] = (3, 3)


def _nvidia(architecture: int, sms: int, shared_bytes: int, *limits: Any) -> Target:
    chip = Chip(sms, prefetches=architecture >= 80, shared_bytes=shared_bytes)
    return Target(GPUTarget("cuda", architecture, 32), chip, *limits)


TARGETS = {
    "sm_75": _nvidia(75, 40, 65536, 32, 16),  # T4
    "sm_80": _nvidia(80, 108, 166912),  # A100
    "sm_86": _nvidia(86, 82, 101376, 48, 16),  # RTX 3090
    "sm_89": _nvidia(89, 142, 101376, 48, 24),  # L40S
    "sm_90": _nvidia(90, 132, 232448),  # H100
    "sm_100": _nvidia(100, 148, 232448),  # B200
    "sm_120": _nvidia(120, 170, 101376, 48, 24),  # RTX 5090
    # An MI300X.
    "gfx942": Target(
        GPUTarget("hip", "gfx942", 64),
        Chip(304, False, 64, shared_bytes=65536),
        oldest_triton=(3, 6),
    ),
}

# Of any library's kernels. Setting an attribute of `Driver` would be slow, and `bench --host` would time it.
LAUNCHES = {"all": 0}
_checks_operands = True
_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}


class WrongOperand(TypeError):
    """A launch was handed a tensor that its kernel was not compiled for. A GPU would misread it in silence."""


def check_operands(source: ASTSource, values: tuple) -> None:
    """`source` is Triton's record of what a kernel was compiled for, and `values` are the kernel's arguments."""
    for index, ((name, compiled_for), value) in enumerate(zip(source.signature.items(), values, strict=True)):
        if not isinstance(value, torch.Tensor):
            if str(compiled_for).startswith("*"):
                raise WrongOperand(f"{source.name} was compiled for a tensor as {name}, but gets {value}.")
            continue
        if _POINTER_TYPES.get(value.dtype, compiled_for) != compiled_for:
            raise WrongOperand(
                f"{source.name} was compiled for {compiled_for} as {name}, but gets {value.dtype}."
            )
        assumes_alignment = ["tt.divisibility", ALIGNMENT] in source.attrs.get((index,), ())
        if assumes_alignment != (value.data_ptr() % ALIGNMENT == 0):
            raise WrongOperand(f"{source.name} was compiled for another alignment of {name}.")


@contextlib.contextmanager
def without_checking_operands() -> Iterator[None]:
    """Leave out the checks while the host is timed, since a real driver does not make them."""
    global _checks_operands
    _checks_operands = False
    try:
        yield
    finally:
        _checks_operands = True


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
        with override(
            chip=driver.target.chip,
            driver=driver.get_current_device(),
            on_amd=driver.target.gpu.backend == "hip",
        ):
            try:
                yield
            finally:
                leave_background()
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
        return {"max_shared_mem": self.target.chip.shared_bytes, "multiprocessor_count": self.target.chip.sms}

    def load_binary(self, name: str, binary: bytes, *rest: object) -> tuple:
        """Return module, function, registers, spills and, in newer Tritons, the most threads in a program."""
        usage = registers_and_spills(binary) if self.target.gpu.backend == "cuda" else (0, 0)
        return (self, self, *usage) if TRITON_VERSION < (3, 4) else (self, self, *usage, 1024)

    def unload_module(self, module: object) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: object, metadata: object) -> Callable[..., None]:
        def launch(*arguments: object) -> None:
            LAUNCHES["all"] += 1
            if _checks_operands:
                # The operands come after the grid, the stream, the function and the hooks.
                check_operands(source, arguments[9:])

        return launch
