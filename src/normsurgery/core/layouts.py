"""Tensors in the layouts that the backends read, copied only if they are in none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normsurgery.backends.contract import CHANNELS_LAST, Norm, Saved, memory_format


def dense(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return (
        in_layout_of(x, x, norm),
        None if weight is None else _as_stored(weight.contiguous()),
        None if bias is None else _as_stored(bias.contiguous()),
    )


def dense_saved(tensors: Sequence[Any], raw: bool, norm: Norm) -> tuple[Saved, Tensor | None, Tensor | None]:
    """A `Saved`'s tensors, then weight and bias, which hooks may have handed back with other strides."""
    values, scales, mean, rstd, weight, bias = tensors
    shape = values.shape[1:2] if norm.kind == "groupnorm" else values.shape[-norm.size :]
    for name, parameter in (("weight", weight), ("bias", bias)):
        # Autograd does not notice a new `.data`, and a kernel would run past its end.
        if parameter is not None and parameter.numel() != shape.numel():
            raise RuntimeError(
                f"the {name} of a {norm.kind} had shape {tuple(shape)} in forward, "
                f"but has shape {tuple(parameter.shape)} in backward."
            )
    if scales is not None:
        # Blocks of 8-bit codes lie differently in the two layouts, so only forward's own will do.
        values, scales = (
            t.contiguous(memory_format=CHANNELS_LAST[t.dim()]) if scales.dim() == 4 else t.contiguous()
            for t in (values, scales)
        )
    values, weight, bias = dense(values, weight, bias, norm)
    return (
        Saved(values, scales, None if mean is None else mean.contiguous(), rstd.contiguous(), raw),
        weight,
        bias,
    )


def in_layout_of(tensor: Tensor, values: Tensor, norm: Norm) -> Tensor:
    """`tensor` in the layout that the norm uses for `values`."""
    if values.is_contiguous():
        return _as_stored(tensor.contiguous())
    return _as_stored(tensor.contiguous(memory_format=memory_format(values, norm.kind)))


def _as_stored(tensor: Tensor) -> Tensor:
    """A negated view has the other sign in memory."""
    return tensor.resolve_neg() if tensor.is_neg() else tensor
