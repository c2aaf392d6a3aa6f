"""LayerNorm and RMSNorm as Inductor should see them: operators that it can fuse with their neighbours."""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.contract import Backend
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec, operators
from normsurgery.spec.activations import through_activation


class OnInductor(Backend):
    """Keeps what the other backends keep. Plain operators would leave that to the compiler, which keeps fp32."""

    takes_any_backward = True

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        values = inputs.x
        normalised, mean, rstd = operators.normalise(self.spec, values)
        if not self.spec.keeps_input:
            # The compiler would keep the fp32 input and redo the cast, but it never redoes a flip.
            # One along a dimension of size 1 costs nothing.
            values = normalised.to(torch.float16)[None].flip(0)[0]
        y = operators.finish(self.spec, parameters, normalised)
        return Outputs(y), Saved(values, None, mean, rstd, parameters.weight, parameters.bias)

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        spec, dy, normalised = self.spec, arriving.y.float(), saved.values.float()
        if spec.keeps_input:
            normalised = (normalised if saved.mean is None else normalised - saved.mean) * saved.rstd
        if spec.activation is not None:
            z = operators.affine(spec, Parameters(saved.weight, saved.bias), normalised)
            dy = through_activation(dy, z, spec)
        row = operators.by_statistic(spec, dy)[1]
        gradient = operators.weighted(spec, saved.weight, dy)
        dx = gradient - normalised * (gradient * normalised).mean(row, keepdim=True)
        if spec.kind == "layernorm":
            dx = dx - gradient.mean(row, keepdim=True)
        dw, db = self._summed(dy * normalised, saved.weight), self._summed(dy, saved.bias)
        return Gradients((dx * saved.rstd).to(spec.in_dtype), dw, db)

    def rebuild(self, saved: Saved) -> Tensor:
        raise NotImplementedError("the compiler repeats `forward` instead")

    def _summed(self, terms: Tensor, parameter: Tensor | None) -> Tensor | None:
        if parameter is None:
            return None
        total = terms.sum_to_size(operators.spread_over(self.spec, parameter, terms).shape)
        return total.reshape(parameter.shape).to(parameter.dtype)
