"""Plain GroupNorm and LayerNorm on a CPU, where torch's own operators are several times as fast as the formula."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.backends.on_torch.pieces import CPU_PIECE
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec
from normsurgery.spec.activations import activate, through_activation

aten = torch.ops.aten


def takes(spec: Spec) -> bool:
    """It works on fp32 copies of whole rows or samples, so one of those must be small."""
    extras = spec.has_residual, spec.gate_dtype, spec.add_dtype, spec.has_parameter_sets, spec.unit_offset
    is_plain = spec.kind != "rmsnorm" and not (spec.channels_first or any(extras))
    return is_plain and math.prod(_in_units(spec)[1:]) <= 8 * CPU_PIECE


def _in_units(spec: Spec) -> tuple[int, ...]:
    """Return its shape as (samples, channels, positions), or as (rows, width)."""
    return spec.geometry[:3] if spec.kind == "groupnorm" else spec.geometry[1:3]


class OnNativeNorms(OnOperators):
    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        y, source = self.new.y(), self.new.source(inputs.x, inputs, parameters)
        affine = self._affine(source)
        for x, *results in self._pieces(inputs.x, y, source.mean, source.rstd):
            z, *statistics = self._normalised(_widened(x), affine)
            for result, value in zip(results, (activate(z, self.spec), *statistics)):
                result.copy_(value.view(result.shape))
        return Outputs(y), self.kept_of(source)

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        spec = self.spec
        if not spec.keeps_input:
            return super().backward(saved, arriving)
        new, affine = self.new.gradients(), self._affine(saved)
        totals = [torch.zeros_like(parameter) for parameter in affine]
        for x, dy, dx, mean, rstd in self._pieces(saved.values, arriving.y, new.x, saved.mean, saved.rstd):
            x, dz = _widened(x), _widened(dy)
            if spec.activation is not None:
                dz = through_activation(dz, self._normalised(x, affine)[0], spec)
            wanted = [dx is not None, True, True]
            if spec.kind == "groupnorm":
                found = aten.native_group_norm_backward(
                    dz, x, mean, rstd, affine[0], *x.shape, spec.size, wanted
                )
            else:
                found = aten.native_layer_norm_backward(dz, x, x.shape[1:], mean, rstd, *affine, wanted)
            if dx is not None:
                dx.copy_(found[0])
            totals = [total + part for total, part in zip(totals, found[1:])]
        for gradient, total in zip((new.weight, new.bias), totals):
            if gradient is not None:
                gradient.copy_(total.view_as(gradient))
        return new

    def rebuild(self, saved: Saved) -> Tensor:
        if not self.spec.keeps_input:
            return super().rebuild(saved)
        return self.forward(Inputs(saved.values), Parameters(saved.weight, saved.bias))[0].y

    def _normalised(self, x: Tensor, affine: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        if self.spec.kind == "groupnorm":
            return aten.native_group_norm(x, *affine, *x.shape, self.spec.size, self.spec.eps)
        return aten.native_layer_norm(x, x.shape[1:], *affine, self.spec.eps)

    def _affine(self, saved: Saved) -> list[Tensor]:
        return [
            saved.rstd.new_full(_in_units(self.spec)[1:2], absent)
            if given is None
            else given.flatten().float()
            for given, absent in ((saved.weight, 1.0), (saved.bias, 0.0))
        ]

    def _pieces(self, *tensors: Any) -> Iterator[list]:
        """Yield the same few units of each activation, and then of the mean and of rstd."""
        shape = _in_units(self.spec)
        views = [each if each is None else each.view(shape) for each in tensors[:-2]]
        views += [each.view(shape[0], -1) for each in tensors[-2:]]
        step = max(CPU_PIECE // math.prod(shape[1:]), 1)
        for start in range(0, shape[0], step):
            yield [view if view is None else view[start : start + step] for view in views]


def _widened(tensor: Tensor) -> Tensor:
    """torch's channels-last kernels lose a small variance beside a large mean."""
    return tensor.contiguous().float()
