"""Tensors in the layouts that the backends read, copied only if they are in none."""

from __future__ import annotations

from torch import Tensor

from normsurgery.backends.contract import Norm, memory_format


def dense(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return (
        in_layout_of(x, x, norm),
        None if weight is None else weight.contiguous(),
        None if bias is None else bias.contiguous(),
    )


def in_layout_of(tensor: Tensor, values: Tensor, norm: Norm) -> Tensor:
    """`tensor` in the layout that the norm uses for `values`."""
    if values.is_contiguous():
        return tensor.contiguous()
    return tensor.contiguous(memory_format=memory_format(values, norm.kind))
