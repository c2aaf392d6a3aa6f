"""The torch backend for CPU tensors: an implementation of `contract.GroupStages`.

torch's operators need fp32 copies to keep the precision contract, which the C++ kernels do without. The
operators still serve 8-bit codes, the stages of a sharded norm, and tensors that the kernels cannot read.
"""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.contract import new_gradients, new_saved, new_source
from normsurgery.backends.on_cpu import calls
from normsurgery.backends.on_torch import norms as operators
from normsurgery.backends.on_torch.norms import apply, input_gradient, moments, sums
from normsurgery.backends.on_torch.storage import keep
from normsurgery.spec import Operands, Saved, Spec

__all__ = ["apply", "backward", "forward", "input_gradient", "moments", "rebuild", "sums", "supports"]


def supports(spec: Spec) -> bool:
    """The kernels are frozen. Whatever is added to `Spec` runs on torch's operators."""
    activations = (None, "silu", "relu", "gelu") if spec.kind == "groupnorm" else (None,)
    return spec.activation in activations and not (spec.per_sample or spec.channels_first)


def forward(spec: Spec, operands: Operands) -> tuple[Tensor, Saved]:
    y, source = torch.empty_like(operands.x, dtype=spec.out_dtype), new_source(spec, operands.x)
    half = new_saved(spec, source) if spec.keep == "half" else None  # the kernels write no 8-bit codes
    kept = None if half is None else half.values
    tensors = (
        operands.weight,
        operands.bias,
        None,
        None,
        operands.x,
        y,
        kept,
        None,
        None,
        source.mean,
        source.rstd,
    )
    if calls.try_to_run(spec, tensors):
        return y, half or keep(spec, source)
    return operators.forward(spec, operands)


def backward(spec: Spec, operands: Operands, saved: Saved, dy: Tensor, wanted: Operands) -> Operands:
    if saved.scales is None:
        found = new_gradients(spec, operands, saved, wanted)
        parameters = operands.weight, operands.bias, found.weight, found.bias
        if calls.try_to_run(
            spec, (*parameters, None, None, saved.values, dy, found.x, saved.mean, saved.rstd)
        ):
            return found
    return operators.backward(spec, operands, saved, dy, wanted)


def rebuild(spec: Spec, operands: Operands, saved: Saved) -> Tensor:
    if saved.raw:
        return forward(spec, operands._replace(x=saved.values))[0]
    return operators.rebuild(spec, operands, saved)
