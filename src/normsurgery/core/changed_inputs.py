"""Keeping a copy for backward where the model changes a norm's input in place, as in `h += f(norm(h))`.

Stock code often allows that, because it keeps a cast of the input. A norm keeps copies until one step has shown that
the originals stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import REPLACES_SAVED_TENSORS, version_of
from normsurgery.core.placeholders import version_counter
from normsurgery.core.sites import Record, record_of
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Inputs, Outputs, Parameters, Spec


class _CopiedInput(NamedTuple):
    counter: Tensor  # it has the version of the tensor that the model holds
    version: int
    kept: StorageWeakRef  # it expires once backward is over


def may_be_changed(record: Record) -> bool:
    if record.input_is_changed is None and record.watched_inputs:
        if any(version_of(each.counter) != each.version for each in record.watched_inputs):
            record.input_is_changed = True
        elif any(each.kept.expired() for each in record.watched_inputs):
            record.input_is_changed = False
    return record.input_is_changed is not False


def keeps_any(spec: Spec) -> bool:
    """Return whether backward reads a tensor that the model has too."""
    return bool(spec.wanted) and (spec.keeps_input or spec.gate_dtype is not None)


def with_copies(
    spec: Spec, again: Callable, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    record = record_of(options)

    def copy_of(tensor: Tensor | None, is_kept: bool = True, keeps_original: bool = False) -> Tensor | None:
        if tensor is None or not is_kept:
            return tensor
        copy = tensor.clone()
        held, kept = (copy, tensor) if keeps_original else (tensor, copy)
        if record.input_is_changed is None and REPLACES_SAVED_TENSORS:
            watched = _CopiedInput(
                version_counter(held), version_of(held), StorageWeakRef(kept.untyped_storage())
            )
            record.watched_inputs.append(watched)
        return copy

    x = copy_of(inputs.x, spec.keeps_input and not spec.has_residual)
    shift = copy_of(inputs.shift, options.recompute_output)
    copies = inputs._replace(
        x=x, gate=copy_of(inputs.gate), shift=shift, add=copy_of(inputs.add, spec.keeps_input)
    )
    y, total = again(call._replace(copies_input=False), copies, parameters, options)
    return Outputs(y, copy_of(total, spec.keeps_input, keeps_original=True))
