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
from normsurgery.surgery import apply_low_precision_norm, restore_torch_norms, summary
from normsurgery.surgery.selection import find_norms, is_distributed
from normsurgery.tools.arguments import require_scalar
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
        if self._opaque_classes:
            # Their twins are plain tensors, but every norm that they reach would run torch's own function.
            name = min(self._opaque_classes)
            warn_once(
                f"The loss uses a {name}, which computes norms in its own way. So none is counted as ours."
            )
        return self._count(loss_fn, None if self._opaque_classes else options)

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

    def _count(self, loss_fn: LossFunction, options: dict[str, Any] | None) -> Tally:
        tally, dtype = Tally(), self.autocast_dtype
        faking = Faking(tally.on_torchs_norm, values.Values(self._coin))
        with self.operated(options) as model:
            with naming_the_line(), faking.running(model), tally.listening(model):
                with torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None):
                    loss = loss_fn(model)
                torch.clear_autocast_cache()
                tally.end_forward()
                if not isinstance(loss, Tensor) or loss.requires_grad:
                    _backward(loss)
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


def _backward(loss: Tensor) -> None:
    require_scalar(loss)
    with contextlib.ExitStack() as hooks:
        for node in _nodes_of_real_leaves(loss):
            hooks.enter_context(node.register_prehook(lambda gradients: (None,)))
        # From an edge, as a tensor would hand the call to our function mode, which turns that off inside.
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones_like(loss)])


def _nodes_of_real_leaves(loss: Tensor) -> list[Any]:
    """A custom autograd Function may have put one of the user's own tensors into the graph."""
    nodes: list[Any] = [loss.grad_fn]
    seen, real = set(), []
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable") and not isinstance(node.variable, _compat.FakeTensor):
                real.append(node)
    return real
