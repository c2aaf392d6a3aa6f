"""Tensors as the backends read them: dense, aligned, allocated, and of the spec's dtypes. Others are copied.

Launches check none of this again, since a small step waits for Python.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normsurgery._compat import FakeTensor, is_faking
from normsurgery.spec import Inputs, Outputs, Parameters, Saved, Spec
from normsurgery.spec.formats import FORMATS
from normsurgery.spec.geometry import CHANNELS_LAST

ALIGNMENT = 16  # bytes
LONGEST_VECTOR = 8  # elements that a kernel reads at once, from each of its operands
# Freed storage leaves a tensor's offset as its address. Only addresses below this need a closer look.
LARGEST_OFFSET = 1 << 42
LONGEST_STRIDE = 1 << 22  # between rows, so that offsets within a tile have 32 bits


def dense_operands(spec: Spec, inputs: Inputs, parameters: Parameters) -> tuple[Inputs, Parameters]:
    x = dense("input", inputs.x, spec.in_dtype, spec.channels_last)
    residual = dense("residual", inputs.residual, spec.residual_dtype)
    gate = in_rows("gate", inputs.gate, spec.gate_dtype, spec.gate_stride, spec)
    shift = in_rows("shift", inputs.shift, spec.shift_dtype, spec.shift_stride, spec)
    weight = dense("weight", parameters.weight, spec.weight_dtype)
    bias = dense("bias", parameters.bias, spec.bias_dtype)
    add = dense("add", inputs.add, spec.add_dtype)
    inputs, parameters = Inputs(x, residual, shift=shift, gate=gate, add=add), Parameters(weight, bias)
    # A copy of a sliced gate has another stride, which is sound because a call with a gate is described again.
    return _saveable(spec, inputs), _saveable(spec, parameters)


def are_dense(spec: Spec, inputs: Inputs, parameters: Parameters) -> bool:
    if any(_is_unsaveable(spec, tensor) for tensor in inputs + parameters):
        return False
    others = [tensor for tensor in (inputs.residual, inputs.add, *parameters) if tensor is not None]
    sliced = [tensor for tensor in (inputs.gate, inputs.shift) if tensor is not None]
    are_readable = all(_own_stride(tensor, spec.row_dims) for tensor in sliced)
    return are_readable and is_dense(inputs.x, spec.channels_last) and all(map(is_dense, others))


def _saveable(spec: Spec, record: Any) -> Any:
    return record._make(tensor.clone() if _is_unsaveable(spec, tensor) else tensor for tensor in record)


def _is_unsaveable(spec: Spec, tensor: Tensor | None) -> bool:
    """Autograd saves no tensor from inference mode. Stock code often saves only what it makes of one."""
    return bool(spec.wanted) and tensor is not None and tensor.is_inference()


def row_stride(tensor: Tensor | None, dims: int) -> int:
    """For a gate or a shift whose rows have `dims` dimensions: its own if it is read in place, or else a copy's."""
    if tensor is None:
        return 0
    return _own_stride(tensor, dims) or tensor.shape[-dims:].numel()


def in_rows(name: str, tensor: Tensor | None, dtype: torch.dtype | None, stride: int, spec: Spec) -> Any:
    """Return a gate or a shift with its rows `stride` apart.

    It is often a slice of a projection, which is read in place.
    """
    dims = spec.row_dims
    if tensor is None or (tensor.dtype is dtype and _own_stride(tensor, dims) == stride):
        return tensor
    rows = dense(name, tensor, dtype).flatten(-dims)
    if stride == rows.shape[-1]:
        return rows.reshape(tensor.shape)
    # A hook has handed back a dense copy of a slice.
    return functional.pad(rows, (0, stride - rows.shape[-1]))[..., : rows.shape[-1]].view(tensor.shape)


def _own_stride(tensor: Tensor, dims: int) -> int:
    """Return zero unless its rows are dense, aligned and evenly spaced."""
    width = tensor.shape[-dims:].numel()
    if is_dense(tensor):
        return width
    steps = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    expected, row = 1, 0
    for size, stride in reversed(steps):
        if expected == width and not row:
            expected = row = stride
        if stride != expected:
            return 0
        expected *= size
    is_aligned = row % LONGEST_VECTOR == 0 and _is_readable(tensor)
    return row if is_aligned and width <= row <= LONGEST_STRIDE else 0


def dense_saved(spec: Spec, saved: Saved) -> Saved:
    """Hooks and compilers may have handed the tensors back with other strides or dtypes."""
    for name, tensor, shape in (
        ("input", saved.values, spec.shape),
        ("weight", saved.weight, spec.parameter_shape),
        ("bias", saved.bias, spec.parameter_shape),
        ("gate or scale", saved.gate, spec.gate_shape),
        ("shift", saved.shift, spec.gate_shape),
        ("added term", saved.add, spec.add_shape),
    ):
        # Autograd does not notice a new `.data`, and a kernel would run past its end.
        if tensor is not None and tensor.shape != tuple(shape):
            raise RuntimeError(
                f"the {name} of a {spec.kind} had shape {tuple(shape)} in forward, "
                f"but has shape {tuple(tensor.shape)} in backward."
            )
    return Saved(
        dense("saved input", saved.values, FORMATS[spec.keep].stored_as or spec.in_dtype, spec.channels_last),
        dense("scales", saved.scales, spec.scale_dtype),
        dense("mean", saved.mean, torch.float32),
        dense("rstd", saved.rstd, torch.float32),
        dense("weight", saved.weight, spec.weight_dtype),
        dense("bias", saved.bias, spec.bias_dtype),
        in_rows("gate", saved.gate, spec.gate_dtype, spec.gate_stride, spec),
        in_rows("shift", saved.shift, spec.shift_dtype, spec.shift_stride, spec),
        dense("add", saved.add, spec.add_dtype),
    )


def dense_arriving(spec: Spec, dy: Tensor, of_total: Tensor | None) -> Outputs:
    of_total = None if of_total is None else dense("gradient", of_total, spec.in_dtype)
    return Outputs(dense("gradient", dy, spec.out_dtype, spec.channels_last), of_total)


def dense(name: str, tensor: Tensor | None, dtype: torch.dtype | None, channels_last: bool = False) -> Any:
    if tensor is None or (tensor.dtype is dtype and is_dense(tensor, channels_last)):
        return tensor
    if not _is_fake(tensor) and tensor.numel() and not has_memory(tensor):
        raise RuntimeError(
            f"a norm's {name}, of shape {tuple(tensor.shape)}, is not allocated: its storage has been freed, as "
            "sharding libraries do to parameters between uses, or it never had any."
        )
    layout = CHANNELS_LAST[tensor.dim()] if channels_last else torch.contiguous_format
    return tensor.to(dtype, memory_format=layout, copy=True).resolve_neg()


def is_dense(tensor: Tensor, channels_last: bool = False) -> bool:
    if channels_last:
        return tensor.is_contiguous(memory_format=CHANNELS_LAST[tensor.dim()]) and _is_readable(tensor)
    return tensor.is_contiguous() and _is_readable(tensor)


def _is_readable(tensor: Tensor) -> bool:
    if tensor.is_neg():  # a negated view has the other sign in memory
        return False
    if type(tensor) is FakeTensor:
        return True
    address = tensor.data_ptr()
    return (not address % ALIGNMENT and (address > LARGEST_OFFSET or has_memory(tensor))) or is_faking()


def _is_fake(tensor: Tensor) -> bool:
    """Under a fake mode no kernel reads even a real tensor, so its address does not matter."""
    return type(tensor) is FakeTensor or is_faking()


def has_memory(tensor: Tensor) -> bool:
    return tensor.is_meta or tensor.data_ptr() > tensor.element_size() * tensor.storage_offset()
