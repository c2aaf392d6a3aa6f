"""Sites: where and how a norm is called, and what the first call there has shown.

A site is one norm, in one mode, under one series of enclosing module calls. The first call at a site is a trial. It
shows who reads the output (see `outputs`), and whether a rebuilt output is the real one (see `recompute`).
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from normsurgery import _compat
from normsurgery.core.arguments import autocast_dtype, is_recording_graph
from normsurgery.options import ComputeOptions


class OutputForm(NamedTuple):
    """How an output may differ from stock's without changing what its readers compute."""

    is_narrow: bool = False  # it has the autocast dtype
    keeps_layout: bool = False  # it stays channels-last
    reader: str = ""  # that needs stock's dtype


AS_STOCK = OutputForm()


class Steps(NamedTuple):
    """What one call at a site computes. A hook can take a step out of the kernel, and then that step is a reader."""

    activation: str | None
    has_scale: bool
    has_shift: bool
    stock_dtype: torch.dtype
    drops_layout: bool
    has_hook: bool


class Site:
    def __init__(self) -> None:
        self.outputs: dict[Steps, OutputForm] = {}
        self.rebuilds: dict[int, Any] = {}  # by the number of the norm's call within a pass


class Record:
    """All that calls have shown about one norm."""

    def __init__(self) -> None:
        self.sites: dict[tuple, Site] = {}
        self.restored: dict[str, OutputForm] = {}  # from a checkpoint, by `output_name`
        self.stock_outputs: dict[tuple, tuple] = {}  # what the stock code returns for each kind of call
        self.own_code_reason = ""  # how a real call has shown that its class is not the norm that it seemed
        self.has_added = False  # a sum before a GroupNorm is fused only if its shapes turn out to fit
        # Whether the model changes the norm's input in place before backward. None until a step has shown it.
        self.input_is_changed: bool | None = None
        self.watched_inputs: collections.deque[Any] = collections.deque(maxlen=16)
        # The forms that recent passes got, each with the number of the first autograd node that it applies to.
        self._forms: collections.deque[tuple[int, OutputForm]] = collections.deque([(0, AS_STOCK)], 64)
        self._last_pass = 0

    def site(self, x: Tensor) -> Site:
        """Return the site of the call that is being made on `x`."""
        key = site_key(x)
        return self.sites.get(key) or self.sites.setdefault(key, Site())

    def note_form(self, form: OutputForm) -> None:
        """Remember it for `form_in_backward`. A norm that gets two forms in one pass is repeated as stock."""
        running, last = _state.running, self._forms[-1][1]
        number, start = (
            (0, _compat.number_of_next_node()) if running is None else (running.number, running.start)
        )
        if form != last:
            self._forms.append((start, AS_STOCK if number == self._last_pass else form))
        self._last_pass = number

    def form_in_backward(self) -> OutputForm:
        """A checkpoint must get what its forward pass got, even if a trial has ended since."""
        # A reentrant checkpoint makes its node before the pass starts, and any other makes its nodes during it.
        number = _compat.number_of_running_node() + (not _compat.has_saved_tensor_hooks())
        return next((form for start, form in reversed(self._forms) if start <= number), AS_STOCK)

    def output_forms(self) -> dict[str, OutputForm]:
        tried = {
            output_name(key, steps): form
            for key, site in self.sites.items()
            for steps, form in site.outputs.items()
        }
        return self.restored | tried


def record_of(options: ComputeOptions) -> Record:
    """Surgery gives each norm options of its own, and a copy of them starts without a record."""
    return vars(options).get("record") or vars(options).setdefault("record", Record())


def site_key(x: Tensor) -> tuple:
    return _state.surroundings, is_recording_graph(), autocast_dtype(x)


def output_name(key: tuple, steps: Steps) -> str:
    """It is the same in every process."""
    return repr((*key, *steps))


class Observer(Protocol):
    """Watches the rest of a pass for the trials in it."""

    def paused(self) -> contextlib.AbstractContextManager: ...

    def finish(self, result: object, arguments: object) -> Observer | None:
        """Settle the trials, and return an observer for the next pass if anything is left to watch."""

    def start(self, running: Pass) -> None: ...

    def stop(self) -> None: ...


class Pass:
    """One call of the outermost module that surgery has given a `forward`."""

    def __init__(self, module: nn.Module) -> None:
        _state.passes += 1
        self.module, self.number, self.start = module, _state.passes, _compat.number_of_next_node()
        self.function_modes = _compat.count_function_modes()
        self.observer, _state.next_observer = _state.next_observer, None


class _State(threading.local):
    running: Pass | None = None
    passes = 0
    surroundings = ""  # a digest of the enclosing calls
    next_observer: Observer | None = None


_state = _State()
_digests: dict[int, str] = {}  # by the hash of what they digest, so that they keep no class alive


def running_pass() -> Pass | None:
    return _state.running


def unobserved() -> contextlib.AbstractContextManager:
    """Return a context for this library's own work on tensors, which no trial should take for the model's."""
    observer = None if _state.running is None else _state.running.observer
    return contextlib.nullcontext() if observer is None else observer.paused()


def within(
    module: nn.Module, args: tuple, kwargs: dict[str, object], forward: Callable[[], object]
) -> object:
    """Run `forward`, which is that call of the module.

    What may send an output to other readers makes another site: a module's hooks and children, and the switches
    among its attributes and its call's arguments. Its training mode is one of those.
    """
    outer, is_outermost = _state.surroundings, _state.running is None
    # Other attributes are often caches, which would make a trial of the second step too.
    switches: list[object] = [value for value in vars(module).values() if type(value) is bool]
    switches += [value if type(value) is bool else type(value) for value in (*args, *kwargs.values())]
    facts = (outer, type(module), *_compat.hooks_and_children(module), *kwargs, *switches)
    try:
        _state.surroundings = _digests.get(hash(facts)) or _digest(facts)
        return _outermost(module, (args, kwargs), forward) if is_outermost else forward()
    finally:
        _state.surroundings = outer


def _outermost(module: nn.Module, arguments: object, forward: Callable[[], object]) -> object:
    running = Pass(module)
    try:
        _state.running = running
        if running.observer is not None:
            running.observer.start(running)
        result = forward()
    finally:
        _state.running = None
        if running.observer is not None:
            running.observer.stop()
    if running.observer is not None:
        _state.next_observer = running.observer.finish(result, arguments)
    return result


def _digest(facts: tuple) -> str:
    return _digests.setdefault(hash(facts), hashlib.sha256(repr(facts).encode()).hexdigest()[:16])


for _function in (within, _outermost):
    _compat.eager_unless_inlined(_function, with_callees=False)
