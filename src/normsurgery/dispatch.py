"""The one entry that functions and modules share. It plans once for calls that are alike."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from normsurgery import _compat
from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.core import kept, rearranging, routes
from normsurgery.core.arguments import refusal
from normsurgery.core.rearranging import Plan, Route
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Inputs, Outputs, Parameters, operators, replace_fields, row_of

known_plans: dict[tuple, list] = {}


@_compat.eager_unless_inlined
def dispatch(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    return plan_of(call, inputs, parameters, options)(inputs, parameters, options)


def plan_of(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Plan:
    plan = keep = None
    if not torch.compiler.is_dynamo_compiling():
        key = call, type(call.groups_or_shape), options.identity  # 32.0 equals 32, but is no number of groups
        plan, keep = kept.find(known_plans, key, *inputs, *parameters)
    if plan is None:
        plan = _planned(call, inputs, parameters, options)
        # A refused argument may be a tensor, whose value the key does not have.
        if keep is not None and refusal(call, inputs.x, parameters) is None:
            keep(plan)
    return plan


def in_groups(
    call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions, run: Route = dispatch
) -> Outputs:
    """Act as `dispatch`, where the `row_groups` are parts of the last dimension.

    It gives them a dimension of their own.
    """
    groups, (width,) = call.row_groups, row_of(call)
    for name, parameter in zip(Parameters._fields, parameters):
        if parameter is not None and parameter.shape != (width,):
            raise ValueError(f"{name} must have shape {(width,)}, not {tuple(parameter.shape)}.")

    def split(tensor: Any) -> Any:
        return tensor if tensor is None else tensor.unflatten(-1, (groups, width // groups))

    def for_every_element(tensor: Tensor | None) -> Tensor:
        """A scale or a shift for each sample varies over the groups too, which backends take only in this form."""
        if tensor is not None and tensor.shape != inputs.x.shape:
            tensor = operators.spread(tensor, inputs.x.dim(), False, True).expand_as(inputs.x)
        return split(tensor)

    call, parameters = (
        replace_fields(call, groups_or_shape=(width // groups,)),
        Parameters(*[split(p) for p in parameters]),
    )
    y, total = run(call, Inputs(*[for_every_element(t) for t in inputs]), parameters, options)
    return Outputs(y.flatten(-2), total if total is None else total.flatten(-2))


def _planned(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Plan:
    if (
        type(inputs.x) not in PLAIN_TYPES
        and routes.is_dtensor(inputs.x)
        and not routes.is_exporting(inputs.x)
    ):
        from normsurgery.distributed.dtensor import run_on_dtensor

        route = run_on_dtensor if operators.is_plain(call, inputs) else rearranging.unfused
        return functools.partial(route, dispatch, call)
    return routes.choose(call, inputs, parameters, options, dispatch)
