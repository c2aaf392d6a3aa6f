"""The tensors that a backend fills. Their shapes, strides and dtypes all follow from the `Spec`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normsurgery.spec import Gradients, Inputs, Parameters, Saved, Spec
from normsurgery.spec.formats import FORMATS, scale_block

Maker = Callable[[], Any]  # returns a new, unset tensor, or None for one that the call does not have
nothing: Maker = type(None)  # the maker of an absent tensor


class Allocator:
    """Each attribute but `spec` is a `Maker`."""

    def __init__(self, spec: Spec, empty_strided: Callable[..., Any]) -> None:
        self.spec, self._empty_strided = spec, empty_strided
        stored = FORMATS[spec.keep]
        self.y = self._activation(spec.out_dtype)
        self.like_input = self._activation(spec.in_dtype)
        self.kept = nothing if spec.keeps_input else self._activation(stored.stored_as)
        self.scales = nothing if stored.codes is None else self.maker(_scales_shape(spec), spec.scale_dtype)
        self.rstd = self.maker([spec.statistics])
        self.mean = nothing if spec.kind == "rmsnorm" else self.rstd
        self.dx = self.like_input if "x" in spec.wanted else nothing
        self.dw = self.maker(spec.parameter_shape, spec.weight_dtype) if "weight" in spec.wanted else nothing
        self.db = self.maker(spec.parameter_shape, spec.bias_dtype) if "bias" in spec.wanted else nothing
        self.dgate = self.maker(spec.gate_shape, spec.gate_dtype) if "gate" in spec.wanted else nothing
        has_dshift = spec.modulates and "shift" in spec.wanted
        self.dshift = self.maker(spec.gate_shape, spec.shift_dtype) if has_dshift else nothing
        self.dadd = self.maker(spec.add_shape, spec.add_dtype) if "add" in spec.wanted else nothing

    @classmethod
    def on(cls, spec: Spec, device: torch.device) -> Allocator:
        # Of torch's ways to allocate, this one parses its arguments fastest.
        return cls(spec, functools.partial(torch.empty_strided, device=device))

    def maker(
        self, shape: Sequence[int], dtype: torch.dtype | None = torch.float32, channels_last: bool = False
    ) -> Maker:
        order = list(reversed(range(len(shape))))
        if channels_last:
            order.insert(0, order.pop(-2))
        strides, stride = [0] * len(shape), 1
        for dim in order:
            strides[dim], stride = stride, stride * shape[dim]
        return functools.partial(self._empty_strided, tuple(shape), tuple(strides), dtype=dtype)

    def source(self, x: Tensor, inputs: Inputs, parameters: Parameters) -> Saved:
        """Return what is normalised, which is `inputs.x` or a residual sum, with room for its statistics."""
        return Saved(x, None, self.mean(), self.rstd(), *parameters, inputs.gate, inputs.shift, inputs.add)

    def saved(self, source: Saved) -> Saved:
        """Return room for what backward keeps of `source`, which is `source` itself if the input is kept."""
        if self.kept is nothing:
            return source
        return source._replace(values=self.kept(), scales=self.scales(), add=None)

    def gradients(self) -> Gradients:
        return Gradients(self.dx(), self.dw(), self.db(), self.dgate(), self.dadd(), self.dshift())

    def _activation(self, dtype: torch.dtype | None) -> Maker:
        return self.maker(self.spec.shape, dtype, self.spec.channels_last)


def _scales_shape(spec: Spec) -> tuple[int, ...]:
    samples, lines, length, interleaved = spec.geometry
    blocks = (length + scale_block(length) - 1) // scale_block(length)
    return (samples, blocks, lines) if interleaved else (samples, lines, blocks)
