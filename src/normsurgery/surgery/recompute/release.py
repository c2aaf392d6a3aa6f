"""Replacing what autograd has saved of a norm's output with a way to rebuild it.

`release` walks the autograd graph back from some result, and replaces the saved tensors that can be rebuilt. It
looks at no other, and visits each node once. Nothing here has a finaliser, which would swallow a KeyboardInterrupt.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from normsurgery import _compat
from normsurgery._compat import LEAF_NODE, eager_unless_inlined, version_of
from normsurgery.backends.contract import Backend
from normsurgery.core.function import differentiable
from normsurgery.core.rebuilding import state, warn_not_applied
from normsurgery.core.results import tensors_within
from normsurgery.core.subclasses import may_carry_metadata
from normsurgery.notices import warn_of_a_costly_hook
from normsurgery.options import ComputeOptions
from normsurgery.spec import Inputs, Outputs, Parameters
from normsurgery.surgery.recompute import checks, replays
from normsurgery.surgery.recompute.consumers import reads_only_the_shape, tolerates_rounding
from normsurgery.surgery.recompute.replays import CHEAP_NODES
from normsurgery.surgery.recompute.sources import SOURCE_KEY, Replay, Source

_VISITED = "normsurgery"  # in a node's metadata
_PLAIN = (Tensor, _compat.FakeTensor)


class _Scope:
    """The stretch of a forward pass whose result will be released."""

    def __init__(self) -> None:
        self.outputs: dict[int, Source] = {}  # by the id of their storage
        self.turns: dict[int, int] = {}  # how often each norm has been called, by the id of its options

    def run(
        self, backend: Backend, inputs: Inputs, parameters: Parameters, options: ComputeOptions
    ) -> Outputs:
        # Otherwise a long `forward` would hold every output until it returns.
        release([inputs.x] if inputs.residual is None else [inputs.x, inputs.residual])
        outputs = differentiable(backend, inputs, parameters, options)
        if outputs.y.numel():
            turn = self.turns[id(options)] = self.turns.get(id(options), 0) + 1
            self.outputs = {
                key: source for key, source in self.outputs.items() if source.storage() is not None
            }
            self.outputs[id(outputs.y.untyped_storage())] = Source(outputs.y, inputs, parameters, turn)
        return outputs


def releasing(function: Callable, /, *args: object, **kwargs: object) -> object:
    """Call `function`, and then free each tensor that its graph has saved and that can be rebuilt."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    before = state.scope
    try:
        state.scope = before or _Scope()
        result = function(*args, **kwargs)
        release(tensors_within(result))
        return result
    finally:
        state.scope = before


eager_unless_inlined(releasing, with_callees=False)


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    """Lets `recompute_output` act on calls of `normsurgery.functional`, and on norms without a parent.

    Open it around them and the layers that consume their results. A model needs none after surgery.
    """
    before = state.scope
    try:
        state.scope = before or _Scope()
        with _Results() as results:
            yield
        results.release()
    finally:
        state.scope = before


class _Results(torch.overrides.TorchFunctionMode):
    """Releases from each operator's result, since a `with` block has none of its own."""

    def __init__(self) -> None:
        super().__init__()
        # What a custom Function makes joins the graph only when that Function returns.
        self.waiting: collections.deque[weakref.ref] = collections.deque(maxlen=256)

    def __torch_function__(
        self, function: Callable, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self.note(result)
        return result

    @eager_unless_inlined
    def note(self, result: object) -> None:
        self.waiting.extend(map(weakref.ref, tensors_within(result)))
        if self.waiting and torch.is_grad_enabled():
            self.release()

    def release(self) -> None:
        release([tensor for reference in self.waiting if (tensor := reference()) is not None])
        self.waiting.clear()


@eager_unless_inlined
def release(results: list[Tensor]) -> None:
    scope: Any = state.scope
    if scope is None or not scope.turns or _compat.is_transforming():
        return
    for consumer in _new_consumers(results):
        saved = _compat.saved_by(consumer)
        for slot, tensor in saved:
            maker: Any = tensor.grad_fn
            if maker is None or SOURCE_KEY not in maker.metadata:
                continue
            remake = None
            if type(tensor) in _PLAIN:
                remake = _way_to_rebuild(tensor, consumer, saved, scope)
            elif may_carry_metadata(tensor):
                with _compat.without_function_modes():  # so that what is made of it is plain
                    remake = _way_to_rebuild(tensor, consumer, saved, scope)
            if remake is not None:
                slot.register_hooks(lambda _, remake=remake: remake, _unpack)


def _new_consumers(results: list[Tensor]) -> dict[Any, None]:
    """Return the new nodes that lead to these and read a norm's output, or a cheap copy of it."""
    consumers: dict[Node | None, None] = {}
    # Edges come with their trail: the node that reads them, and if that one is cheap, its own trail.
    pending: list[tuple[Any, Any]] = [([(result.grad_fn, 0) for result in results], None)]
    while pending:
        edges, trail = pending.pop()
        for node, _ in edges:
            if node is None or (cls := type(node)) is LEAF_NODE:
                continue
            marks = node.metadata
            if SOURCE_KEY in marks:
                if (source := marks[SOURCE_KEY]) is not None and not source.is_output_unchanged:
                    warn_not_applied("to an output that is changed in place", source.options)
                _follow(trail, consumers)
            if _VISITED not in marks:
                marks[_VISITED] = True
                pending.append((node.next_functions, (node, trail if cls in CHEAP_NODES else None)))
    return consumers


def _follow(trail: Any, consumers: dict[Node | None, None]) -> None:
    """Each node on the trail reads something that can be rebuilt, and so can the results of the cheap ones."""
    while trail is not None:
        reader, trail = trail
        if reader in consumers:
            return
        marks = reader.metadata
        if type(reader) in CHEAP_NODES:
            marks.setdefault(SOURCE_KEY, None)
        elif _compat.is_backward_hook(reader):
            warn_of_a_costly_hook()
        # A norm's own output is rebuilt from what it has saved.
        if marks.get(SOURCE_KEY) is None:
            consumers[reader] = None


def _way_to_rebuild(
    tensor: Tensor, consumer: Node, saved: list[tuple[Any, Tensor]], scope: _Scope
) -> Callable[[], Tensor] | None:
    """`saved` is all that the consumer has saved, of which `tensor` is one."""
    if (
        tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_neg()
        or not _compat.has_storage(tensor)
    ):
        return None
    storage, layout = tensor.untyped_storage(), (tensor.shape, tensor.stride(), tensor.storage_offset())
    source = scope.outputs.get(id(storage))
    is_output = source is not None and source.storage() is storage
    replay = (
        _view_of(source, tensor.dtype, layout)
        if source and is_output
        else replays.way_to_rebuild(tensor, consumer)
    )
    if replay is None or replay.version != version_of(tensor):
        return None
    if reads_only_the_shape(consumer):
        return replays.blank_like(tensor)
    options = replay.kept_by[0].source.options
    if not (tolerates_rounding(consumer, saved) or replay.is_exact):
        warn_not_applied(
            "where a layer such as attention or a maximum needs the output's exact values", options
        )
        return None
    verdict = checks.verdict(replay, tensor, consumer)
    if verdict is False:
        warn_not_applied(
            "where a rebuilt tensor differs from the real one, which has been changed behind autograd's back",
            options,
        )
    if not verdict or not is_output:
        return replay.make if verdict else None
    (kept,) = replay.kept_by
    kept.consumers += 1
    return lambda: kept.shared_output().as_strided(*layout)


def _view_of(source: Source, dtype: torch.dtype, layout: tuple) -> Replay | None:
    if dtype != source.spec.out_dtype or (kept := source.kept()) is None:
        return None
    return Replay(lambda: kept.output().as_strided(*layout), source.version, (kept,), ("output",))


@eager_unless_inlined
def _unpack(remake: Callable[[], Tensor]) -> Tensor:
    return remake()
