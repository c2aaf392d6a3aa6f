"""The real call has the last word. Each new kind of call is compared with the class's own `forward`.

That also shows the dtype and the layout that the class returns. A part of the user's tensors serves for it, or under
`torch.compile`, which has no values, a random tensor of the same kind.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from normsurgery import _compat
from normsurgery.backends import settings
from normsurgery.core import kept
from normsurgery.core.arguments import DTYPES, autocast_dtype
from normsurgery.core.subclasses import bare, may_carry_metadata
from normsurgery.notices import warn_once
from normsurgery.outputs.stock import Stock, quietly
from normsurgery.patches import FUNCTION_IS_PATCHED, FUNCTION_NAMES, is_function_patched
from normsurgery.spec import Inputs, Parameters
from normsurgery.spec.geometry import is_channels_last
from normsurgery.steady import KnownCall
from normsurgery.surgery.recognition.description import (
    INSTANCE_NORMS,
    Describe,
    NormSpec,
    Prepared,
    fits_shape,
    fixed_dims,
    memory_order,
    prepare,
)
from normsurgery.surgery.recognition.probe import (
    ROUGHLY,
    TOLERANCE,
    Probe,
    agree,
    copy_with,
    input_shapes,
    reference,
)
from normsurgery.surgery.recognition.sandbox import Reads, Refusal

WITH_A_MEAN = 1e-3  # of the largest value, in fp32; real input may have a mean that cancels most digits
MOST_ELEMENTS = 1 << 20  # of a GroupNorm's sample, so that the comparison needs little memory
CHANGED = "it, or something that it reads, was changed after surgery; apply surgery again"
_OTHER_ARGUMENTS = "it is called with arguments that the probe did not try; leave them out if they do nothing"
_OTHER_SHAPE = "its class was not confirmed for input of this shape; reshape the input"
_OTHER_DTYPE = "no kernel takes the dtype of its input or weight; use bfloat16, float16 or float32"
_IN_CAPTURE = "its class was first called while a CUDA graph was captured; run one step before the capture"
_DIFFERS = "its output differs from a norm's on its real input"


class ConfirmedCall(KnownCall):
    order: tuple[int, ...]  # of the output's dimensions in memory
    takes_tensors_as_they_are = False  # so that `call` is all that `prepare` would add


def confirmed_call(
    norm: Any, x: Tensor, dtype: torch.dtype, others: Sequence[object] | None, term: Tensor | None = None
) -> tuple[ConfirmedCall, NormSpec] | str:
    """Confirm a call on `x` in that dtype, with those further arguments, or say why the class's own code has to run.

    `term` is still to be added to `x`.
    """
    found, options = norm.low_precision_recognition, norm.low_precision
    if not found.reads.hold_for(norm):
        return CHANGED
    spec = found.describe(norm)
    bias = spec.bias if isinstance(spec.bias, Tensor) else None
    keep = None
    if others is not None and not torch.compiler.is_dynamo_compiling():
        name, record = FUNCTION_NAMES[spec.kind], options.record
        code = type(norm).forward, getattr(functional, name), getattr(torch, name)
        key = dtype, spec[:2], spec[4:], norm.training, code, record.own_code_reason
        known, keep = kept.find(record.calls, key, x, spec.weight, bias, term, *others)
        if known is not None:
            return known, spec
    known = _confirmed(norm, spec, x, dtype, others)
    if isinstance(known, str):
        return known
    if keep is not None and isinstance(spec.eps, int | float | None):
        known.call, rows, parameters, _ = prepare(spec, x, known.order)
        known.takes_tensors_as_they_are = all(map(operator.is_, (rows, *parameters), (x, spec.weight, bias)))
        known.be_kept(keep)
    return known, spec


def prepared(known: ConfirmedCall, spec: NormSpec, x: Tensor) -> Prepared:
    if known.takes_tensors_as_they_are:
        return (
            known.call,
            x,
            Parameters(spec.weight, spec.bias if isinstance(spec.bias, Tensor) else None),
            None,
        )
    return prepare(spec, x, known.order)


def _confirmed(
    norm: Any, spec: NormSpec, x: Tensor, dtype: torch.dtype, others: Sequence[object] | None
) -> ConfirmedCall | str:
    found, is_compiling = norm.low_precision_recognition, torch.compiler.is_compiling()
    if is_function_patched(spec.kind):
        return FUNCTION_IS_PATCHED
    if others is None or len(others) > (spec.gate_activation is not None):
        return _OTHER_ARGUMENTS
    gate = others[0] if others else None
    if gate is not None and not (
        isinstance(gate, Tensor) and gate.shape == x.shape and gate.device == x.device
    ):
        return _OTHER_ARGUMENTS
    if x.is_nested or x.layout != torch.strided or not _has_confirmed_shape(norm, spec, x):
        return _OTHER_SHAPE
    dtypes = tuple([t.dtype if isinstance(t, Tensor) else None for t in (spec.weight, spec.bias, gate)])
    kind_of_call = dtype, dtypes, x.device, memory_order(x), norm.training
    if is_compiling:
        answer = _on_random_input(found.get_probe, found.describe, *kind_of_call)
    else:
        answer = _on_real_input(norm, spec, x, gate, kind_of_call)
    if isinstance(answer, str):
        return answer
    keeps_own = norm.low_precision.output_dtype == "auto" or found.has_own_dtype or spec.casts_back
    stock = Stock(answer[0], answer[1]) if keeps_own or autocast_dtype(x) is None else None
    known = ConfirmedCall(stock, x)
    known.order = (*answer[2],)  # Dynamo 2.7 cannot compare the constant itself
    return known


def _has_confirmed_shape(norm: nn.Module, spec: NormSpec, x: Tensor) -> bool:
    """torch's InstanceNorm has its own answer to other channel counts, and to a single position."""
    if isinstance(norm, INSTANCE_NORMS) and (
        x.dim() < 3 or x.shape[1] != norm.num_features or math.prod(x.shape[2:]) < 2
    ):
        return False
    return fits_shape(spec, x.shape)


def _on_real_input(norm: Any, spec: NormSpec, x: Tensor, gate: Tensor | None, kind_of_call: tuple) -> Any:
    record, shape, fixed = norm.low_precision.record, x.shape, fixed_dims(spec, x.dim())
    normalised = shape[1:] if spec.kind == "groupnorm" else shape[fixed[0] : fixed[-1] + 1]
    # Dimensions of size 1 hide a layout.
    key = (*kind_of_call, normalised, autocast_dtype(x), 1 in shape and tuple([size == 1 for size in shape]))
    if record.own_code_reason or key in record.stock_outputs:
        return record.own_code_reason or record.stock_outputs[key]
    if settings.is_capturing(x.device):
        return _IN_CAPTURE
    found, is_carrier = norm.low_precision_recognition, may_carry_metadata(x)
    is_plain = all(
        type(t) in (Tensor, torch.nn.Parameter, _compat.FakeTensor)
        for t in (spec.weight, gate)
        if t is not None
    )
    has_own_values = is_plain and (is_carrier or type(x) in (Tensor, torch.nn.Parameter, _compat.FakeTensor))
    if not has_own_values or not x.numel() or _compat.is_transforming():
        return _on_random_input(found.get_probe, found.describe, *kind_of_call)
    with quietly():
        part = Inputs(_part(bare(x) if is_carrier else x, spec).to(kind_of_call[0]), gate=_part(gate, spec))
        answer = _compared(found.get_probe(), found.describe, copy_with(norm, Tensor.clone, spec.then), part)
    if isinstance(answer, str) and answer not in (_OTHER_SHAPE, _OTHER_DTYPE):
        record.own_code_reason = answer
        warn_once(f"{type(norm).__qualname__} runs its own forward from now on, because {answer}.")
    return record.stock_outputs.setdefault(key, answer)


def _part(tensor: Tensor | None, spec: NormSpec) -> Any:
    """Return a few of its rows, or the start of one sample, in the same layout."""
    if tensor is None:
        return None
    fixed = fixed_dims(spec, tensor.dim())
    if spec.kind != "groupnorm":
        return tensor[tuple(slice(None if dim in fixed else 4) for dim in range(tensor.dim()))].clone()
    sample = tensor[: 2 if tensor.numel() <= MOST_ELEMENTS else 1]
    for dim in range(2, tensor.dim()):
        length = max(2, sample.shape[dim] * MOST_ELEMENTS // sample.numel())
        sample = sample.narrow(dim, 0, min(length, sample.shape[dim]))
    return sample.clone()


@_compat.constant_while_compiling
def _on_random_input(
    get_probe: Callable[[], Probe],
    describe: Describe,
    dtype: torch.dtype,
    dtypes: tuple,
    device: torch.device,
    order: tuple[int, ...],
    training: bool,
) -> Any:
    probe = get_probe()
    spec, rank = describe(probe.module), len(order)
    shape = next((each for each in input_shapes(probe.module, spec) if len(each) == rank), None)
    if shape is None:
        return _OTHER_SHAPE
    with quietly():
        by_tensor = {id(spec.weight): dtypes[0], id(spec.bias): dtypes[1]}
        module = copy_with(probe.module, lambda t: t.to(device, by_tensor.get(id(t)), copy=True), spec.then)
        random = probe.inputs(spec, shape)
        x = torch.empty_permuted(shape, order, dtype=dtype, device=device).copy_(random.x)
        gate = None if dtypes[2] is None else random.gate.to(device, dtypes[2])
        return _compared(probe, describe, module.train(training), Inputs(x, gate=gate))


def _compared(first: Probe, describe: Describe, module: nn.Module, inputs: Inputs) -> Any:
    """Return the class's output dtype, whether it drops a GroupNorm's layout, and its order; or else a reason."""
    spec, x = describe(module), inputs.x
    dtypes = {t.dtype for t in (x, inputs.gate, spec.weight, spec.bias) if isinstance(t, Tensor)}
    if not dtypes <= set(DTYPES) or (torch.float64 in dtypes and (len(dtypes) > 1 or first.has_own_dtype)):
        return _OTHER_DTYPE
    reads = Reads()
    reads.others, reads.functions = first.reads.others, first.reads.functions  # which may grow
    probe = Probe(module, first.is_strict, spec.gate_activation is not None, reads)
    try:
        own, ours = probe.own(inputs), reference(spec, inputs)
    except Refusal as refusal:
        return str(refusal)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return _OTHER_SHAPE
    is_16_bit = autocast_dtype(x) is not None or min(dtype.itemsize for dtype in dtypes) == 2
    has_values = not (isinstance(ours, _compat.FakeTensor) or ours.is_meta) and settings.checks_results()
    if problem := probe.watch.problem or (first.is_strict and _other_path(first, probe, describe)):
        return problem
    tolerance = ROUGHLY if is_16_bit else TOLERANCE if spec.kind == "rmsnorm" else WITH_A_MEAN
    if not isinstance(own, Tensor) or (has_values and not agree(own, ours, tolerance)):
        return _DIFFERS
    drops_layout = spec.kind == "groupnorm" and own.is_contiguous() and is_channels_last(x)
    return own.dtype, drops_layout, memory_order(own)


def _other_path(first: Probe, probe: Probe, describe: Describe) -> str:
    """A value that happens not to matter for this input may matter for the next."""
    known = {*first.reads.attributes, *first.reads.tensors, *first.reads.methods, *first.followed}
    if new := {*probe.reads.attributes, *probe.reads.tensors, *probe.reads.methods} - known:
        return f"it reads self.{min(new)} for some inputs only"
    if probe.watch.constants - first.constants - {describe(probe.module).eps}:
        return "it computes with other constants for its real input"
    return ""
