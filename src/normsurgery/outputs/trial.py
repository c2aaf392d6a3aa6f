"""The trials of one pass: a function mode that sees who reads each output, for as long as any of them is alive.

It only looks on. The tensors stay plain, and the pass computes what it would with stock's dtypes.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery import _compat
from normsurgery.core.function import NormFunction, with_gradient_in
from normsurgery.core.results import tensors_within
from normsurgery.core.sites import OutputForm, Pass, Site, Steps
from normsurgery.outputs.readers import CALLER, Finding, Followed, Readers, note_other_reader, storage_of
from normsurgery.spec import Inputs

# These keep their input for backward, so that it outlives the pass without having been put anywhere.
_KEEP_THEIR_INPUT = ("pad",)
_BETWEEN_KERNEL_AND_OUTPUT = ("Permute", "View", "UnsafeView", "Alias", "Clone")


class _Call(NamedTuple):
    site: Site
    steps: Steps
    finding: Finding
    node: Any  # the norm's autograd node, if it has one


class Trials(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._readers, self._calls = Readers(), list[_Call]()
        self._alive: dict[int, weakref.ref] = {}  # the tensors that hold an output's values, by id
        self._held_by_autograd: set[StorageWeakRef] = set()
        self._edges: dict[tuple[Node | None, int], Followed] = {}  # by which gradients reach those tensors
        self._seen_nodes: set[int] = set()
        self._is_on = self._is_carried = False

    def start(self, running: Pass) -> None:
        # Not the pass itself, which holds this object and would keep the model alive in a cycle.
        self._module, self._first_node = weakref.ref(running.module), running.start
        self._place, self._thread, self._is_on = running.function_modes, threading.get_ident(), True
        self._update_mode()

    def stop(self) -> None:
        self._is_on = False
        self._update_mode()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self._is_on
        try:
            self.stop()
            yield
        finally:
            self._is_on = was_on
            self._update_mode()

    def add(self, output: Tensor, site: Site, steps: Steps, narrow: torch.dtype) -> None:
        with _compat.without_function_modes():
            self._calls.append(_Call(site, steps, Finding(narrow), _node_of_norm(output)))
            self._readers.follow(output, self._calls[-1].finding)
            self._hold(output)

    def note_norm(self, inputs: Inputs) -> None:
        """Our own kernels read their inputs while this mode is paused."""
        with _compat.without_function_modes():
            for _, followed in self._readers.among(tuple(inputs)):
                note_other_reader(followed, "another norm")

    def __torch_function__(
        self, function: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        first_node = _compat.number_of_next_node()
        result = function(*args, **(kwargs or {}))
        self._seen_nodes.update(range(first_node, _compat.number_of_next_node()))
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if name == "dtype" and _is_asked_by_torchs_layer():
            return result
        with _compat.without_function_modes():
            if name in _KEEP_THEIR_INPUT:
                self._held_by_autograd.update(storage_of(tensor) for tensor, _ in self._readers.among(args))
            for tensor in self._readers.note_call(name, args, kwargs or {}, result):
                self._hold(tensor)
        return result

    def finish(self, result: object, arguments: object) -> Trials | None:
        with _compat.without_function_modes():
            results = tensors_within(result)
            for _, followed in self._readers.among(results):
                note_other_reader(followed, CALLER)
            self._note_unseen_readers(results)
            caches = self._note_survivors(arguments)
        for site, steps, finding, _ in self._calls:
            site.outputs[steps] = _stricter(finding.form, site.outputs.get(steps, finding.form))
        for site, steps, finding, node in self._calls:
            if node is not None and site.outputs[steps].is_narrow:
                # The trial's own backward pass can already use the kernels of later steps.
                node.backend = with_gradient_in(finding.narrow, node.backend, node.options)
        # Only the caches are watched from here on.
        cached = {finding for followed in caches.values() for finding in followed.findings}
        self._calls = [call._replace(node=None) for call in self._calls if call.finding in cached]
        self._readers.followed, self._edges, self._is_carried = caches, {}, True
        return self if caches else None

    def _hold(self, tensor: Tensor) -> None:
        identity, trials = id(tensor), weakref.ref(self)

        def on_death(_: object) -> None:
            if (self := trials()) is not None:
                self._alive.pop(identity, None)
                self._update_mode(may_enter=False)

        self._alive[identity] = weakref.ref(tensor, on_death)
        if tensor.grad_fn is not None:
            self._edges[tensor.grad_fn, tensor.output_nr] = self._readers.followed[storage_of(tensor)]

    def _update_mode(self, may_enter: bool = True) -> None:
        """It leaves the stack when it can, because torch.compile compiles anew for each stack of modes."""
        if threading.get_ident() == self._thread:
            is_needed = self._is_on and bool(self._alive)
            if may_enter or not is_needed:
                _compat.set_function_mode(self, self._place if is_needed else None)

    def _note_unseen_readers(self, results: list[Tensor]) -> None:
        """No mode sees a custom Function, TorchScript or a compiled region, but autograd does."""
        pending: list[Node | None] = [tensor.grad_fn for tensor in results]
        visited = set()
        while pending:
            node = pending.pop()
            if node is None or node in visited or _compat.number_of_node(node) < self._first_node:
                continue
            visited.add(node)
            for edge in node.next_functions:
                pending.append(edge[0])
                if edge in self._edges and _compat.number_of_node(node) not in self._seen_nodes:
                    note_other_reader(self._edges[edge], node.name().removesuffix("Backward"))

    def _note_survivors(self, arguments: object) -> dict[StorageWeakRef, Followed]:
        """What outlives the pass may be read by anyone. Return the exception: caches for the model's next pass."""
        left = {
            storage: followed
            for storage, followed in self._readers.followed.items()
            if not (storage.expired() or followed.is_rounded or storage in self._held_by_autograd)
        }
        caches = {}
        if left and _is_inside_method_of_parent(self._module()):
            for tensor, followed in self._readers.among(tensors_within(arguments)):
                if followed.is_copy and storage_of(tensor) in left:
                    caches[storage_of(tensor)] = left.pop(storage_of(tensor))
        for followed in left.values():
            note_other_reader(followed, "code that keeps it")
        # One more pass shows who reads a cache, and a stream would hand it on for ever.
        return {} if self._is_carried else caches


_compat.eager_unless_inlined(Trials.__torch_function__)


def _stricter(first: OutputForm, second: OutputForm) -> OutputForm:
    reader = second.reader or first.reader
    return OutputForm(not reader, first.keeps_layout and second.keeps_layout, reader)


def _node_of_norm(output: Tensor) -> Node | None:
    node: Any = output.grad_fn
    while _compat.NODE_KINDS.get(type(node)) in _BETWEEN_KERNEL_AND_OUTPUT:
        node = node.next_functions[0][0]
    return node if type(node).__name__ == f"{NormFunction.__name__}Backward" else None


def _is_asked_by_torchs_layer() -> bool:
    """Its attention asks for a dtype only to choose a fast path, which it never takes under autocast."""
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__") == nn.MultiheadAttention.__module__


def _is_inside_method_of_parent(module: nn.Module | None) -> bool:
    """Return whether a method such as a video VAE's `decode` is calling its decoder for each chunk of frames."""
    frame: Any = inspect.currentframe()
    while (frame := frame.f_back) is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, nn.Module) and any(child is module for child in owner.children()):
            return True
    return False
