"""Triton's interpreter, corrected and made strict for the length of one of our launches.

The stock interpreter truncates to bf16 where hardware rounds, rounds twice in `tl.fma`, lets a kernel
stray outside its tensors, and hides races by running programs in order. These patches use private names of
Triton 3.3 to 3.8.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import JITFunction
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_lock = threading.Lock()  # the interpreter's state is global


class KernelFault(RuntimeError):
    """A kernel did something that would be wrong, or a race, on a GPU."""


class _Operand:
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.width = name, tensor.element_size()
        self.start = tensor.data_ptr()
        # A gate or a shift may be a slice. Every other operand is dense.
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        self.end = self.start + extent * self.width
        self.is_own: np.ndarray | None = None
        if extent > tensor.numel():
            self.is_own = np.zeros(extent, bool)
            np.lib.stride_tricks.as_strided(self.is_own, tensor.shape, tensor.stride())[...] = True
        self.read = self.written = 0
        self.touched = np.zeros(tensor.numel(), bool)

    def owns(self, addresses: np.ndarray) -> bool:
        """Return whether it owns those addresses, which lie within its extent."""
        return self.is_own is None or bool(self.is_own[(addresses - self.start) // self.width].all())


class _Memory:
    """Checks each access of a launch against its operands, and counts the bytes."""

    def __init__(self, operands: list[_Operand]) -> None:
        self.operands = operands

    def access(self, pointers: TensorHandle, mask: TensorHandle, writing: bool) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        around = (operand for operand in self.operands if operand.start <= low and high < operand.end)
        operand = next((operand for operand in around if operand.owns(addresses)), None)
        if operand is None:
            raise KernelFault(f"out-of-bounds {'store' if writing else 'load'}")
        if writing:
            elements = (addresses - operand.start) // operand.width
            if operand.touched[elements].any() or np.unique(elements).size < elements.size:
                raise KernelFault(f"an element of {operand.name} is written twice")
            operand.touched[elements] = True
            operand.written += addresses.size * operand.width
        else:
            operand.read += addresses.size * operand.width
        if operand.read and operand.written:
            raise KernelFault(f"{operand.name} is both read and written in one launch")


def interpret(kernel: JITFunction, programs: int, arguments: tuple) -> dict[str, int]:
    """Run a kernel, and return the bytes that it loaded or stored through each pointer."""
    on_host = [_on_host(value) if isinstance(value, torch.Tensor) else value for value in arguments]
    named = zip(kernel.arg_names, on_host)
    memory = _Memory([_Operand(name, value) for name, value in named if isinstance(value, torch.Tensor)])
    with _lock, contextlib.ExitStack() as patches, np.errstate(all="ignore"):
        for owner, name, replacement in (*_memory_patches(memory), *_language_patches()):
            patches.enter_context(mock.patch.object(owner, name, replacement))
        kernel[(programs,)](*on_host)
    written = {operand.name for operand in memory.operands if operand.written}
    for name, original, result in zip(kernel.arg_names, arguments, on_host):
        if name in written and result is not original:
            original.copy_(result)
    return {operand.name: operand.read + operand.written for operand in memory.operands}


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copy it to the host with the same strides, which `Tensor.cpu` does not keep for a slice."""
    if tensor.is_cpu:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def _memory_patches(memory: _Memory) -> list[tuple[object, str, Callable]]:
    builder = stock.InterpreterBuilder
    stock_load, stock_store = builder.create_masked_load, builder.create_masked_store

    def load(
        self: InterpreterBuilder,
        pointers: TensorHandle,
        mask: TensorHandle,
        other: TensorHandle | None,
        *rest: object,
        **named: object,
    ) -> TensorHandle:
        if other is None and not mask.data.all():
            raise KernelFault("a masked load has no `other`, so a GPU would leave its lanes undefined")
        memory.access(pointers, mask, writing=False)
        return stock_load(self, pointers, mask, other, *rest, **named)

    def store(
        self: InterpreterBuilder,
        pointers: TensorHandle,
        value: TensorHandle,
        mask: TensorHandle | None,
        *rest: object,
        **named: object,
    ) -> None:
        memory.access(pointers, mask, writing=True)
        return stock_store(self, pointers, value, mask, *rest, **named)

    return [
        (builder, "create_masked_load", load),
        (builder, "create_masked_store", store),
        # Triton's own copying to the host and back keeps each tensor alive in a reference cycle.
        (stock.GridExecutor, "_init_args_hst", lambda self, arguments, named: (arguments, named)),
        (stock.GridExecutor, "_restore_args_dev", lambda *unused: None),
    ]


@functools.cache
def _is_in_core(function: Callable) -> bool:
    return any(value is tl.core for value in function.__globals__.values())


def _language_patches() -> list[tuple[object, str, Callable]]:
    builder = stock.InterpreterBuilder
    stock_cast, stock_binary = builder.cast_impl, builder.binary_op
    stock_patch, stock_patch_tensor = stock._patch_lang, stock._patch_lang_tensor
    patched: dict[bool, object] = {}

    def cast(self: InterpreterBuilder, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        if source.dtype.scalar == tl.bfloat16:
            source = stock.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if dtype.scalar != tl.bfloat16:
            return stock_cast(self, source, dtype)
        rounded = torch.from_numpy(np.array(source.data, np.float32)).bfloat16()
        return stock.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def binary(
        self: InterpreterBuilder, left: TensorHandle, right: TensorHandle, operation: object
    ) -> TensorHandle:
        if left.dtype.scalar in (tl.bfloat16, tl.float16):
            raise KernelFault("arithmetic in 16 bits")
        return stock_binary(self, left, right, operation)

    def fma(
        self: InterpreterBuilder, left: TensorHandle, right: TensorHandle, addend: TensorHandle
    ) -> TensorHandle:
        exact = left.data.astype(np.float64) * right.data + addend.data
        return stock.TensorHandle(exact.astype(addend.data.dtype), addend.dtype.scalar)

    def patch_tensor(tensor: type[tl.tensor], *rest: object) -> None:
        stock_patch_tensor(tensor, *rest)
        # NumPy 2.4 refuses the int() of a one-element array that Triton 3.3 and 3.6 take of loop bounds.
        tensor.__index__ = lambda self: int(self.handle.data.item())

    def patch_once(function: object) -> object:
        """Triton patches its language again on each call of a helper, which takes most of the time."""
        in_core = _is_in_core(function)
        if in_core not in patched:
            patched[in_core] = stock_patch(function)
        return patched[in_core]

    return [
        (builder, "cast_impl", cast),
        (builder, "binary_op", binary),
        (builder, "create_fma", fma),
        # Only Triton's debug mode acts on these checks, and they triple the cost of integer arithmetic.
        (stock.interpreter_builder, "options", stock.InterpreterOptions(sanitize_overflow=False)),
        (stock, "_patch_lang_tensor", patch_tensor),
        (stock, "_patch_lang", patch_once),
    ]
