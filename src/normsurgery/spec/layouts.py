"""Tensors as the backends read them: dense, aligned, allocated, and of the spec's dtypes. Others are copied.

Launches check none of this again, since a small step waits for Python.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normsurgery._compat import FakeTensor, is_faking
from normsurgery.spec import Inputs, Outputs, Parameters, Saved, Spec
from normsurgery.spec.formats import FORMATS
from normsurgery.spec.geometry import CHANNELS_LAST

ALIGNMENT = 16  # bytes
# Freed storage leaves a tensor's offset as its address. Only addresses below this need a closer look.
LARGEST_OFFSET = 1 << 42


def dense_operands(spec: Spec, inputs: Inputs, parameters: Parameters) -> tuple[Inputs, Parameters]:
    residual = None if inputs.residual is None else dense("residual", inputs.residual, inputs.residual.dtype)
    return (
        Inputs(dense("input", inputs.x, spec.in_dtype, spec.channels_last), residual),
        Parameters(
            dense("weight", parameters.weight, spec.weight_dtype),
            dense("bias", parameters.bias, spec.bias_dtype),
        ),
    )


def are_dense(spec: Spec, inputs: Inputs, parameters: Parameters) -> bool:
    others = [
        tensor for tensor in (inputs.residual, parameters.weight, parameters.bias) if tensor is not None
    ]
    return is_dense(inputs.x, spec.channels_last) and all(map(is_dense, others))


def dense_saved(spec: Spec, saved: Saved) -> Saved:
    """Hooks and compilers may have handed the tensors back with other strides or dtypes."""
    shape = spec.parameter_shape
    for name, parameter in (("weight", saved.weight), ("bias", saved.bias)):
        # Autograd does not notice a new `.data`, and a kernel would run past its end.
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"the {name} of a {spec.kind} had shape {tuple(shape)} in forward, "
                f"but has shape {tuple(parameter.shape)} in backward."
            )
    return Saved(
        dense("saved input", saved.values, FORMATS[spec.keep].stored_as or spec.in_dtype, spec.channels_last),
        dense("scales", saved.scales, spec.scale_dtype),
        dense("mean", saved.mean, torch.float32),
        dense("rstd", saved.rstd, torch.float32),
        dense("weight", saved.weight, spec.weight_dtype),
        dense("bias", saved.bias, spec.bias_dtype),
    )


def addresses(saved: Saved) -> tuple[int, int, int]:
    """Of what the model can reach too. If no hook has handled them and these are as in forward, all is still dense."""
    weight, bias = saved.weight, saved.bias
    return (
        saved.values.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
    )


def dense_arriving(spec: Spec, dy: Tensor, of_total: Tensor | None) -> Outputs:
    of_total = None if of_total is None else dense("gradient", of_total, spec.in_dtype)
    return Outputs(dense("gradient", dy, spec.out_dtype, spec.channels_last), of_total)


def dense(name: str, tensor: Any, dtype: Any, channels_last: bool = False) -> Any:
    if tensor is None or (tensor.dtype is dtype and is_dense(tensor, channels_last)):
        return tensor
    if not _is_fake(tensor) and tensor.numel() and not _has_memory(tensor):
        raise RuntimeError(
            f"a norm's {name}, of shape {tuple(tensor.shape)}, is not allocated: its storage has been freed, as "
            "sharding libraries do to parameters between uses, or it never had any."
        )
    layout = CHANNELS_LAST[tensor.dim()] if channels_last else torch.contiguous_format
    return tensor.to(dtype, memory_format=layout, copy=True).resolve_neg()


def is_dense(tensor: Tensor, channels_last: bool = False) -> bool:
    is_laid_out = (
        tensor.is_contiguous(memory_format=CHANNELS_LAST[tensor.dim()])
        if channels_last
        else tensor.is_contiguous()
    )
    if not is_laid_out or tensor.is_neg():  # a negated view has the other sign in memory
        return False
    return (type(tensor) is not FakeTensor and is_in_place(tensor)) or _is_fake(tensor)


def is_in_place(tensor: Tensor) -> bool:
    """Whether its address is one that a kernel can read."""
    address = tensor.data_ptr()
    return not address % ALIGNMENT and (address > LARGEST_OFFSET or _has_memory(tensor))


def _is_fake(tensor: Tensor) -> bool:
    """Under a fake mode no kernel reads even a real tensor, so its address does not matter."""
    return type(tensor) is FakeTensor or is_faking()


def _has_memory(tensor: Tensor) -> bool:
    return tensor.is_meta or tensor.data_ptr() > tensor.element_size() * tensor.storage_offset()
