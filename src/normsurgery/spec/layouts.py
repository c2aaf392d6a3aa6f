"""Tensors as the backends read them, copied only if they lie otherwise."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from normsurgery.spec import Inputs, Parameters, Saved, Spec


def are_dense(spec: Spec, inputs: Inputs, parameters: Parameters) -> bool:
    others = [tensor for tensor in [*inputs, *parameters] if tensor is not None and tensor is not inputs.x]
    is_laid_out = inputs.x.is_contiguous(memory_format=spec.layout) and not inputs.x.is_neg()
    return is_laid_out and all(tensor.is_contiguous() and not tensor.is_neg() for tensor in others)


def dense_inputs(spec: Spec, inputs: Inputs) -> Inputs:
    return Inputs(laid_out(inputs.x, spec), contiguous(inputs.residual))


def dense_parameters(parameters: Parameters) -> Parameters:
    return Parameters(contiguous(parameters.weight), contiguous(parameters.bias))


def dense_saved(spec: Spec, saved: Saved) -> Saved:
    """Hooks and compilers may have handed the tensors back with other strides."""
    # Autograd does not notice a new `.data`, and a kernel would run past its end.
    shape = spec.parameter_shape
    for name, parameter in (("weight", saved.weight), ("bias", saved.bias)):
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"the {name} of a {spec.kind} had shape {tuple(shape)} in forward, "
                f"but has shape {tuple(parameter.shape)} in backward."
            )
    if not spec.channels_last and all([t is None or (t.is_contiguous() and not t.is_neg()) for t in saved]):
        return saved
    return Saved(
        laid_out(saved.values, spec),
        contiguous(saved.scales),
        contiguous(saved.mean),
        contiguous(saved.rstd),
        contiguous(saved.weight),
        contiguous(saved.bias),
    )


def laid_out(activation: Tensor, spec: Spec) -> Tensor:
    if not spec.channels_last:
        return contiguous(activation)
    return activation.contiguous(memory_format=spec.layout).resolve_neg()


def contiguous(tensor: Any) -> Any:
    # A negated view has the other sign in memory.
    if tensor is None or (tensor.is_contiguous() and not tensor.is_neg()):
        return tensor
    return tensor.contiguous().resolve_neg()
