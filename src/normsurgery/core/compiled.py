"""A norm under `torch.compile`: what the graph gets, and how the compiler is told to rebuild the output.

Dynamo records one operator, `normsurgery::norm`. The compiler then traces through it, into the same autograd
Function that eager calls use.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import checkpoint

from normsurgery._compat import JOINT_PASS, constant_while_compiling, joint_pass_in_use
from normsurgery.backends import custom_ops
from normsurgery.backends.on_inductor import OnInductor
from normsurgery.core.function import differentiable
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.spec import Inputs, Outputs, Parameters, Saved, Spec, replace_fields
from normsurgery.spec.formats import EIGHT_BIT

_OPTIONS = ComputeOptions()


def run(spec: Spec, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    # Fused with the residual sum beside it, a row norm moves fewer bytes than any opaque kernel can.
    is_fusible = spec.kind != "groupnorm" and options.backend == "auto"
    if not (options.recompute_output and spec.wanted and torch.compiler.is_dynamo_compiling()):
        backend = "inductor" if is_fusible and spec.keep in ("input", "half") else options.backend
        return Outputs(_norm(spec, inputs, parameters, backend)[0])
    if spec.keep in EIGHT_BIT:
        if _has_compile_options():
            return Outputs(
                _norm(replace_fields(spec, is_rebuilt=True), inputs, parameters, options.backend)[0]
            )
        warn_once(
            "Under torch.compile, recompute_output keeps 16 bits whatever save_format says. For 8, compile with "
            "options=normsurgery.compile_options()."
        )
    # The compiler repeats in backward only what it ran in forward, so the output has to come from what is kept.
    # An output from 8-bit codes would be too coarse, so 16 bits are kept.
    if spec.in_dtype is torch.float32 and spec.out_dtype is not torch.float32:
        return Outputs(_from_half(replace_fields(spec, keep="half"), inputs, parameters, options.backend))
    exact, backend = replace_fields(spec, keep="input"), "inductor" if is_fusible else options.backend
    return Outputs(checkpoint(lambda: _norm(exact, inputs, parameters, backend)[0], use_reentrant=False))


def compile_options() -> dict[str, Any]:
    """Pass them as `torch.compile(model, options=...)`, so that `recompute_output` can keep 8-bit codes there too."""
    from normsurgery.core.rebuilding_pass import REBUILDING_PASS

    return {JOINT_PASS: REBUILDING_PASS}


@constant_while_compiling
def _has_compile_options() -> bool:
    return type(joint_pass_in_use()).__module__ == "normsurgery.core.rebuilding_pass"


def _norm(spec: Spec, inputs: Inputs, parameters: Parameters, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.normsurgery.norm(*inputs, *parameters, backend, *spec, revision=custom_ops.revision())


def _from_half(spec: Spec, inputs: Inputs, parameters: Parameters, backend: str) -> Tensor:
    y, kept, rstd = _norm(spec, inputs, parameters, backend)
    weight, bias = [p if p is None else p.detach() for p in parameters]

    def rebuilt() -> Tensor:
        saved = Saved(kept, None, None, rstd, weight, bias)
        return _CopyInPlaceOf.apply(torch.ops.normsurgery.rebuild(*saved, backend, *spec), y)

    return checkpoint(rebuilt, use_reentrant=False)


class _CopyInPlaceOf(torch.autograd.Function):
    """The first argument's value, in the second's place in the graph. The compiler drops the copy."""

    @staticmethod
    def forward(ctx: FunctionCtx, value: Tensor, original: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient


def _traced(name: str, spec: Spec, inputs: Inputs, parameters: Parameters) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output; then x̂ and rstd, where a custom operator keeps x̂ in fp16."""
    nothing = inputs.x.new_empty(0)
    if name == "inductor":
        inputs = inputs._replace(x=inputs.x.contiguous())
        return differentiable(OnInductor(spec), inputs, parameters, _OPTIONS).y, nothing, nothing.clone()
    backend = custom_ops.OnCustomOps(spec, name)
    y, saved = differentiable(backend, inputs, parameters, _OPTIONS).y, backend.take_saved()
    return (y, saved.values, saved.rstd) if spec.keep == "half" else (y, nothing, nothing.clone())


custom_ops.define("norm", (Inputs, Parameters), 3, [torch.Tag.pt2_compliant_tag])
custom_ops.LIBRARY.impl(
    "norm", custom_ops.taking_records(_traced, (Inputs, Parameters)), "CompositeImplicitAutograd"
)
