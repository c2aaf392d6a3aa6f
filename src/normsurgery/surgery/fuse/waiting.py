"""Values that have not been computed yet. Each method of a waiting norm takes a step over if it can."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from normsurgery import modules
from normsurgery._compat import FakeTensor, has_hooks_or_wrapper, is_tracing, version_if_known, version_of
from normsurgery.core import kept, routes
from normsurgery.core.arguments import channels_of, refusal
from normsurgery.core.modulation import by_sample
from normsurgery.core.subclasses import may_carry_metadata
from normsurgery.modules import LowPrecision
from normsurgery.outputs.readers import AS_STOCK, OutputForm
from normsurgery.patches import FUNCTION_IS_PATCHED, is_forward_of, is_function_patched
from normsurgery.spec import Call, Inputs, Parameters, is_per_element
from normsurgery.steady import KnownCall
from normsurgery.surgery.activations import warn_of_hooks
from normsurgery.surgery.fuse.readers import form_at
from normsurgery.surgery.recognition.description import NormSpec, needs_laying_out
from normsurgery.surgery.recognition.real_call import ConfirmedCall, confirmed_call, prepared
from normsurgery.surgery.swap import adapted
from normsurgery.surgery.swap.called import CalledNorm

_TYPES = (Tensor, nn.Parameter, FakeTensor)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NO_KERNEL = "no kernel takes its arguments; pass plain tensors of bfloat16, float16 or float32"


def is_fusible_tensor(value: Any) -> TypeGuard[Tensor]:
    return (
        type(value) in _TYPES
        and value.dtype in _DTYPES
        and value.layout == torch.strided
        and not value.is_nested
    )


def _is_fusible(x: Any) -> bool:
    """A norm's input may also be of a subclass that dispatch knows."""
    return is_fusible_tensor(x) or ((routes.is_dtensor(x) or may_carry_metadata(x)) and x.dtype in _DTYPES)


class Waiting:
    """It drops its tensors once it has a value, so that nothing lives longer than it would unfused."""

    value: Any = None
    other: Any = None  # the second term of a sum
    place: Any = None  # in the code, from which a norm's readers are found
    root: Any = None

    def __init__(self, x: Tensor, dtype: torch.dtype | None) -> None:
        self.x: Any = x
        self.dtype, self.version = dtype, version_if_known(x)

    def result(self) -> Tensor:
        if self.value is None:
            is_known = self.version is not None and not torch.compiler.is_dynamo_compiling()
            if is_known and version_of(self.x) != self.version:
                raise RuntimeError(
                    "a property or an operator changed a norm's input in place, between the norm and a step that is "
                    "fused with it. Move that change, or set fuse_activation=False."
                )
            self.value, self.x, self.other = self.compute(), None, None
        return self.value

    def settle(self, value: Tensor) -> None:
        self.value, self.x, self.other = value, None, None

    def compute(self) -> Tensor:
        raise NotImplementedError

    def form(self, norm: LowPrecision, known: KnownCall) -> OutputForm:
        if self.place is None or not known.has_choice or torch.compiler.is_compiling():
            return AS_STOCK
        is_channels_last = known.stock is not None and known.stock.drops_layout
        return form_at(self.place, self.root, norm.low_precision.record, known.narrow, is_channels_last)


class Sum(Waiting):
    is_shared = False  # with a variable that other code reads too
    is_reversed = False  # the model wrote `other` first, which can decide the result's layout
    broadcasts = False  # `other` has one value for each channel

    def compute(self) -> Tensor:
        return self.other + self.x if self.is_reversed else self.x + self.other


class Widened(Waiting):
    def compute(self) -> Tensor:
        return self.x.float()


def start_sum(left: Any, right: Any) -> Sum | None:
    are_plain = is_fusible_tensor(left) and is_fusible_tensor(right)
    if not are_plain or left.device != right.device:
        return None
    left_shape, right_shape = left.shape, right.shape
    broadcasts = left_shape != right_shape
    is_reversed = broadcasts and not _is_by_channel(right_shape, left_shape)
    if is_reversed and not _is_by_channel(left_shape, right_shape):
        return None
    x, other = (right, left) if is_reversed else (left, right)
    total = Sum(x, x.dtype if x.dtype is other.dtype else torch.float32)
    total.other, total.is_reversed, total.broadcasts = other, is_reversed, broadcasts
    return total


def _is_by_channel(shape: torch.Size, of_input: torch.Size) -> bool:
    """Whether it has one value for each of the input's channels, and perhaps each sample, as a time embedding has."""
    if not len(shape) == len(of_input) > 2:
        return False
    channels = of_input[1], *[1] * (len(shape) - 2)
    return shape == (of_input[0], *channels) or shape == (1, *channels)


def start_widening(x: Any, dtype: object = torch.float32) -> Widened | None:
    is_widened = dtype is torch.float32 and is_fusible_tensor(x) and x.dtype is not torch.float32
    return Widened(x, torch.float32) if is_widened else None


class WaitingNorm(Waiting):
    order = 0  # of the last step that it took
    total: Any = None  # the `Sum` that it normalises
    added: Tensor | None = None  # to a GroupNorm's input, in a sum that nothing else reads
    scale: Any = None
    shift: Tensor | None = None
    activation: str | None = None
    negative_slope: float = 0.01
    scale_offset = was_narrowed = is_contiguous = False

    def __init__(
        self,
        norm: Any,
        known: Any,
        call: Call,
        x: Tensor,
        parameters: Parameters,
        dims: tuple[int, ...] | None = None,
    ) -> None:
        """Without `known.stock`, the output has the autocast dtype until a step changes that."""
        self.x, self.version = x, version_if_known(x)
        self.dtype = None if known.stock is None else known.stock.dtype
        self.norm, self.known, self.call, self.dims = norm, known, call, dims
        self.parameters: Any = parameters
        if known.channels is None:
            are_plain = all([tensor is None or type(tensor) in _TYPES for tensor in [x, *parameters]])
            # Without kernels it goes to torch's own norm or to the sharded stages, with nothing but an activation.
            known.has_kernels = are_plain and refusal(call, x, parameters) is None
            known.channels = channels_of(call, x.shape)  # raises here, at the norm's own line

    def compute(self) -> Tensor:
        x, residual, has_others = self.x, None, self.scale is not None
        if self.total is not None and self.total.value is None:
            residual = self.total.other
        elif self.total is not None:  # other code has needed the sum already
            x, has_others = self.total.value, True
        inputs = Inputs(x, residual, self.scale, self.shift, None, self.added)
        steps = self.activation, self.negative_slope, self.scale_offset, self.dtype
        form = self.form(self.norm, self.known) if self.known.has_choice else AS_STOCK
        y, total = self.known.run(
            steps, form, self.call, inputs, self.parameters, self.norm.low_precision, has_others
        )
        if residual is not None:
            self.total.settle(total)
        self.total = self.added = self.scale = self.shift = self.parameters = None
        y = y if self.dims is None else y.permute(self.dims)
        return y.contiguous() if self.is_contiguous else y

    def activate(self, name: str) -> bool:
        self.activation = name
        return True

    def multiply(self, value: object) -> bool:
        self._has_scale_for_every_element = self._takes_every_element(value)
        self.scale = value if self._has_scale_for_every_element else self._modulation(value)
        return self.scale is not None

    def multiply_by_one_plus(self, value: object) -> bool:
        self.scale_offset = self.multiply(value)
        return self.scale_offset

    def add(self, value: object) -> bool:
        if self._has_scale_for_every_element:
            self.shift = value if self._takes_every_element(value) else None
        else:
            self.shift = self._modulation(value)
        return self.shift is not None

    def multiply_and_add(self, gain: object, shift: object) -> bool:
        """It takes both steps, or neither."""
        dtype = self.dtype
        if not (self.multiply(gain) and self.add(shift)):
            self.scale, self.dtype = None, dtype
        return self.scale is not None

    def cast(
        self, target: object = None, /, *others: object, dtype: object = None, **keywords: object
    ) -> bool:
        """Take over a cast that has the arguments of `Tensor.to`."""
        if others or keywords or (target is not None and dtype is not None) or not self.known.has_kernels:
            return False
        if is_fusible_tensor(target) and target.device == self.x.device:
            target = target.dtype
        dtype = dtype if target is None else target
        narrows = dtype is not self._dtype() and dtype is not torch.float32
        if not isinstance(dtype, torch.dtype) or dtype not in _DTYPES or not self._become(dtype):
            return False
        self.was_narrowed = self.was_narrowed or narrows
        return True

    def make_contiguous(self) -> bool:
        self.is_contiguous = True
        return True

    def permute(self, *dims: object, **keywords: object) -> bool:
        order = self._dims(dims[0] if len(dims) == 1 and isinstance(dims[0], (tuple, list)) else dims)
        if keywords or order is None or sorted(order) != list(range(self.x.dim())):
            return False
        self.dims = tuple(order if self.dims is None else [self.dims[dim] for dim in order])
        return True

    def transpose(self, first: object, second: object) -> bool:
        pair, order = self._dims((first, second)), list(range(self.x.dim()))
        if pair is not None:
            order[pair[0]], order[pair[1]] = pair[1], pair[0]
        return pair is not None and self.permute(order)

    def move_dim(self, source: object, destination: object) -> bool:
        pair, order = self._dims((source, destination)), list(range(self.x.dim()))
        if pair is not None:
            order.insert(pair[1], order.pop(pair[0]))
        return pair is not None and self.permute(order)

    def _dims(self, given: Any) -> list[int] | None:
        """Counted from the front. None unless they are valid, and the output's layout is still open."""
        rank = self.x.dim()
        are_valid = all([type(dim) is int and -rank <= dim < rank for dim in given])
        return [dim % rank for dim in given] if are_valid and not self.is_contiguous else None

    def _takes_every_element(self, value: object) -> TypeGuard[Tensor]:
        """A compiler fuses such a scale or shift by itself."""
        x, is_over_rows = (
            self.x,
            self.dims is None and not self.call.channels_first and self.known.has_kernels,
        )
        if torch.compiler.is_compiling() or not (is_over_rows and is_fusible_tensor(value)):
            return False
        # The product would take the layout of a permuted operand.
        fits = value.shape == x.shape and value.device == x.device and is_per_element(value, self.call, x)
        return fits and _is_in_order(value) and self._become(torch.promote_types(self._dtype(), value.dtype))

    def _modulation(self, value: object) -> Tensor | None:
        x = self.x
        if not self.known.has_kernels or not is_fusible_tensor(value) or value.device != x.device:
            return None
        if not 0 < value.dim() <= x.dim() or value.numel() > x.numel():
            return None
        # Where each sample is one row or one position, a value for each sample has the input's size.
        if value.numel() == x.numel() and (
            torch.compiler.is_compiling() or not _is_in_order(value) or not x.is_contiguous()
        ):
            return None
        if self.dims is not None:
            order = [self.dims.index(dim) for dim in range(x.dim())]
            value = value[(None,) * (x.dim() - value.dim())].permute(order)
        compact = by_sample(value, self.call, x.shape, self.known.channels)
        is_taken = compact is not None and self._become(torch.promote_types(self._dtype(), value.dtype))
        return compact if is_taken else None

    def _dtype(self) -> torch.dtype:
        in_dtype = self.x.dtype if self.total is None else self.total.dtype
        return self.dtype or self.known.narrow or in_dtype

    def _become(self, dtype: torch.dtype) -> bool:
        """A model that rounds to 16 bits and then widens again gets that rounding."""
        if self.was_narrowed and dtype is not self.dtype:
            return False
        self.dtype = dtype
        return True


class WholeNorm(Waiting):
    """A norm that takes no step. It waits only to learn who reads it."""

    def __init__(self, norm: Any, confirmed: tuple[ConfirmedCall, NormSpec], x: Tensor, gate: Any) -> None:
        super().__init__(x, None)
        self.norm, self.confirmed, self.other = norm, confirmed, gate

    def compute(self) -> Tensor:
        inputs = Inputs(self.x, gate=self.other)
        return adapted.run_confirmed(
            *self.confirmed, self.form(self.norm, self.confirmed[0]), inputs, self.norm.low_precision
        )


def _is_in_order(x: Tensor) -> bool:
    """Return whether it is contiguous, or a slice of something that is."""
    strides = [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
    return all(strides[index] >= strides[index + 1] > 0 for index in range(len(strides) - 1))


def why_unfusible(spec: NormSpec) -> str:
    if spec.gate_activation is not None or (spec.kind != "groupnorm" and spec.num_groups > 1):
        return "its kernel has a gate or groups already"
    return "other modules come between" if spec.then else ""


def obstacle(norm: Any) -> str:
    """Return why this taken norm has to be called as a module right now, or nothing."""
    if has_hooks_or_wrapper(norm):
        return "it has hooks or is wrapped"
    if is_function_patched(adapted.kind_of_taken(norm)):
        return FUNCTION_IS_PATCHED.partition(";")[0]
    if isinstance(norm, CalledNorm):
        return ""
    if isinstance(norm, adapted.Adapted):
        is_ours = type(norm).forward is norm.low_precision_forward[0]
    else:
        ours = modules.SWAPS[norm.low_precision_stock]
        is_ours = is_forward_of(type(norm).forward, ours) and not modules.is_patched(norm)
    return "" if is_ours else "its class has a forward of its own"


def start_norm(norm: Any, source: Any, others: Any = ()) -> Waiting | None:
    """Return the call `norm(source, *others)`, not yet run, or None if it has to run as it is."""
    x, dtype, before = (source, None, None) if type(source) is Tensor else _input_of(source)
    if x is None or has_hooks_or_wrapper(norm):
        warn_of_hooks(norm)
        return None
    term = None if before is None else before.other
    if isinstance(norm, adapted.Adapted):
        waiting = _start_adapted(norm, x, dtype or x.dtype, others, term)
    else:
        known, parameters = modules.known_call(norm, x, dtype, term)
        if others or isinstance(known, str) or (known.channels is None and not _may_wait(norm, x)):
            return None
        waiting = WaitingNorm(norm, known, known.call, x, parameters)
    if (
        waiting is None
        or before is None
        or (isinstance(waiting, WaitingNorm) and _takes_step_before(waiting, before))
    ):
        return waiting
    return start_norm(norm, before.result(), others)


def _start_adapted(
    norm: Any, x: Tensor, dtype: torch.dtype, others: Any, term: Tensor | None
) -> Waiting | None:
    if (type(x) is not Tensor or is_tracing()) and (routes.is_dtensor(x) or routes.is_exporting(x)):
        return None
    confirmed = confirmed_call(norm, x, dtype, others, term)
    if isinstance(confirmed, str):
        return None
    known, spec = confirmed
    if known.channels is None:
        if not _may_wait(norm, x) or any([has_hooks_or_wrapper(module) for module in spec.then]):
            return None
        if why_unfusible(spec) or needs_laying_out(spec, known.order):
            return WholeNorm(norm, confirmed, x, others[0] if others else None)
    return WaitingNorm(norm, known, *prepared(known, spec, x))


def _may_wait(norm: Any, x: Tensor) -> bool:
    """The first call of each kind asks this."""
    return _is_fusible(x) and not obstacle(norm)


def start_called_norm(
    norm: CalledNorm, source: object, call: Call, parameters: Parameters
) -> WaitingNorm | None:
    """Act as `start_norm`, for a call of torch's function."""
    x, dtype, before = _input_of(source)
    options, is_patched = norm.low_precision, is_function_patched(call.kind)
    if x is None or is_patched or refusal(call, x, parameters) is not None:
        routes.note_fallback(
            options, FUNCTION_IS_PATCHED if is_patched else _NO_KERNEL, [source, *parameters]
        )
        return None
    known = keep = None
    if not torch.compiler.is_dynamo_compiling():
        term = None if before is None else before.other
        known, keep = kept.find(options.record.calls, (dtype, call), x, *parameters, term)
    waiting = WaitingNorm(
        norm, known or modules.new_call(keep, call, x, dtype, parameters, options), call, x, parameters
    )
    if before is None or _takes_step_before(waiting, before):
        return waiting
    return start_called_norm(norm, before.result(), call, parameters)


def _input_of(source: Any) -> tuple[Any, Any, Waiting | None]:
    """Return the tensor that a norm is to read, and for a step that is still to run, its dtype and that step."""
    if type(source) in (Sum, Widened) and source.value is None:
        return source.x, source.dtype, source
    x = source.result() if isinstance(source, Waiting) else source
    return x if _is_fusible(x) else None, None, None


def _takes_step_before(waiting: WaitingNorm, before: Any) -> bool:
    x = before.x
    if not waiting.norm.low_precision.fuse_activation:
        return False
    is_sum, is_grouped = type(before) is Sum and waiting.x is x, waiting.call.kind == "groupnorm"
    if is_sum and not is_grouped and not before.broadcasts:
        waiting.total, waiting.version = before, before.version
    elif is_sum and is_grouped and _may_be_added(before) and waiting.known.has_kernels:
        added = before.other
        waiting.added = added if added.shape[0] == x.shape[0] else added.expand(x.shape[0], *added.shape[1:])
        before.settle(x)  # a placeholder that nothing reads, so that `flush` does not compute the sum
    elif type(before) is Widened and waiting.known.has_kernels:
        before.settle(x)  # likewise, for the widened input
        waiting.dtype = waiting.dtype or waiting.known.narrow or torch.float32
    else:
        return False
    return True


def _may_be_added(total: Any) -> bool:
    """Return whether a GroupNorm may add its smaller term, which has a value for each channel, as it reads."""
    return total.broadcasts and not total.is_shared and total.dtype is total.x.dtype
