"""Arguments for a stage that would show any fault in its kernels. They come from a generator of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.spec import Inputs, Outputs, Parameters, Spec, layouts


def one_sample(spec: Spec) -> Spec:
    """Return a smaller call that runs the same kernels, since none of them depends on the batch."""
    is_one_row = spec.row_dims == len(spec.shape)
    return spec._replace(shape=spec.shape if is_one_row else (1, *spec.shape[1:]))


def arguments(spec: Spec, device: torch.device, stage: str) -> tuple:
    generator, reference = torch.Generator(device).manual_seed(0), OnOperators(spec, device)

    def random(shape: Sequence[int], dtype: torch.dtype | None) -> Any:
        """The mean is 1, so that even a small group passes a ReLU."""
        if dtype is None:
            return None
        return torch.empty(shape, dtype=dtype, device=device).normal_(1, generator=generator)

    inputs = Inputs(
        random(spec.shape, spec.in_dtype),
        random(spec.shape, spec.residual_dtype),
        shift=random(spec.gate_shape, spec.shift_dtype),
        gate=random(spec.gate_shape, spec.gate_dtype),
        add=random(spec.add_shape, spec.add_dtype),
    )
    weight, bias = (random(spec.parameter_shape, dtype) for dtype in (spec.weight_dtype, spec.bias_dtype))
    inputs, parameters = layouts.dense_operands(spec, inputs, Parameters(weight, bias))
    if stage in ("forward", "moments"):
        return (inputs, parameters) if stage == "forward" else (inputs.x,)
    saved = reference.forward(inputs, parameters)[1]
    if stage in ("apply", "rebuild"):
        return (saved._replace(values=inputs.x, scales=None) if stage == "apply" else saved,)
    of_total = random(spec.shape, spec.in_dtype if spec.has_residual else None)
    arriving = layouts.dense_arriving(spec, random(spec.shape, spec.out_dtype), of_total)
    if stage == "input_gradient":
        return saved, arriving.y, random((spec.statistics, 2), torch.float32)
    return saved, {"backward_of_output": Outputs(arriving.y), "sums": arriving.y}.get(stage, arriving)
