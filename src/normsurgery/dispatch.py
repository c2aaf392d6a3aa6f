"""The one entry that functions and modules share: exported, distributed, or on one device."""

from __future__ import annotations

import sys

from torch import Tensor

from normsurgery.compiling import eager_unless_inlined
from normsurgery.core import operators, repeats, routes
from normsurgery.core.arguments import Call
from normsurgery.options import ComputeOptions


@eager_unless_inlined
def dispatch(x: Tensor, call: Call, options: ComputeOptions) -> Tensor:
    signature = repeats.signature_of(x, call, options)
    if signature is not None:
        try:
            known = repeats.routes.get(signature)
        except TypeError:  # an argument has no hash, and the checks will say what is wrong with it
            signature = known = None
        if known is not None:
            return known[0](x, call.weight, call.bias)
    if routes.is_exporting(x, call.weight):
        return operators.stock(x, call)
    if type(x) is not Tensor and _is_dtensor(x):
        from normsurgery.distributed.dtensor import run_on_dtensor

        return run_on_dtensor(x, call, options)
    return routes.run(x, call, options, signature)


def _is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and in use if `x` is one
    return module is not None and isinstance(x, module.DTensor)
