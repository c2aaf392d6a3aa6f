"""Recognising an eager call that is like an earlier one, so that it skips the checks and choices.

Every call comes through here, often with a cold cache, where one Python call costs several microseconds.
So `facts_of` spells out the tests of `transforms` and `contract.has_memory`, and must stay at least as strict.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, get_autocast_dtype, is_autocast_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.core.arguments import Call, autocast_dtype, needs_gradients
from normsurgery.options import ComputeOptions

Route = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]  # from input, weight and bias

MOST_ROUTES = 4096
# A signature has the id of its options, which is quicker than their hash. Holding them keeps the id theirs.
routes: dict[tuple, tuple[Route, ComputeOptions]] = {}

_LARGEST_OFFSET = 1 << 42  # in bytes; most addresses are higher


def signature_of(x: Tensor, call: Call, options: ComputeOptions) -> tuple | None:
    """Everything that the checks and the choice of a route depend on. None unless the call is plain."""
    kind, over, weight, bias, eps, activation, unit_offset = call
    facts = facts_of(x, weight, bias)
    if facts is None or x is None or not (type(eps) is float or eps is None):
        return None
    if type(over) is not int:  # 32.0 equals 32, but is refused
        if not isinstance(over, tuple | list):
            return None
        over = tuple(over)
    autocast: object
    if x.is_cpu:  # as `autocast_dtype`, in less time
        autocast = _is_any_autocast_enabled() and is_autocast_enabled("cpu") and get_autocast_dtype("cpu")
    else:
        autocast = autocast_dtype(x)
    trains = needs_gradients(x, weight, bias)
    return facts, kind, over, eps, activation, unit_offset, id(options), autocast, trains


def facts_of(*tensors: Tensor | None) -> tuple | None:
    """All but their values and addresses. None if one is no plain memory, or anything may be watching."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _len_torch_function_stack()  # which is also how a pre-dispatch make_fx shows
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return None
    facts: tuple = ()
    try:
        for t in tensors:
            if t is None:
                facts += (None,)
            elif type(t) not in PLAIN_TYPES or t.is_neg():
                return None
            # Sharding libraries free a tensor's storage, which leaves its offset as its address.
            elif t.data_ptr() > _LARGEST_OFFSET or t.data_ptr() > 4 * t.storage_offset():
                facts += t.shape, t.stride(), t.dtype, t.is_cpu or t.device
            else:
                return None
    except RuntimeError:  # it is sparse or nested, or has escaped from torch.func
        return None
    return facts


def remember(signature: tuple, route: Route, options: ComputeOptions) -> None:
    if len(routes) >= MOST_ROUTES:
        routes.clear()
    routes[signature] = route, options
