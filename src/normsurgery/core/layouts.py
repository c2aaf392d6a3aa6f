"""Tensors as the backends read them, copied only if they lie otherwise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normsurgery.spec import Operands, Saved, Spec

_NAMES = Operands._fields[1:]


def dense(spec: Spec, operands: Operands) -> Operands:
    return Operands(laid_out(operands.x, spec), *map(_contiguous, operands[1:]))


def packed(saved: Saved, operands: Operands) -> tuple[Tensor | None, ...]:
    """What to save for backward."""
    return *saved[:4], *operands[1:]


def unpacked(spec: Spec, tensors: Sequence[Any]) -> tuple[Operands, Saved]:
    """The reverse of `packed`. Hooks and compilers may have handed the tensors back with other strides."""
    scales, mean, rstd, *others = map(_contiguous, tensors[1:])
    size = math.prod(spec.parameter_shape)
    for name, operand in zip(_NAMES, others):
        # Autograd does not notice a new `.data`, and a kernel would run past its end.
        if operand is not None and operand.numel() != size:
            raise RuntimeError(
                f"the {name} of a {spec.kind} had shape {tuple(spec.parameter_shape)} in forward, "
                f"but has shape {tuple(operand.shape)} in backward."
            )
    return Operands(None, *others), Saved(
        laid_out(tensors[0], spec), scales, mean, rstd, spec.keep == "input"
    )


def laid_out(activation: Tensor, spec: Spec) -> Tensor:
    if not spec.channels_last:
        return _contiguous(activation)
    return activation.contiguous(memory_format=spec.layout).resolve_neg()


def _contiguous(tensor: Any) -> Any:
    # A negated view has the other sign in memory.
    if tensor is None or (tensor.is_contiguous() and not tensor.is_neg()):
        return tensor
    return tensor.contiguous().resolve_neg()
