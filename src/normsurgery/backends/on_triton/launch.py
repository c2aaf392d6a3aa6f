"""Starting kernels with little host time, on the input's device and stream."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import JITFunction

from normsurgery.backends.contract import (
    LARGEST_CODE,
    KernelBuildError,
    Norm,
    Saved,
    scale_block,
    smallest_scale,
)
from normsurgery.backends.on_triton.tiles import locate
from normsurgery.backends.plans import Chip, Tile, Tuning

# Triton reads TRITON_INTERPRET as each kernel is defined, so ask a kernel.
INTERPRETED = not isinstance(locate, JITFunction)
TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
# Going straight to the launcher, as Inductor does, halves a launch's host time and skips Triton's
# launch hooks. Its arguments are private, so only versions that the tests cover do it.
_CALLS_LAUNCHER = TRITON_VERSION in ((3, 3), (3, 6), (3, 8))


class Constants:
    """The compile-time constants of a launch, passed to the kernel as one constexpr."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields if INTERPRETED else {k: tl.constexpr(v) for k, v in fields.items()})
        self.fields = fields
        self.built: dict[tuple, Any] = {}
        self.value = self  # the interpreter passes this object where the compiler wraps it

    def __repr__(self) -> str:
        """Triton keys its caches on this."""
        return "K_" + "_".join(f"{name}_{value}" for name, value in self.fields.items())


class Launch(NamedTuple):
    name: str
    programs: int
    operands: dict[str, Tensor]
    constants: Constants
    result: Any  # the compiled kernel, or the bytes that the interpreter moved for each operand


class Settings:
    """Process-wide state that benchmarks and inspection change for a while."""

    tuning = Tuning()
    chip_off_gpu = Chip()
    on_amd = torch.version.hip is not None
    simulated_target: object = None  # set while the compile-only driver stands in for a GPU
    records: tuple[list[Launch], ...] = ()


@contextlib.contextmanager
def override(**values: Any) -> Iterator[None]:
    before = {name: getattr(Settings, name) for name in values}
    for name, value in values.items():
        setattr(Settings, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(Settings, name, value)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. The list keeps their tensors alive."""
    launches: list[Launch] = []
    with override(records=(*Settings.records, launches)):
        yield launches


def chip_of(tensor: Tensor) -> Chip:
    return _gpu_chip(tensor.get_device()) if tensor.is_cuda else Settings.chip_off_gpu


@functools.cache
def _gpu_chip(index: int) -> Chip:
    properties = torch.cuda.get_device_properties(index)
    return Chip(properties.multi_processor_count, torch.version.hip is None and properties.major >= 8)


@functools.cache
def constants(tile: Tile, **fields: Any) -> Constants:
    return Constants(**vars(tile), **fields)


def storage_fields(tile: Tile, length: int, norm: Norm) -> dict[str, Any]:
    """The constants that `storage` reads."""
    if norm.keep not in LARGEST_CODE:
        return {}
    block = min(scale_block(length), tile.steps)
    return {
        "keep": norm.keep,
        "block": block,
        "blocks": tile.steps // block,
        "rounding": norm.scale_rounding,
        "largest_code": LARGEST_CODE[norm.keep],
        "smallest_scale": smallest_scale(norm.scale_dtype),
    }


def kept_operands(saved: Saved, source: Saved) -> tuple[Tensor | None, Tensor | None]:
    """What a forward kernel writes for backward: nothing where its source is kept as it is."""
    return (None, None) if saved is source else (saved.values, saved.scales)


def launch(kernel: Any, programs: int, tensors: tuple[Any, ...], scalars: tuple, fixed: Constants) -> None:
    """Run `kernel(*tensors, *scalars, fixed)`. Absent tensors are None, but never the first."""
    device = tensors[0].get_device()
    if INTERPRETED:
        from normsurgery.backends.on_triton.interpreter import interpret

        result: Any = interpret(kernel, programs, (*tensors, *scalars, fixed))
    elif device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, tensors, scalars, fixed)
    else:
        # Scalars have fixed types and are never specialised, so this key is all that Triton's own
        # dispatch would work out, at a fraction of its cost.
        types = [kernel.fn, device, Settings.simulated_target]
        for t in tensors:  # quicker than a comprehension before Python 3.12
            types.append(t if t is None else (t.dtype,) if t.data_ptr() & 15 else t.dtype)
        key = tuple(types)
        if Settings.on_amd:  # where operands under 2 GiB also get 32-bit addressing
            key += tuple(t.untyped_storage().nbytes() < 2**31 for t in tensors if t is not None)
        result = fixed.built.get(key)
        if result is None:
            result = fixed.built[key] = _build(kernel, (*tensors, *scalars, fixed), fixed.fields["warps"])
        if isinstance(result, str):
            raise KernelBuildError(result)
        if _CALLS_LAUNCHER:
            stream = torch._C._cuda_getCurrentRawStream(device) if device >= 0 else 0
            function, metadata = result.function, result.packed_metadata
            result.run(
                programs, 1, 1, stream, function, metadata, None, None, None, *tensors, *scalars, fixed
            )
        else:
            result[programs, 1, 1](*tensors, *scalars, fixed)
    for launches in Settings.records:
        named = {name: tensor for name, tensor in zip(kernel.arg_names, tensors) if tensor is not None}
        launches.append(Launch(kernel.fn.__name__, programs, named, fixed, result))


def _build(kernel: Any, arguments: tuple, warps: int) -> Any:
    """The compiled and loaded kernel, or the reason why there is none."""
    try:
        compiled = _load(kernel, arguments, num_warps=warps)
        # Left to itself, ptxas sometimes spills a register or two to stay under a round number.
        most = min(255, 2048 // warps)
        while compiled.n_spills and "cubin" in compiled.asm and (compiled.metadata.maxnreg or 0) < most:
            allowed = min(most, max(compiled.n_regs, compiled.metadata.maxnreg or 0) + 16)
            compiled = _load(kernel, arguments, num_warps=warps, maxnreg=allowed)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error).lower():
            raise
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        return f"Triton {triton.__version__} could not build a kernel: {type(cause).__name__}: {cause}"
    return compiled


def _load(kernel: Any, arguments: tuple, **options: int) -> Any:
    compiled = kernel.run(*arguments, grid=(1,), warmup=True, num_stages=1, **options)
    compiled[1, 1, 1]  # loads it, and checks that it fits the device
    return compiled
