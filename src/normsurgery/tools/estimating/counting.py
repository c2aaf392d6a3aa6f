"""Counting one forward and backward pass on fake tensors, as stock or after surgery, in a process of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from normsurgery import _compat
from normsurgery.core.changed_inputs import look_for_changes
from normsurgery.core.subclasses import only_carries_metadata
from normsurgery.notices import collected
from normsurgery.options import OptionValues
from normsurgery.surgery import apply_low_precision_norm, restore_torch_norms
from normsurgery.surgery.report import NormEntry, summary
from normsurgery.surgery.swap.called import taken_norms
from normsurgery.surgery.swap.selection import find_norms, is_distributed
from normsurgery.tools.arguments import is_inference
from normsurgery.tools.backward import backward_into
from normsurgery.tools.estimating import values
from normsurgery.tools.estimating.cuda_rules import treat_cuda_autocast_as_the_cpus
from normsurgery.tools.estimating.faking import Faking, naming_the_line
from normsurgery.tools.estimating.optimizers import OptimizerBytes, count_optimizer
from normsurgery.tools.estimating.packing import Packed
from normsurgery.tools.estimating.tally import StepCount, Tally
from normsurgery.tools.process import in_another_process
from normsurgery.tools.snapshot import RandomState


@contextlib.contextmanager
def counting(
    model: nn.Module,
    loss_fn: object,
    autocast_dtype: torch.dtype | None,
    optimizer: object = None,
    accumulates: bool = False,
) -> Iterator[StepCounter]:
    """With `accumulates`, each step finds the gradients there already, and does not count them."""
    _require_local_weights(model)
    packed = Packed(model, loss_fn, optimizer)
    with in_another_process(StepCounter, packed, autocast_dtype, accumulates) as counter:
        yield counter


class StepCounter:
    """It counts each step on a new copy of the model. `arguments` go to `loss_fn`. Count stock first."""

    def __init__(self, packed: Packed, autocast_dtype: torch.dtype | None, accumulates: bool) -> None:
        treat_cuda_autocast_as_the_cpus()
        self.packed, self.autocast_dtype, self.accumulates = packed, autocast_dtype, accumulates
        packed.open()  # it imports the model's code, which must not happen among fake tensors
        self._random, self._coin, self._opaque_class = RandomState(), values.HIGHEST_DRAW, ""
        self._notes: dict[str, None] = {}
        self._assumptions: dict[str, None] = {}

    def stock(self, arguments: tuple) -> StepCount:
        is_first_coin = values.COIN not in self._assumptions
        count = self._count(arguments, None)
        if is_first_coin and values.COIN in self._assumptions:
            # Most models skip a layer when the number is small, and some when it is large.
            self._coin, other = 0.0, count
            with contextlib.suppress(Exception):  # it need not run with every layer skipped
                other = self._count(arguments, None)
            count, self._coin = (other, 0.0) if other.peak > count.peak else (count, values.HIGHEST_DRAW)
        return count

    def ours(self, arguments: tuple, options: OptionValues) -> StepCount:
        """Count a later step, and the peak of the first one, in which norms may keep copies of their inputs."""
        if name := self._opaque_class:
            # Its twin is a plain tensor, but every norm that it reaches would run torch's own function.
            note = f"The loss uses a {name}, which computes norms in its own way. So none is counted as ours."
            self._notes[note] = None
            return self._count(arguments, None)
        with collected() as notes:
            first = self._count(arguments, options)
            later = self._count(arguments, options, first.changed_inputs)
        self._notes |= dict.fromkeys(notes)
        later.first_peak, later.first_events = first.peak, first.events
        return later

    def norms(self, options: OptionValues) -> list[NormEntry]:
        with collected():
            return list(summary(apply_low_precision_norm(self.packed.open()[0], **options)))

    def has_more_with_instancenorm(self, options: OptionValues) -> bool:
        kinds = {norm.kind for norm in find_norms(self.packed.open()[0])}
        if "instancenorm" in options or "instancenorm" not in kinds:
            return False
        entries = self.norms({**options, "instancenorm": True})
        return any(entry.kind == "instancenorm" and entry.status != "skipped" for entry in entries)

    def optimizer_bytes(self) -> OptimizerBytes:
        """The factory was packed with the model, so it may choose among the model's parameters by name."""
        with _compat.FakeTensorMode(allow_non_fake_inputs=True):
            model, _, factory = self.packed.open()
            return count_optimizer(factory, [p for p in model.parameters() if p.requires_grad])

    def remarks(self) -> tuple[list[str], list[str]]:
        """Return the warnings that surgery would give, and what was assumed about values."""
        return list(self._notes), list(self._assumptions)

    def _count(
        self, arguments: tuple, options: OptionValues | None, changed: Sequence[bool] = ()
    ) -> StepCount:
        """With the `changed_inputs` of an earlier count, this is a later step."""
        model, loss_fn, _ = self.packed.open()
        restore_torch_norms(model)
        if options is not None:
            apply_low_precision_norm(model, **options)
        records = [norm.low_precision.record for norm in taken_norms(model)]
        for record, is_changed in zip(records, changed):
            record.input_is_changed = is_changed
        own = set(map(id, (*model.parameters(), *model.buffers())))
        self._random.restore()
        tally, dtype = Tally(), self.autocast_dtype
        faking, count = Faking(tally.on_torchs_norm, values.Values(self._coin)), tally.count
        with naming_the_line(), faking.running(model):
            for parameter in model.parameters() if self.accumulates else ():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
            with tally.listening(model):
                with torch.autocast("cpu", dtype or torch.float16, enabled=dtype is not None):
                    result = loss_fn(model, *arguments)
                torch.clear_autocast_cache()
                tally.end_forward()
                count.trains = not is_inference(result)
                if count.trains:
                    backward_into(result, lambda leaf: isinstance(leaf, _compat.FakeTensor))
        self._assumptions |= faking.values.assumed
        if self._random.has_drawn_outside_torch():
            self._assumptions[values.ONE_DRAW] = None
        given = list(faking.originals.values())
        self._opaque_class = min(_opaque_classes(given), default="")
        count.outside_bytes = sum(tensor.nbytes for tensor in given if id(tensor) not in own)
        count.changed_inputs = [look_for_changes(record) is not False for record in records]
        return count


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
