"""Keeping a copy for backward where the model changes a norm's input in place, as in `h += f(norm(h))`.

Stock code often allows that, because it keeps a cast of the input. A norm keeps copies until one step has shown that
the originals stay as they are.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import REPLACES_SAVED_TENSORS, saved_by, version_of
from normsurgery.core.placeholders import version_counter
from normsurgery.options import ComputeOptions
from normsurgery.record import Record
from normsurgery.spec import Call, Inputs, Outputs, Parameters, Spec

_COPY, _SEEN = "normsurgery copy", "normsurgery seen"  # in the metadata of autograd nodes


class _CopiedInput(NamedTuple):
    counter: Tensor  # it has the version of the tensor that the model holds
    version: int
    kept: StorageWeakRef  # it expires once backward is over


def look_for_changes(record: Record) -> bool | None:
    """Settle `input_is_changed` if the inputs that are being watched can tell by now, and return it."""
    if record.input_is_changed is None:
        watched = tuple(record.watched_inputs)  # which another thread may add to
        if any(version_of(each.counter) != each.version for each in watched):
            record.input_is_changed = True
        elif any(each.kept.expired() for each in watched):
            record.input_is_changed = False
    return record.input_is_changed


def keeps_any(spec: Spec) -> bool:
    """Return whether backward reads a tensor that the model has too."""
    return bool(spec.wanted) and (spec.keeps_input or spec.gate_dtype is not None)


def with_copies(
    spec: Spec, again: Callable, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    record = options.record
    is_watching = record.input_is_changed is None and REPLACES_SAVED_TENSORS

    def copy_of(tensor: Tensor | None, is_kept: bool = True, keeps_original: bool = False) -> Tensor | None:
        if tensor is None or not is_kept:
            return tensor
        copy = tensor.clone()
        held, kept = (copy, tensor) if keeps_original else (tensor, copy)
        if is_watching:
            watched = _CopiedInput(
                version_counter(held), version_of(held), StorageWeakRef(kept.untyped_storage())
            )
            record.watched_inputs.append(watched)
        return copy

    x = copy_of(inputs.x, spec.keeps_input and not spec.has_residual)
    shift = copy_of(inputs.shift, options.recompute_output or spec.backward_reads_shift)
    copies = inputs._replace(
        x=x, gate=copy_of(inputs.gate), shift=shift, add=copy_of(inputs.add, spec.keeps_input)
    )
    y, total = again(call._replace(copies_input=False), copies, parameters, options)
    if x is not inputs.x and is_watching and (maker := inputs.x.grad_fn) is not None:
        _drop_needless_copies(maker)
        maker.metadata[_COPY, inputs.x.output_nr] = weakref.ref(y.grad_fn), version_of(inputs.x)
    return Outputs(y, copy_of(total, spec.keeps_input, keeps_original=True))


def _drop_needless_copies(newest: Any) -> None:
    """The model cannot change an earlier norm's input that another layer has saved too, as a ResNet's shortcut does."""
    pending = [newest]
    while pending:
        node = pending.pop()
        if node is None or _SEEN in node.metadata:
            continue
        node.metadata[_SEEN] = True
        pending += [earlier for earlier, _ in node.next_functions]
        reads_one = any(
            earlier and (_COPY, index) in earlier.metadata for earlier, index in node.next_functions
        )
        for _, saved in saved_by(node) if reads_one else ():
            marks = getattr(saved.grad_fn, "metadata", {})
            reference, version = marks.pop((_COPY, saved.output_nr), (lambda: None, None))
            if (norm := reference()) is not None and version_of(saved) == version:
                original = functools.partial(_unchanged, saved.detach(), version)
                for slot, _ in saved_by(norm)[:1]:  # the input comes first
                    slot.register_hooks(lambda _, original=original: original, lambda get: get())


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if version_of(tensor) != version:
        raise RuntimeError("a norm's input has been modified by an inplace operation.")
    return tensor
