"""The search itself: stock first, and then our methods from the plainest to the leanest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from normsurgery.notices import collected
from normsurgery.options import Options, SurgeryKeywords
from normsurgery.tools.arguments import check_arguments, dtype_name
from normsurgery.tools.estimating.counting import Steps, weight_bytes
from normsurgery.tools.estimating.methods import (
    OURS,
    STOCK,
    WITH_INSTANCENORM,
    added_options,
    with_memory_options,
)
from normsurgery.tools.fitting.amounts import as_bytes, ascending, margin_bytes
from normsurgery.tools.fitting.optimizers import OptimizerFactory, count_optimizer
from normsurgery.tools.fitting.report import FitReport, FixedBytes, SizeCount
from normsurgery.tools.fitting.search import last_that_fits
from normsurgery.tools.progress import Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack

SizedLoss = Callable[[Any, Any], Tensor]


def what_fits(
    model: nn.Module,
    loss_fn: SizedLoss,
    sizes: Iterable[Any],
    budget: float | str,
    *,
    autocast_dtype: torch.dtype | None = torch.bfloat16,
    optimizer: OptimizerFactory | None = torch.optim.AdamW,
    margin: float | str = 0.1,
    progress: bool = True,
    **options: Unpack[SurgeryKeywords],
) -> FitReport:
    """Find the largest of the ascending `sizes` that trains within `budget` on a CUDA GPU. It needs no GPU.

    `loss_fn(model, size)` makes a batch of that size and returns its scalar loss. `budget` is in bytes, or text such
    as "24 GiB". `margin` is the share or the amount of it that is left for the allocator and workspaces.
    `optimizer(parameters)` makes the optimizer. `options` are those of `apply_low_precision_norm`, and the search
    chooses the memory options that they leave out. The model and the random state are left as they were.
    """
    parsed = Options.parse(options)
    given = {name: getattr(parsed, name) for name in options}
    check_arguments(model, loss_fn, autocast_dtype, may_be_none=True)
    sizes, budget_bytes = ascending(sizes), as_bytes(budget, "budget")
    usable = budget_bytes - margin_bytes(margin, budget_bytes)
    steps = Steps(model, autocast_dtype)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    of_optimizer = count_optimizer(optimizer, trained)
    gradient_bytes = sum(parameter.nbytes for parameter in trained)
    fixed = FixedBytes(weight_bytes(model), gradient_bytes, of_optimizer.state, of_optimizer.temporary)

    with collected() as notes:
        methods = [STOCK, *_ladder(steps, given)]
        with Progress(len(methods), progress) as shown:
            search = _Search(steps, loss_fn, sizes, given, fixed, shown)
            largest = search.run(methods, usable)
    return FitReport(
        autocast_dtype=dtype_name(autocast_dtype),
        torch_version=str(torch.__version__),
        given_options=parsed.changed(),
        optimizer=of_optimizer.name,
        budget_bytes=budget_bytes,
        margin_bytes=budget_bytes - usable,
        fixed_bytes=fixed,
        largest=largest,
        counts={method: [counts[i] for i in sorted(counts)] for method, counts in search.counts.items()},
        notes=notes,
        assumptions=list(steps.assumptions),
    )


def _ladder(steps: Steps, given: dict[str, Any]) -> list[str]:
    """Each method adds to the one before it, so int8 comes alone only where recompute is not ours to choose."""
    adds_instancenorm = "instancenorm" not in given and steps.has_more_with_instancenorm(given)
    base = WITH_INSTANCENORM if adds_instancenorm else OURS
    methods = with_memory_options(base, given)
    if f"{base} int8 recompute" in methods:
        methods.remove(f"{base} int8")
    return methods if base == OURS else [OURS, *methods]


class _Search:
    def __init__(
        self,
        steps: Steps,
        loss_fn: SizedLoss,
        sizes: Sequence[Any],
        given: dict[str, Any],
        fixed: FixedBytes,
        shown: Progress,
    ) -> None:
        self.steps, self.loss_fn, self.sizes = steps, loss_fn, sizes
        self.given, self.fixed, self.shown = given, fixed, shown
        self.counts: dict[str, dict[int, SizeCount]] = {}  # by method, and then by index in `sizes`

    def run(self, methods: list[str], usable: int) -> dict[str, Any]:
        """The largest size that fits with each method, or None."""
        largest, index = {}, -1
        for method in methods:
            self.shown.step(method)
            bytes_at = functools.partial(self._bytes_beyond_weights_and_state, method)
            # A leaner method should reach the first size that the one before it did not.
            index = last_that_fits(bytes_at, usable - self.fixed.resident, len(self.sizes), start=index + 1)
            largest[method] = self.sizes[index] if index >= 0 else None
            if method != STOCK and index == len(self.sizes) - 1:
                break
        return largest

    def _bytes_beyond_weights_and_state(self, method: str, index: int) -> int:
        count = self.counts.setdefault(method, {})[index] = self._count(method, self.sizes[index])
        return count.total_bytes - self.fixed.resident

    def _count(self, method: str, size: Any) -> SizeCount:
        self.shown.show(f"{method}, size {size}")

        def loss_fn(model: nn.Module) -> Tensor:
            return self.loss_fn(model, size)

        try:
            if method == STOCK:
                tally = self.steps.stock(loss_fn)
            else:
                tally = self.steps.ours(loss_fn, self.given | added_options(method))
        except Exception as error:
            raise ValueError(
                f"loss_fn(model, {size!r}) failed with {type(error).__name__}: {error}"
            ) from error
        own = {id(tensor) for tensor in (*self.steps.model.parameters(), *self.steps.model.buffers())}
        outside = sum(tensor.nbytes for tensor in tally.given if id(tensor) not in own)
        # The activations are gone when the optimizer runs, so its step and the model's do not add up.
        total = self.fixed.resident + outside + max(tally.largest_peak, self.fixed.in_optimizer_step)
        return SizeCount(size, total, tally.largest_peak, outside, tally.keepers.bytes_by_kind())
