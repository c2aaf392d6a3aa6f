"""One forward and backward pass on fake tensors, as stock or after surgery."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery import _compat
from normsurgery.core.subclasses import only_carries_metadata
from normsurgery.notices import warn_once
from normsurgery.options import Options
from normsurgery.surgery import apply_low_precision_norm, restore_torch_norms
from normsurgery.surgery.report import summary
from normsurgery.surgery.swap.selection import find_norms, is_distributed
from normsurgery.surgery.trials import restore_trial_results, trial_results
from normsurgery.tools.arguments import require_scalar
from normsurgery.tools.backward import backward_into
from normsurgery.tools.estimating import values
from normsurgery.tools.estimating.faking import Faking, naming_the_line
from normsurgery.tools.estimating.tally import Tally
from normsurgery.tools.snapshot import Snapshot

LossFunction = Callable[[Any], Tensor]


class Steps:
    """Counts steps of one model, and puts the model back after each. Count stock first."""

    def __init__(self, model: nn.Module, autocast_dtype: torch.dtype | None) -> None:
        _require_local_weights(model)
        self.model, self.autocast_dtype, self.snapshot = model, autocast_dtype, Snapshot(model)
        self.assumptions: dict[str, None] = {}
        self._coin = values.HIGHEST_DRAW
        self._opaque_classes: set[str] = set()

    def stock(self, loss_fn: LossFunction) -> Tally:
        is_first_coin = values.COIN not in self.assumptions
        tally = self._count(loss_fn, None)
        if is_first_coin and values.COIN in self.assumptions:
            # Most models skip a layer when the number is small, and some when it is large.
            self._coin, other = 0.0, tally
            with contextlib.suppress(Exception):  # it need not run with every layer skipped
                other = self._count(loss_fn, None)
            tally, self._coin = (other, 0.0) if other.peak > tally.peak else (tally, values.HIGHEST_DRAW)
        self._opaque_classes = _opaque_classes(tally.given)
        return tally

    def ours(self, loss_fn: LossFunction, options: dict[str, Any]) -> Tally:
        """Count a later step, and the peak of the first one, in which each site has its trial."""
        if self._opaque_classes:
            # Their twins are plain tensors, but every norm that they reach would run torch's own function.
            name = min(self._opaque_classes)
            warn_once(
                f"The loss uses a {name}, which computes norms in its own way. So none is counted as ours."
            )
            return self._count(loss_fn, None)
        first = self._count(loss_fn, options)
        later = self._count(loss_fn, options, first.trial_results)
        later.first_peak = first.peak
        return later

    @contextlib.contextmanager
    def operated(self, options: dict[str, Any] | None) -> Iterator[nn.Module]:
        """The model after surgery with those options, or with stock norms for None."""
        try:
            restore_torch_norms(self.model)
            yield self.model if options is None else apply_low_precision_norm(self.model, **options)
        finally:
            self.snapshot.restore()

    def has_more_with_instancenorm(self, options: dict[str, Any]) -> bool:
        if Options.parse(options).instancenorm or all(
            n.kind != "instancenorm" for n in find_norms(self.model)
        ):
            return False
        with self.operated({**options, "instancenorm": True}) as model:
            return any(entry.kind == "instancenorm" and entry.status != "skipped" for entry in summary(model))

    def _count(self, loss_fn: LossFunction, options: dict[str, Any] | None, tried: Any = ()) -> Tally:
        """With the results of an earlier count's trials in `tried`, this is a later step."""
        tally, dtype = Tally(), self.autocast_dtype
        faking = Faking(tally.on_torchs_norm, values.Values(self._coin))
        with self.operated(options) as model:
            restore_trial_results(model, tried)
            with naming_the_line(), faking.running(model), tally.listening(model):
                with torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None):
                    loss = loss_fn(model)
                torch.clear_autocast_cache()
                tally.end_forward()
                if not isinstance(loss, Tensor) or loss.requires_grad:
                    require_scalar(loss)
                    # A custom autograd Function may have put one of the user's own tensors into the graph.
                    backward_into(loss, lambda leaf: isinstance(leaf, _compat.FakeTensor))
            tally.trial_results = trial_results(model)
            self.assumptions |= faking.values.assumed
            if self.snapshot.random.has_drawn_outside_torch():
                self.assumptions[values.ONE_DRAW] = None
        tally.given = list(faking.originals.values())
        return tally


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _require_local_weights(model: nn.Module) -> None:
    for module in model.modules():
        if is_distributed(module):
            raise ValueError(
                f"estimate counts one device: call it before wrapping the model in {type(module).__name__}."
            )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if type(tensor) not in (Tensor, nn.Parameter, _compat.FakeTensor) or tensor.layout != torch.strided:
            raise ValueError(
                f"estimate needs plain, dense weights, but {name} is of type {type(tensor).__name__} with layout "
                f"{tensor.layout}. Call it before sharding or quantising, and after a lazy module's first call."
            )


def _opaque_classes(tensors: list[Tensor]) -> set[str]:
    subclassed = [t for t in tensors if type(t) not in (Tensor, nn.Parameter, _compat.FakeTensor)]
    return {type(t).__name__ for t in subclassed if t.is_floating_point() and not only_carries_metadata(t)}
