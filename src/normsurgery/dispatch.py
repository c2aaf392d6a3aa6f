"""The one entry that functions and modules share."""

from __future__ import annotations

from torch import Tensor

from normsurgery._compat import eager_unless_inlined
from normsurgery.core import routes
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Operands


@eager_unless_inlined
def dispatch(call: Call, operands: Operands, options: ComputeOptions) -> Tensor:
    route, spec = routes.choose(call, operands, options)
    if route == "dtensor":
        from normsurgery.distributed.dtensor import run_on_dtensor

        return run_on_dtensor(call, operands, options)
    return routes.run(route, spec, call, operands, options)
