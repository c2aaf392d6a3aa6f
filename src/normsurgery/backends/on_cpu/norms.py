"""The torch backend for CPU tensors.

torch's operators need fp32 copies to keep the precision contract, which the C++ kernels do without. The
operators still serve 8-bit codes and the stages of a sharded norm.
"""

from __future__ import annotations

import torch
from torch import Tensor

from normsurgery.backends.on_cpu import calls
from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec


def find_kernel(spec: Spec) -> calls.Kernel | None:
    """The kernels are frozen. Whatever is added to `Spec` runs on torch's operators."""
    activations = (None, "silu", "relu", "gelu") if spec.kind == "groupnorm" else (None,)
    is_plain = not (spec.has_parameter_sets or spec.channels_first or spec.gate_activation or spec.add_dtype)
    return calls.find(spec) if is_plain and spec.activation in activations else None


class OnCpu(OnOperators):
    def __init__(self, spec: Spec, device: torch.device, kernel: calls.Kernel) -> None:
        super().__init__(spec, device)
        self.kernel = kernel

    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        y, source = self.new.y(), self.new.source(inputs.x, inputs, parameters)
        # The kernels write no 8-bit codes.
        half = self.new.saved(source) if self.spec.keep == "half" else None
        self.kernel.run(source, x=inputs.x, y=y, kept=None if half is None else half.values)
        return Outputs(y), half or self.kept_of(source)

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        if saved.scales is not None:
            return super().backward(saved, arriving)
        new = self.new.gradients()
        self.kernel.run(saved, kept=saved.values, dy=arriving.y, dx=new.x, dw=new.weight, db=new.bias)
        return new

    def rebuild(self, saved: Saved) -> Tensor:
        if not self.spec.keeps_input:
            return super().rebuild(saved)
        return self.forward(Inputs(saved.values), Parameters(saved.weight, saved.bias))[0].y
