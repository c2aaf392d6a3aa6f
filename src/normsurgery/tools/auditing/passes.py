"""One forward and backward pass of an audit, and how far it lies from the fp32 reference."""

from __future__ import annotations

import contextlib
import glob
import itertools
import signal
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery.core.results import tensors_within
from normsurgery.notices import NormSurgeryWarning
from normsurgery.options import OptionValues
from normsurgery.surgery import apply_low_precision_norm, restore_torch_norms
from normsurgery.tools import baselines
from normsurgery.tools.arguments import is_inference
from normsurgery.tools.auditing.sandbox import NothingRounded, Sandbox, true_fp32
from normsurgery.tools.backward import backward_into
from normsurgery.tools.memory import live_bytes
from normsurgery.tools.progress import Progress

# How far each weight moves for the finite difference: far above fp32's rounding, far below bf16's.
NUDGE = 1e-5


class Pass(NamedTuple):
    loss: float
    gradients: list[Tensor | None]  # or for inference, the outputs
    live_bytes: int


class Deviation(NamedTuple):
    """Of a pass from the reference."""

    loss: float
    errors: Tensor  # the L2 norm of each parameter's gradient error
    cosine: float
    live_bytes: int


class Runner:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Tensor],
        dtype: torch.dtype,
        options: OptionValues,
        progress: Progress,
    ) -> None:
        self.model, self.loss_fn, self.dtype, self.options, self.progress = (
            model,
            loss_fn,
            dtype,
            options,
            progress,
        )
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.trains, self.is_interrupted = True, False
        self.device = next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device.type
        if self.device == "meta":
            raise ValueError("audit needs real weights, but the model is on the meta device.")
        self.sandbox, self.loss_scale = Sandbox(model), 1.0

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Ctrl-C waits for the end of a pass, since inside one it can leave a mode on. A second one does not wait."""

        def note_interrupt(*unused: object) -> None:
            if self.is_interrupted:
                raise KeyboardInterrupt
            self.is_interrupted = True

        with contextlib.ExitStack() as undo:
            is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if is_ours and threading.current_thread() is threading.main_thread():
                undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, note_interrupt))
            undo.callback(self.sandbox.restore)
            yield
        if self.is_interrupted:
            raise KeyboardInterrupt

    def in_fp32(self, label: str, watching: contextlib.AbstractContextManager, nudged: bool = False) -> Pass:
        self._begin(label, in_fp32=True)
        if nudged:
            generator = torch.Generator().manual_seed(0)
            for parameter in self.parameters:
                direction = torch.randn(parameter.shape, generator=generator, device="cpu")
                parameter.data += NUDGE * direction.to(parameter.device)
        # Under autocast a layer keeps a cast of its input, and so the model may change the original.
        with true_fp32(), torch.autograd.graph.allow_mutation_on_saved_tensors():
            return self._run(watching, autocast=False)

    def in_autocast(
        self,
        label: str,
        exclude: Collection[str] | None,
        watching: contextlib.AbstractContextManager | None = None,
    ) -> Pass:
        """Run a pass with surgery on all but the norms in `exclude`, or for None with no surgery."""
        self._begin(label, in_fp32=False)
        if exclude is not None:
            with warnings.catch_warnings():
                # The audit's first surgery has already given these warnings.
                warnings.simplefilter("ignore", NormSurgeryWarning)
                patterns = [*self.options.get("exclude", ()), *map(glob.escape, exclude)]
                apply_low_precision_norm(self.model, **{**self.options, "exclude": patterns})
        return self._run(watching or contextlib.nullcontext(), autocast=True)

    def _begin(self, label: str, in_fp32: bool) -> None:
        if self.is_interrupted:
            raise KeyboardInterrupt
        self.progress.step(label)
        self.sandbox.begin_pass(in_fp32)
        restore_torch_norms(self.model)

    def _run(self, watching: contextlib.AbstractContextManager, autocast: bool) -> Pass:
        def forward() -> Tensor:
            # The cache of cast weights outlives a pass if the caller is inside autocast.
            torch.clear_autocast_cache()
            with watching, torch.autocast(self.device, self.dtype, enabled=autocast):
                return self.loss_fn(self.model)

        scale = self.loss_scale if autocast else 1.0
        rules = baselines.CudaNorms() if autocast else NothingRounded()
        if autocast and self.device != "cpu":
            rules = contextlib.nullcontext()  # type: ignore[assignment]
        with torch.enable_grad(), torch.autocast(self.device, enabled=False), rules:
            loss, alive = live_bytes(forward)
            self.trains = not is_inference(loss)
            if not self.trains:
                outputs: list[Any] = [t.float() for t in tensors_within(loss) if t.is_floating_point()]
                return Pass(sum(float(output.mean()) for output in outputs), outputs, alive)
            own = set(self.parameters)
            backward_into(loss.float() * scale, own.__contains__)
        gradients = [parameter.grad for parameter in self.parameters]
        return Pass(loss.item(), [g if g is None else g.to_dense().float() / scale for g in gradients], alive)


def sizes(result: Pass) -> Tensor:
    """Return the L2 norm of each parameter's gradient."""
    return torch.tensor(
        [0.0 if g is None else g.norm().item() for g in result.gradients], dtype=torch.float64
    )


def deviation(result: Pass, reference: Pass) -> Deviation:
    differences = [
        a if b is None else b if a is None else a - b for a, b in zip(result.gradients, reference.gradients)
    ]
    errors = sizes(result._replace(gradients=differences))
    ours, right = sizes(result).norm(), sizes(reference).norm()
    cosine = (ours**2 + right**2 - errors.norm() ** 2) / (2 * ours * right)
    return Deviation(result.loss, errors, float(cosine), result.live_bytes)
