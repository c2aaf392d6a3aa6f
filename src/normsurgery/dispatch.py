"""The one entry that functions and modules share. It chooses a route once for calls that are alike."""

from __future__ import annotations

import functools
import operator
from typing import Any

from torch import Tensor

from normsurgery import _compat
from normsurgery.backends import settings
from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.core import rearranging, routes
from normsurgery.core.arguments import autocast_dtype, is_recording_graph, refusal
from normsurgery.core.rearranging import Route
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Inputs, Outputs, Parameters, layouts, operators, replace_fields, row_of

MOST_ROUTES = 4096
_facts_of = operator.attrgetter("shape", "dtype", "device", "requires_grad")
known_routes: dict[tuple | None, Route] = {}


@_compat.eager_unless_inlined
def dispatch(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    try:
        key = (
            None
            if _compat.is_watched() or type(inputs.x) not in PLAIN_TYPES
            else _key(call, inputs, parameters, options)
        )
        known = None if key is None else known_routes.get(key)
    except (RuntimeError, AttributeError, TypeError):
        # A tensor is sparse or nested, or an argument is no number.
        key = known = None
    route = _choose(call, inputs, parameters, options, key) if known is None else known
    return route(call, inputs, parameters, options)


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


def _choose(
    call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions, key: tuple | None
) -> Route:
    if (
        type(inputs.x) not in PLAIN_TYPES
        and routes.is_dtensor(inputs.x)
        and not routes.is_exporting(inputs.x)
    ):
        from normsurgery.distributed.dtensor import run_on_dtensor

        return functools.partial(
            run_on_dtensor if operators.is_plain(call, inputs) else rearranging.unfused, dispatch
        )
    route = routes.choose(call, inputs, parameters, options, dispatch)
    # A refused argument may be a tensor, which the key would keep alive.
    if key is not None and refusal(call, inputs.x, parameters) is None:
        if len(known_routes) >= MOST_ROUTES:
            known_routes.clear()
        known_routes[key] = route
    return route


def _key(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> tuple | None:
    """Return all that the choice of a route depends on, when nothing is watching. None if it is too unusual to keep."""
    # 32.0 equals 32, but is no number of groups.
    facts = [
        call,
        type(call.groups_or_shape),
        options.identity,
        settings.current,
        is_recording_graph(),
        autocast_dtype(inputs.x),
    ]
    for tensor in inputs + parameters:
        if tensor is None:
            facts.append(None)
        elif type(tensor) in PLAIN_TYPES and layouts.has_readable_address(tensor):
            facts += _facts_of(tensor), tensor.stride(), tensor.is_neg(), tensor.is_inference()
        else:
            return None
    return tuple(facts)
