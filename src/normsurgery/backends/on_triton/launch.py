"""Starting kernels with little host time, on the input's device and stream."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from normsurgery._compat import raw_stream
from normsurgery.backends.contract import KernelBuildError, has_memory
from normsurgery.backends.on_triton.constants import INTERPRETED, Constants
from normsurgery.backends.plans import Chip, Tile, Tuning
from normsurgery.spec import Saved

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
# Going straight to the launcher, as Inductor does, halves a launch's host time and skips Triton's
# launch hooks. Its arguments are private, so only versions that the tests cover do it.
_CALLS_LAUNCHER = TRITON_VERSION in ((3, 3), (3, 6), (3, 8))
# Freed storage leaves a tensor's offset as its address. Only addresses below this need a closer look.
_LARGEST_OFFSET = 1 << 42


class Launch(NamedTuple):
    name: str
    programs: int
    operands: dict[str, Tensor]
    scalars: dict[str, Any]
    constants: Constants
    result: Any  # the compiled kernel, or the bytes that the interpreter moved for each operand


class Settings:
    """Process-wide state that benchmarks, inspection and tests change for a while."""

    tuning: Tuning | None = None  # in place of the tuning file's, or the default
    chip: Chip | None = None  # in place of the device's own
    on_amd = torch.version.hip is not None
    compiles_only = False  # a driver that runs nothing stands in for a GPU, so tensors need no memory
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
    return Settings.chip or _chip(tensor.get_device() if tensor.is_cuda else None)


@functools.cache
def _chip(index: int | None) -> Chip:
    if index is None:
        return Chip()
    properties = torch.cuda.get_device_properties(index)
    prefetches = torch.version.hip is None and properties.major >= 8
    return Chip(properties.multi_processor_count, prefetches, properties.warp_size, properties.name)


def runs_off_gpu(x: Tensor) -> bool:
    """Whether the interpreter, or a driver that stands in for a GPU, can take this tensor."""
    if Settings.compiles_only or (INTERPRETED and x.is_cpu):
        return True
    try:
        return x.is_cpu and triton.runtime.driver.active.get_active_torch_device().type == "cpu"
    except RuntimeError:  # there is no driver
        return False


def kept_operands(saved: Saved, source: Saved) -> tuple[Tensor | None, Tensor | None]:
    """What a forward kernel writes for backward: nothing where its source is kept as it is."""
    return (None, None) if saved is source else (saved.values, saved.scales)


def launch(kernel: Any, programs: int, tensors: tuple[Any, ...], scalars: tuple, fixed: Constants) -> None:
    """Run `kernel(*tensors, *scalars, fixed)`. Absent tensors are None."""
    # Scalars have fixed types and are never specialised, so this key is all that Triton's own dispatch
    # would work out, at a fraction of its cost.
    types, present = [kernel.fn], None
    note = types.append
    for t in tensors:  # quicker than a comprehension before Python 3.12
        if t is None:
            note(None)
            continue
        address, present = t.data_ptr(), t
        if address < _LARGEST_OFFSET and not Settings.compiles_only and not has_memory(t):
            _refuse(kernel.arg_names[len(types) - 1], t)
        note((t.dtype,) if address & 15 else t.dtype)
    device = present.get_device()  # type: ignore[union-attr]
    if INTERPRETED:
        from normsurgery.backends.on_triton.interpreter import interpret

        result: Any = interpret(kernel, programs, (*tensors, *scalars, fixed))
    elif device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, tensors, scalars, fixed)
    else:
        types.append(device if device >= 0 else triton.runtime.driver.active.get_current_device())
        if Settings.on_amd:  # where operands under 2 GiB also get 32-bit addressing
            types += (t.untyped_storage().nbytes() < 2**31 for t in tensors if t is not None)
        key = tuple(types)
        result = fixed.built.get(key)
        if result is None:
            result = fixed.built[key] = _build(kernel, (*tensors, *scalars, fixed), fixed.tile)
        if isinstance(result, str):
            raise KernelBuildError(result)
        try:
            if _CALLS_LAUNCHER:
                stream = raw_stream(device) if device >= 0 else 0
                function, metadata = result.function, result.packed_metadata
                result.run(
                    programs, 1, 1, stream, function, metadata, None, None, None, *tensors, *scalars, fixed
                )
            else:
                result[programs, 1, 1](*tensors, *scalars, fixed)
        except RuntimeError as error:  # CUDA may put off loading a kernel until its first launch
            _raise_if_out_of_memory(error)
            raise
    for launches in Settings.records:
        launches.append(describe_launch(kernel, programs, tensors, scalars, fixed)._replace(result=result))


def describe_launch(kernel: Any, programs: int, tensors: tuple, scalars: tuple, fixed: Constants) -> Launch:
    operands = {name: tensor for name, tensor in zip(kernel.arg_names, tensors) if tensor is not None}
    named = dict(zip(kernel.arg_names[len(tensors) :], scalars))
    return Launch(kernel.fn.__name__, programs, operands, named, fixed, None)


def _refuse(argument: str, tensor: Tensor) -> None:
    name = {"x_ptr": "input", "values_ptr": "saved input"}.get(argument, argument.removesuffix("_ptr"))
    raise RuntimeError(
        f"a norm's {name}, of shape {tuple(tensor.shape)}, is not allocated: its storage has been freed, as "
        "sharding libraries do to parameters between uses, or it never had any."
    )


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
        while compiled.n_spills and allowed < most and not Settings.on_amd:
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
    if not Settings.on_amd:
        options["maxnreg"] = registers
    compiled = kernel.run(*arguments, grid=(1,), warmup=True, **options)
    compiled[1, 1, 1]  # loads it, and checks that it fits the device
    return compiled
