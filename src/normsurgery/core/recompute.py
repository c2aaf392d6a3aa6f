"""`recompute_output`: whoever has saved a norm's output for backward gets a way to rebuild it instead.

Each output is noted by its storage. Later, `release` walks the autograd graph back from some result, and
replaces the saved tensors that lie in such storage. It touches no other, and visits each node once.
Nothing here has a finaliser, which would swallow a KeyboardInterrupt.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery import _compat
from normsurgery._compat import eager_unless_inlined, version_of
from normsurgery.notices import warn_once
from normsurgery.spec import Operands, Saved, Spec

Rebuild = Callable[[Spec, Operands, Saved], Tensor]
_VISITED = "normsurgery"  # in a node's metadata
_DEEPEST_RESULT = 4  # levels of containers around a tensor


class _State(threading.local):
    # By the id of their storage. None unless something further up the stack will release its result.
    outputs: dict[int, _Output] | None = None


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


def rebuildable(run: Callable[[], Any], rebuild: Rebuild, spec: Spec, inputs: Any) -> Any:
    """The result of `run`, an autograd Function that saves what `layouts.packed` gives. The output comes first."""
    release(inputs)  # so that a long `forward` does not hold every output until it returns
    result = run()
    y = result[0] if isinstance(result, tuple) else result
    if _hooks_are_set():
        step_aside("where activation checkpointing or other saved-tensor hooks decide what is kept")
    elif (outputs := _state.outputs) is None:
        step_aside("to a norm that is called outside its parent module and outside normsurgery.recomputing()")
    elif y.numel() and _compat.REPLACES_SAVED_TENSORS:
        for key in [key for key, output in outputs.items() if output.storage() is None]:
            del outputs[key]
        outputs[id(y.untyped_storage())] = _Output(y, rebuild, spec)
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
        for slot, tensor in _compat.saved_by(node):
            if (view := _view_of_output(tensor)) is not None:
                slot.register_hooks(lambda _, view=view: view, _unpack)


def _tensors_in(value: Any, depth: int = _DEEPEST_RESULT) -> list[Tensor]:
    """A model may return them in any object, such as a distribution."""
    if isinstance(value, Tensor):
        return [value]
    if depth == 0 or isinstance(value, nn.Module | type | torch.fx.Proxy):
        return []
    if not isinstance(value, tuple | list):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return [tensor for item in value for tensor in _tensors_in(item, depth - 1)]


def _view_of_output(tensor: Tensor) -> _View | None:
    is_plain = type(tensor) in (Tensor, _compat.FakeTensor) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or not _compat.has_storage(tensor):
        return None
    storage = tensor.untyped_storage()
    output = (_state.outputs or {}).get(id(storage))
    if output is None or output.storage() is not storage:
        return None
    if tensor.dtype != output.spec.out_dtype or tensor.is_neg():
        return None
    if version_of(tensor) != output.version:
        step_aside("to an output that is changed in place")
        return None
    if (rebuilder := output.rebuilder()) is None:
        return None
    rebuilder.consumers += 1
    return _View(rebuilder, tensor.shape, tensor.stride(), tensor.storage_offset())


class _Output:
    """It holds nothing large, since `recomputing` may stay open long after backward."""

    def __init__(self, y: Tensor, rebuild: Rebuild, spec: Spec) -> None:
        self.rebuild, self.spec, self.version = rebuild, spec, version_of(y)
        # Copies, because FSDP may have freed the parameters when a later layer's backward runs.
        others = y.grad_fn.saved_tensors[4:]  # type: ignore[union-attr]
        self.operands = Operands(None, *(t if t is None else t.detach().clone() for t in others))
        self.storage = weakref.ref(y.untyped_storage())
        self.node: Any = weakref.ref(y.grad_fn)
        self.shared: Callable[[], _Rebuilder | None] = lambda: None

    def rebuilder(self) -> _Rebuilder | None:
        found, node = self.shared(), self.node()
        if found is None and node is not None:
            # Unless backward has freed them, or the norm's input has changed in place.
            with contextlib.suppress(RuntimeError):
                found = _Rebuilder(self, *node.saved_tensors[:4])
                self.shared = weakref.ref(found)
        return found


class _Rebuilder:
    """Rebuilds one output, once for all the consumers in a backward pass."""

    def __init__(self, source: _Output, values: Tensor, *statistics: Any) -> None:
        self.source, self.version = source, version_of(values)
        self.saved = Saved(values.detach(), *statistics, raw=source.spec.keep == "input")  # type: ignore[misc]
        self.consumers = self.served = 0
        self.output: Tensor | None = None

    def get(self) -> Tensor:
        output, source = self.output, self.source
        if output is None:
            if version_of(self.saved.values) != self.version:
                raise RuntimeError(
                    f"the input of a low-precision {source.spec.kind}, which is needed to rebuild its output, has "
                    "been modified by an inplace operation. Write `h = h + ...` for `h += ...`, or exclude this norm."
                )
            with torch.no_grad():
                output = source.rebuild(source.spec, source.operands, self.saved)
        self.served += 1
        self.output = output if self.served % self.consumers else None
        return output


class _View(NamedTuple):
    rebuilder: _Rebuilder
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any


@eager_unless_inlined
def _unpack(view: _View) -> Tensor:
    return view.rebuilder.get().as_strided(view.shape, view.strides, view.offset)


def _hooks_are_set() -> bool:
    # torch 2.7 cannot be asked, but it refuses to disable hooks that are in use.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True
