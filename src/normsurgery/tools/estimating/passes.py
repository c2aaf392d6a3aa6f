"""The estimate itself: one forward and backward pass on fake tensors for each way to run the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from normsurgery import _compat
from normsurgery.core.subclasses import only_carries_metadata
from normsurgery.notices import collected, warn_once
from normsurgery.options import Options, SurgeryKeywords
from normsurgery.surgery import NormEntry, apply_low_precision_norm, restore_torch_norms, summary
from normsurgery.surgery.selection import is_distributed
from normsurgery.tools.arguments import check_arguments, require_scalar
from normsurgery.tools.estimating.faking import Faking, users_line
from normsurgery.tools.estimating.report import OURS, STOCK, EstimateReport, FunctionalCalls, NormCalls
from normsurgery.tools.estimating.tally import Tally
from normsurgery.tools.progress import Progress
from normsurgery.tools.snapshot import Snapshot

if TYPE_CHECKING:
    from typing_extensions import Unpack

MEMORY_OPTIONS: dict[str, dict[str, Any]] = {
    "int8": {"save_format": "int8"},
    "recompute": {"recompute_output": True},
    "int8 recompute": {"save_format": "int8", "recompute_output": True},
}


def estimate(
    model: nn.Module,
    loss_fn: Callable[[Any], Tensor],
    autocast_dtype: torch.dtype | None = torch.bfloat16,
    *,
    progress: bool = True,
    **options: Unpack[SurgeryKeywords],
) -> EstimateReport:
    """Count the memory and traffic of one step on a CUDA GPU, with and without surgery. It needs no GPU.

    `loss_fn(model)` returns the scalar loss of one batch. It runs on fake tensors, so the model and the batch may be
    on any device, "meta" included. `autocast_dtype=None` means no autocast. `options` are those of
    `apply_low_precision_norm`. The model and the random state are left as they were.
    """
    chosen = Options.parse(options).changed()
    check_arguments(model, loss_fn, autocast_dtype, may_be_none=True)
    _require_local_weights(model)
    snapshot, steps = Snapshot(model), Progress(enabled=progress)

    def count(method: str) -> Tally:
        steps.step(method)
        try:
            return _count(model, loss_fn, autocast_dtype)
        finally:
            snapshot.restore()

    try:
        restore_torch_norms(model)
        tallies = {STOCK: count(STOCK)}
        with collected() as notes:
            entries = summary(apply_low_precision_norm(restore_torch_norms(model), **chosen))
            if opaque := _opaque_classes(tallies[STOCK].given):
                # Their twins are plain tensors, but every norm that they reach would run torch's own function.
                warn_once(
                    f"The loss uses a {min(opaque)}, which computes norms in its own way. So none is counted as ours."
                )
                restore_torch_norms(model)
            tallies[OURS] = count(OURS)
            norms = [_calls_of(entry, tallies[STOCK], tallies[OURS]) for entry in entries]
            for label, more in MEMORY_OPTIONS.items():
                if any(norm.on_kernels for norm in norms) and not chosen.keys() & more.keys():
                    apply_low_precision_norm(restore_torch_norms(model), **chosen, **more)
                    tallies[f"{OURS} {label}"] = count(f"{OURS} {label}")
    finally:
        snapshot.restore()
        steps.close()

    # Whatever surgery changes is a norm or a neighbour of one. So the rest is the same in every pass.
    rest = tallies[OURS].all_moved - tallies[OURS].norms_moved
    return EstimateReport(
        autocast_dtype=None if autocast_dtype is None else str(autocast_dtype).removeprefix("torch."),
        torch_version=str(torch.__version__),
        options=chosen,
        weight_bytes=sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
        kept_bytes={method: tally.kept for method, tally in tallies.items()},
        peak_bytes={method: tally.peak for method, tally in tallies.items()},
        moved_bytes={method: tally.all_moved - rest for method, tally in tallies.items()},
        other_moved_bytes=rest,
        norms=norms,
        functional_calls=[FunctionalCalls(*site, calls) for site, calls in tallies[STOCK].functional.items()],
        notes=notes,
    )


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


def _count(model: nn.Module, loss_fn: Callable[[Any], Tensor], dtype: torch.dtype | None) -> Tally:
    tally = Tally()
    faking = Faking(tally.on_torchs_norm)
    with _naming_the_line(), faking.running(model), tally.listening(model):
        with torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None):
            loss = loss_fn(model)
        torch.clear_autocast_cache()
        tally.kept, tally.is_forward = tally.alive(), False
        if not isinstance(loss, Tensor) or loss.requires_grad:
            require_scalar(loss)
            with _sparing_real_gradients(loss):
                # From an edge, as a tensor would hand the call to our function mode, which turns that off inside.
                torch.autograd.backward(
                    [torch.autograd.graph.get_gradient_edge(loss)], [torch.ones_like(loss)]
                )
    tally.given = list(faking.originals.values())
    return tally


def _opaque_classes(tensors: list[Tensor]) -> set[str]:
    subclassed = [t for t in tensors if type(t) not in (Tensor, nn.Parameter, _compat.FakeTensor)]
    return {type(t).__name__ for t in subclassed if t.is_floating_point() and not only_carries_metadata(t)}


@contextlib.contextmanager
def _naming_the_line() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:
        # The second is what `.numpy()` and `.tolist()` raise.
        if not (
            isinstance(error, _compat.NEEDS_VALUES) or "not supported for tensor subclasses" in str(error)
        ):
            raise
        line = users_line(error)
        raise ValueError(
            f"estimate runs on shapes alone, but {line.filename}:{line.lineno}, in {line.name}, needs a tensor's "
            f"values:\n    {line.line}\nFor the estimate, skip that step or give it a plain number."
        ) from error


@contextlib.contextmanager
def _sparing_real_gradients(loss: Tensor) -> Iterator[None]:
    """A custom autograd Function may have put one of the user's own tensors into the graph."""
    nodes: list[Any] = [loss.grad_fn]
    seen, real = set(), []
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable") and not isinstance(node.variable, _compat.FakeTensor):
                real.append(node)
    with contextlib.ExitStack() as hooks:
        for node in real:
            hooks.enter_context(node.register_prehook(lambda gradients: (None,)))
        yield


def _calls_of(entry: NormEntry, stock: Tally, ours: Tally) -> NormCalls:
    counts = ours.calls[entry.name]
    fell_back = max(stock.calls[entry.name]["all"] - counts["on_kernels"], 0)
    reason = "; ".join(ours.reasons[entry.name]) or entry.reason
    return NormCalls(entry.name, entry.type, counts["on_kernels"], counts["fused"], fell_back, reason)
