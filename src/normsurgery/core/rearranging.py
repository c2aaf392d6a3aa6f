"""Routes that only bring a call into a form that the backends take, and then dispatch it `again`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery.core.modulation import folded
from normsurgery.core.subclasses import bare, labelled
from normsurgery.listeners import LISTENERS
from normsurgery.options import ComputeOptions
from normsurgery.spec import (
    Call,
    Inputs,
    Outputs,
    Parameters,
    Spec,
    is_per_element,
    layouts,
    operators,
    replace_fields,
)
from normsurgery.spec.geometry import WIDEST_PLANAR_ROW

Route = Callable[[Call, Inputs, Parameters, ComputeOptions], Outputs]
Plan = Callable[[Inputs, Parameters, ComputeOptions], Outputs]  # a route with its call


def for_shape(call: Call, inputs: Inputs, has_kernels: bool) -> Callable | Relabelling | None:
    """Return the route for a gate or a layout that no kernel takes as it is."""
    has_modulation = any([is_per_element(each, call, inputs.x) for each in (inputs.scale, inputs.shift)])
    if call.modulates:
        return None
    if inputs.gate is not None or call.row_groups > 1 or has_modulation:
        route = _for_gate(call, inputs, has_kernels)
        if route is not None:
            return route
    x = inputs.x
    if call.channels_first and x.dim() == 5 and not x.is_contiguous() and x.transpose(1, 2).is_contiguous():
        return _frame_by_frame if all([tensor is None for tensor in inputs[1:]]) else unfused
    return _along_last_dimension if call.channels_first and not _is_planar(x) else None


def for_steps(
    call: Call, inputs: Inputs, has_kernels: bool, kernel_adds: bool
) -> Callable | Relabelling | None:
    """Return the route for a modulation or a sum that no kernel takes as it is."""
    if inputs.gate is None and (inputs.scale is not None or inputs.shift is not None):
        return (
            _with_scale_as_gate(call, inputs)
            if has_kernels and _has_row_for_each_sample(inputs)
            else _with_modulation_folded
        )
    if inputs.add is not None:
        widens = torch.promote_types(inputs.x.dtype, inputs.add.dtype) is not inputs.x.dtype
        return None if kernel_adds and not widens else _with_added_first
    if inputs.residual is None:
        return None
    if not (kernel_adds and _are_dense_terms(inputs)):
        return _with_sum_first
    is_wider = inputs.residual.dtype is torch.float32 and inputs.x.dtype is not torch.float32
    return _with_terms_swapped(call) if is_wider else None


def _for_gate(call: Call, inputs: Inputs, has_kernels: bool) -> Callable | Relabelling | None:
    """The row kernels take groups, and one gate with a shift for every element. None if that is all there is."""
    if inputs.residual is not None:
        return _with_sum_first
    is_double = any([tensor is not None and tensor.dtype is torch.float64 for tensor in inputs])
    if not has_kernels or is_double or call.activation is not None or call.channels_first:
        return unfused
    if inputs.scale is not None:
        return (
            _with_scale_as_gate(call, inputs)
            if inputs.gate is None and is_per_element(inputs.scale, call, inputs.x)
            else unfused
        )
    takes_shift = inputs.shift is None or (
        inputs.gate is not None and is_per_element(inputs.shift, call, inputs.x)
    )
    return None if takes_shift else unfused


def _has_row_for_each_sample(inputs: Inputs) -> bool:
    given = [each for each in (inputs.scale, inputs.shift) if each is not None]
    fits = all(len(each) == len(inputs.x) and each.dtype is not torch.float64 for each in given)
    return fits and inputs.scale is not None


def _is_planar(x: Tensor) -> bool:
    """Return whether the kernels should walk it as it lies, with a row's elements far apart."""
    return x.dim() > 2 and x.stride(1) != 1 and 1 < x.shape[1] <= WIDEST_PLANAR_ROW


def _are_dense_terms(inputs: Inputs) -> bool:
    """Return whether a kernel can read both terms of the sum in place, and the sum has the dtype of one of them."""
    x, residual = inputs.x, inputs.residual
    has_their_dtype = x.dtype is residual.dtype or torch.float32 in (x.dtype, residual.dtype)
    return (
        has_their_dtype
        and residual.dtype is not torch.float64
        and x.is_contiguous()
        and residual.is_contiguous()
    )


def unfused(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    return operators.unfused(
        call, inputs, parameters, lambda plain, x, own: again(plain, Inputs(x), own, options).y
    )


def _along_last_dimension(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    x, residual = inputs.x, inputs.residual
    rows = replace_fields(
        inputs, x=x.movedim(1, -1), residual=None if residual is None else residual.movedim(1, -1)
    )
    y, total = again(replace_fields(call, channels_first=False), rows, parameters, options)
    y = y.movedim(-1, 1)
    return Outputs(
        y.contiguous() if x.is_contiguous() else y, None if total is None else total.movedim(-1, 1)
    )


def _frame_by_frame(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    """A video model leaves its frames before its channels in memory, so each frame counts as a sample."""
    frames = inputs.x.transpose(1, 2)
    y = again(call, Inputs(frames.flatten(0, 1)), parameters, options).y
    return Outputs(y.view(frames.shape).transpose(1, 2))


def _with_modulation_folded(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    for listener in LISTENERS:
        listener.fusing(options)
    # Backward may keep them, and stock code leaves the model free to change its own.
    scale, shift = [each if each is None else each.clone() for each in (inputs.scale, inputs.shift)]
    return again(*folded(call, replace_fields(inputs, scale=scale, shift=shift), parameters), options)


def with_metadata(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    y = labelled(again(call, Inputs(bare(inputs.x)), parameters, options).y, call, inputs.x, parameters)
    return again(call, inputs, parameters, options) if y is None else Outputs(y)


class Relabelling(NamedTuple):
    """The same tensors in other roles. No new tensor is made, so the call that follows can be planned at once."""

    call: Call
    inputs: Callable[[Inputs], Inputs]

    def run(self, plan: Plan, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
        return plan(self.inputs(inputs), parameters, options)


def _with_scale_as_gate(call: Call, inputs: Inputs) -> Relabelling:
    call = call._replace(
        gate_activation="one_plus" if call.scale_offset else "identity",
        gate_first=False,
        modulates=not is_per_element(inputs.scale, call, inputs.x),
    )
    return Relabelling(
        call, lambda given: Inputs(given.x, given.residual, None, given.shift, given.scale, given.add)
    )


def _with_sum_first(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    total = inputs.x + inputs.residual
    return Outputs(again(call, replace_fields(inputs, x=total, residual=None), parameters, options).y, total)


def _with_added_first(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    summed = replace_fields(inputs, x=inputs.x + inputs.add, add=None)
    return again(replace_fields(call, copies_input=False), summed, parameters, options)


def _with_terms_swapped(call: Call) -> Relabelling:
    """The kernels give the sum the dtype of `x`."""
    return Relabelling(call, lambda given: Inputs(given.residual, given.x, *given[2:]))


def with_dense_copies(
    spec: Spec, again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    dense, parameters = layouts.dense_operands(spec, inputs, parameters)
    if call.copies_input and dense.x is not inputs.x and all([tensor is None for tensor in inputs[1:]]):
        call = call._replace(copies_input=False)  # this copy will do
    return again(call, dense, parameters, options)
