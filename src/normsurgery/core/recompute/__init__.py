"""`recompute_output`: whoever has saved a norm's output for backward gets a way to rebuild it instead.

`release` walks the autograd graph back from some result, and replaces the saved tensors that can be rebuilt. It
touches no other, and visits each node once. Nothing here has a finaliser, which would swallow a KeyboardInterrupt.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery import _compat
from normsurgery._compat import eager_unless_inlined, version_of
from normsurgery.backends.contract import Backend
from normsurgery.core.function import differentiable
from normsurgery.core.recompute import steps
from normsurgery.core.recompute.sources import Source
from normsurgery.notices import warn_once
from normsurgery.options import ComputeOptions
from normsurgery.spec import Inputs, Outputs, Parameters

_VISITED = "normsurgery"  # in a node's metadata
_DEEPEST_RESULT = 4  # levels of containers around a tensor


class _State(threading.local):
    # By the id of their storage. None unless something further up the stack will release its result.
    outputs: dict[int, Source] | None = None


_state = _State()


def step_aside(reason: str) -> None:
    warn_once("recompute_output does not apply " + reason + ". Results are unaffected.")


def releasing(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and release what its result was computed from."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    before = _state.outputs
    try:
        _state.outputs = {} if before is None else before
        result = function(*args, **kwargs)
        release(result)
        return result
    finally:
        _state.outputs = before


eager_unless_inlined(releasing, with_callees=False)


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    """Lets `recompute_output` act on calls of `normsurgery.functional`, and on norms without a parent.

    Open it around them and the layers that consume their results. A model needs none after surgery.
    """
    before = _state.outputs
    try:
        _state.outputs = {} if before is None else before
        with _Results() as results:
            yield
        results.release()
    finally:
        _state.outputs = before


class _Results(torch.overrides.TorchFunctionMode):
    """Releases from each operator's result, since a `with` block has none of its own."""

    def __init__(self) -> None:
        super().__init__()
        # What a custom Function makes joins the graph only when that Function returns.
        self.waiting: collections.deque[weakref.ref] = collections.deque(maxlen=256)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self.note(result)
        return result

    @eager_unless_inlined
    def note(self, result: Any) -> None:
        self.waiting.extend(map(weakref.ref, _tensors_in(result)))
        if self.waiting and torch.is_grad_enabled():
            self.release()

    def release(self) -> None:
        release([reference() for reference in self.waiting])
        self.waiting.clear()


def rebuildable(backend: Backend, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    """As `differentiable`. It also notes the output, so that those who save it can let it go."""
    release(inputs)  # so that a long `forward` does not hold every output until it returns
    result = differentiable(backend, inputs, parameters, options)
    y = result.y
    if _hooks_are_set():
        step_aside("where activation checkpointing or other saved-tensor hooks decide what is kept")
    elif (outputs := _state.outputs) is None:
        step_aside("to a norm that is called outside its parent module and outside normsurgery.recomputing()")
    elif y.numel() and _compat.REPLACES_SAVED_TENSORS:
        for key in [key for key, output in outputs.items() if output.storage() is None]:
            del outputs[key]
        outputs[id(y.untyped_storage())] = Source(y, inputs, parameters)
    return result


@eager_unless_inlined
def release(result: Any) -> None:
    if not _state.outputs or _compat.is_transforming():
        return
    nodes: list[Any] = [tensor.grad_fn for tensor in _tensors_in(result)]
    while nodes:
        node = nodes.pop()
        if node is None or not node.next_functions or _VISITED in node.metadata:
            continue
        node.metadata[_VISITED] = True
        nodes += [earlier for earlier, _ in node.next_functions]
        if isinstance(getattr(node, "source", None), Source):
            continue  # its own output is rebuilt from what it has saved
        for slot, tensor in _compat.saved_by(node):
            if (remake := _way_to_rebuild(tensor, node)) is not None:
                slot.register_hooks(lambda _, remake=remake: remake, _unpack)


def _tensors_in(value: Any, depth: int = _DEEPEST_RESULT) -> list[Tensor]:
    """A model may return them in any object, such as a distribution."""
    if isinstance(value, Tensor):
        return [value]
    if depth == 0 or isinstance(value, nn.Module | type | torch.fx.Proxy):
        return []
    if not isinstance(value, tuple | list):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return [tensor for item in value for tensor in _tensors_in(item, depth - 1)]


def _way_to_rebuild(tensor: Tensor, consumer: Any) -> Callable[[], Tensor] | None:
    is_plain = type(tensor) in (Tensor, _compat.FakeTensor) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_neg() or not _compat.has_storage(tensor):
        return None
    storage = tensor.untyped_storage()
    source = (_state.outputs or {}).get(id(storage))
    if source is None or source.storage() is not storage:
        return steps.way_to_rebuild(tensor, consumer)
    if version_of(tensor) != source.version:
        step_aside("to an output that is changed in place")
        return None
    if tensor.dtype != source.spec.out_dtype or (kept := source.kept()) is None:
        return None
    if steps.reads_only_the_shape(consumer):
        return steps.blank_like(tensor)
    kept.consumers += 1
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: kept.shared_output().as_strided(*layout)


@eager_unless_inlined
def _unpack(remake: Callable[[], Tensor]) -> Tensor:
    return remake()


def _hooks_are_set() -> bool:
    # torch 2.7 cannot be asked, but it refuses to disable hooks that are in use.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True
