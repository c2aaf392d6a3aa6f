"""Switching one model between the ways to run its norms."""

import contextlib

from normsurgery import apply_low_precision_norm, restore_torch_norms
from normsurgery.kernel_tools.bench import peers
from normsurgery.tools import baselines

OUR_MODES = {
    peers.OURS: {},
    **peers.MODES,
    f"{peers.OURS} int8 recompute": {"save_format": "int8", "recompute_output": True},
}
BASELINES = {peers.STOCK: baselines.stock_autocast, peers.COMPOSER: baselines.composers_method}


@contextlib.contextmanager
def using(model, method, backend, **options):
    """Inside, the model's norms run by one of `BASELINES`, or one of `OUR_MODES` with those further options."""
    if method in BASELINES:
        with baselines.running_as(model, BASELINES[method]):
            yield
        return
    apply_low_precision_norm(model, backend=backend, **OUR_MODES[method], **options)
    try:
        yield
    finally:
        restore_torch_norms(model)
