"""Values that have not been computed yet. Each method of a waiting norm takes a step over if it can."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from normsurgery import modules
from normsurgery._compat import FakeTensor, version_if_known
from normsurgery.core import routes
from normsurgery.core.arguments import autocast_dtype, channels_of, refusal
from normsurgery.core.changed_inputs import may_be_changed
from normsurgery.core.modulation import by_sample
from normsurgery.core.record import record_of
from normsurgery.core.subclasses import may_carry_metadata
from normsurgery.dispatch import dispatch
from normsurgery.modules import LowPrecision
from normsurgery.outputs import dispatch_like_stock
from normsurgery.outputs.readers import AS_STOCK, OutputForm
from normsurgery.outputs.stock import Stock
from normsurgery.patches import INTERCEPTED, is_forward_of, is_intercepted
from normsurgery.spec import Call, Inputs, Parameters, is_per_element, replace_fields
from normsurgery.surgery.activations import is_observed, warn_of_hooks
from normsurgery.surgery.fuse.readers import form_at
from normsurgery.surgery.recognition.description import NormSpec, needs_laying_out, prepare
from normsurgery.surgery.recognition.real_call import confirmed_call
from normsurgery.surgery.swap import adapted
from normsurgery.surgery.swap.called import CalledNorm

_TYPES = (Tensor, nn.Parameter, FakeTensor)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NO_KERNEL = "no kernel takes its arguments; pass plain tensors of bfloat16, float16 or float32"


def is_fusible_tensor(value: Any) -> TypeGuard[Tensor]:
    is_plain = type(value) in _TYPES and value.layout == torch.strided and not value.is_nested
    return is_plain and value.dtype in _DTYPES


def _is_fusible_subclass(value: Any) -> bool:
    return (routes.is_dtensor(value) or may_carry_metadata(value)) and value.dtype in _DTYPES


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
            if self.version is not None and version_if_known(self.x) not in (self.version, None):
                raise RuntimeError(
                    "a property or an operator changed a norm's input in place, between the norm and a step that is "
                    "fused with it. Move that change, or set fuse_activation=False."
                )
            self.settle(self.compute())
        return self.value

    def settle(self, value: Tensor) -> None:
        self.value, self.x, self.other = value, None, None

    def compute(self) -> Tensor:
        raise NotImplementedError

    def form(self, norm: LowPrecision) -> OutputForm:
        if self.place is None or torch.compiler.is_compiling():
            return AS_STOCK
        return form_at(self.place, self.root, record_of(norm.low_precision), autocast_dtype(self.x))


class Sum(Waiting):
    is_shared = False  # with a variable that other code reads too
    is_reversed = False  # the model wrote `other` first, which can decide the result's layout

    def compute(self) -> Tensor:
        return self.other + self.x if self.is_reversed else self.x + self.other


class Widened(Waiting):
    def compute(self) -> Tensor:
        return self.x.float()


def start_sum(left: Any, right: Any) -> Sum | None:
    are_plain = is_fusible_tensor(left) and is_fusible_tensor(right)
    if not are_plain or left.device != right.device:
        return None
    is_reversed = not (left.shape == right.shape or _is_by_channel(right, left))
    if is_reversed and not _is_by_channel(left, right):
        return None
    x, other = (right, left) if is_reversed else (left, right)
    total = Sum(x, x.dtype if x.dtype is other.dtype else torch.float32)
    total.other, total.is_reversed = other, is_reversed
    return total


def _is_by_channel(value: Tensor, x: Tensor) -> bool:
    """Whether it has one value for each of the channels of `x`, and perhaps each sample, as a time embedding has."""
    if not value.dim() == x.dim() > 2:
        return False
    channels = x.shape[1], *[1] * (x.dim() - 2)
    return value.shape[1:] == channels and (value.shape[0] == x.shape[0] or value.shape[0] == 1)


def start_widening(x: Any, dtype: object = torch.float32) -> Widened | None:
    is_widened = dtype is torch.float32 and is_fusible_tensor(x) and x.dtype is not torch.float32
    return Widened(x, torch.float32) if is_widened else None


class WaitingNorm(Waiting):
    order = 0  # of the last step that it took
    total: Any = None  # the `Sum` that it normalises
    added: Tensor | None = None  # to a GroupNorm's input, in a sum that nothing else reads
    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: str | None = None
    negative_slope: float = 0.01
    scale_offset = was_narrowed = is_contiguous = False

    def __init__(
        self,
        norm: Any,
        stock: Stock | None,
        call: Call,
        x: Tensor,
        parameters: Parameters,
        dims: tuple[int, ...] | None = None,
    ) -> None:
        """Without `stock`, the output has the autocast dtype until a step changes that."""
        super().__init__(x, None if stock is None else stock.dtype)
        self.norm, self.stock, self.call, self.dims = norm, stock, call, dims
        self.parameters: Any = parameters
        self.channels = channels_of(call, x.shape)  # raises here, at the norm's own line

    def compute(self) -> Tensor:
        x, residual = self.x, None
        if self.total is not None:
            x, residual = (x, self.total.other) if self.total.value is None else (self.total.value, None)
        call = replace_fields(
            self.call,
            activation=self.activation,
            negative_slope=self.negative_slope,
            scale_offset=self.scale_offset,
            out_dtype=self.dtype if self.stock is None else None,
        )
        inputs, options = (
            Inputs(x, residual, self.scale, self.shift, None, self.added),
            self.norm.low_precision,
        )
        if self.added is not None and not torch.compiler.is_compiling():
            # Stock keeps the sum, so the model is free to change its terms afterwards.
            record = record_of(options)
            call, record.has_added = call._replace(copies_input=may_be_changed(record)), True
        if self.stock is None:
            y, total = dispatch(call, inputs, self.parameters, options)
        else:
            stock = Stock(
                self._dtype(), self.stock.drops_layout, self.stock.keeps_input and self.scale is None
            )
            y, total = dispatch_like_stock(
                stock, self.form(self.norm), call, inputs, self.parameters, options
            )
        if residual is not None:
            self.total.settle(total)
        self.total = self.added = self.scale = self.shift = self.parameters = None
        y = y if self.dims is None else y.permute(self.dims)
        return y.contiguous() if self.is_contiguous else y

    def activate(self, name: str, negative_slope: float = 0.01) -> bool:
        self.activation, self.negative_slope = name, negative_slope
        return True

    def multiply(self, value: object) -> bool:
        self.scale = value if self._takes_every_element(value) else self._modulation(value)
        return self.scale is not None

    def multiply_by_one_plus(self, value: object) -> bool:
        """With a value for every element, that sum would be as large as the input."""
        if self._takes_every_element(value):
            self.scale, self.scale_offset = value, True
            return True
        return is_fusible_tensor(value) and value.numel() < self.x.numel() and self.multiply(1 + value)

    def add(self, value: object) -> bool:
        if is_per_element(self.scale, self.call):
            self.shift = value if self._takes_every_element(value) else None
        elif (shift := self._modulation(value)) is not None:
            # A copy, because a stock sum saves nothing, and so the model is free to change its tensor afterwards.
            self.shift = shift.clone(memory_format=torch.contiguous_format)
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
        if others or keywords or (target is not None and dtype is not None) or not self.has_kernels():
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
        x, is_over_rows = self.x, self.dims is None and not self.call.channels_first and self.has_kernels()
        if torch.compiler.is_compiling() or not (is_over_rows and is_fusible_tensor(value)):
            return False
        # The product would take the layout of a permuted operand.
        fits = value.shape == x.shape and value.device == x.device and is_per_element(value, self.call)
        return fits and _is_in_order(value) and self._become(torch.promote_types(self._dtype(), value.dtype))

    def _modulation(self, value: object) -> Tensor | None:
        x = self.x
        if not self.has_kernels() or not is_fusible_tensor(value) or value.device != x.device:
            return None
        if not 0 < value.dim() <= x.dim() or value.numel() >= x.numel():
            return None
        if self.dims is not None:
            order = [self.dims.index(dim) for dim in range(x.dim())]
            value = value[(None,) * (x.dim() - value.dim())].permute(order)
        compact = by_sample(value, self.call, x.shape, self.channels)
        is_taken = compact is not None and self._become(torch.promote_types(self._dtype(), value.dtype))
        return compact if is_taken else None

    def has_kernels(self) -> bool:
        """Otherwise it goes to torch's own norm or to the sharded kernels, with nothing but an activation."""
        are_plain = all([tensor is None or type(tensor) in _TYPES for tensor in [self.x, *self.parameters]])
        return are_plain and refusal(self.call, self.x, self.parameters) is None

    def _dtype(self) -> torch.dtype:
        in_dtype = self.x.dtype if self.total is None else self.total.dtype
        return self.dtype or autocast_dtype(self.x) or in_dtype

    def _become(self, dtype: torch.dtype) -> bool:
        """A model that rounds to 16 bits and then widens again gets that rounding."""
        if self.was_narrowed and dtype is not self.dtype:
            return False
        self.dtype = dtype
        return True


class WholeNorm(Waiting):
    """A norm that takes no step. It waits only to learn who reads it."""

    def __init__(self, norm: Any, confirmed: Any, x: Tensor, gate: Any) -> None:
        super().__init__(x, None)
        self.norm, self.confirmed, self.other = norm, confirmed, gate

    def compute(self) -> Tensor:
        inputs = Inputs(self.x, gate=self.other)
        return adapted.run_confirmed(self.confirmed, self.form(self.norm), inputs, self.norm.low_precision)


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
    if is_observed(norm):
        return "it has hooks or is wrapped"
    if is_intercepted(adapted.kind_of_taken(norm)):
        return INTERCEPTED.partition(";")[0]
    if isinstance(norm, CalledNorm):
        return ""
    if isinstance(norm, adapted.Adapted):
        is_ours = type(norm).forward is norm.low_precision_forward[0]
    else:
        ours = modules.SWAPS[norm.low_precision_stock]
        is_ours = is_forward_of(type(norm).forward, ours) and not modules.is_patched(norm)
    return "" if is_ours else "its class has a forward of its own"


def start_norm(norm: Any, source: object, others: Any = ()) -> Waiting | None:
    """Return the call `norm(source, *others)`, not yet run, or None if it has to run as it is."""
    x, dtype, before = _input_of(source)
    if x is None or obstacle(norm):
        warn_of_hooks(norm)
        return None
    waiting: Any
    if not isinstance(norm, adapted.Adapted):
        if others:
            return None
        waiting = _as_torchs_norm(norm, x, dtype, *modules.call_of(norm))
    else:
        may_wait = not (routes.is_dtensor(x) or routes.is_exporting(x))
        confirmed = confirmed_call(norm, x, dtype, others) if may_wait else ""
        if isinstance(confirmed, str):
            return None
        if why_unfusible(confirmed.spec) or needs_laying_out(confirmed.spec, confirmed.order):
            if before is not None:
                return start_norm(norm, before.result(), others)
            is_hooked = any([is_observed(module) for module in confirmed.spec.then])
            return None if is_hooked else WholeNorm(norm, confirmed, x, others[0] if others else None)
        waiting = WaitingNorm(norm, confirmed.stock, *prepare(confirmed.spec, x, confirmed.order))
    return (
        waiting
        if before is None or _takes_step_before(waiting, before)
        else start_norm(norm, before.result())
    )


def start_called_norm(
    norm: CalledNorm, source: object, call: Call, parameters: Parameters
) -> WaitingNorm | None:
    """Act as `start_norm`, for a call of torch's function."""
    x, dtype, before = _input_of(source)
    if x is None or is_intercepted(call.kind) or refusal(call, x, parameters) is not None:
        reason = INTERCEPTED if is_intercepted(call.kind) else _NO_KERNEL
        routes.note_fallback(norm.low_precision, reason, [source, *parameters])
        return None
    waiting = _as_torchs_norm(norm, x, dtype, call, parameters)
    if before is None or _takes_step_before(waiting, before):
        return waiting
    return start_called_norm(norm, before.result(), call, parameters)


def _input_of(source: Any) -> tuple[Any, Any, Waiting | None]:
    """Return the tensor that a norm is to read, the dtype that stock would get, and any step that is still to run."""
    if type(source) in (Sum, Widened) and source.value is None:
        return source.x, source.dtype, source
    x = source.result() if isinstance(source, Waiting) else source
    return (x, x.dtype, None) if is_fusible_tensor(x) or _is_fusible_subclass(x) else (None, None, None)


def _as_torchs_norm(
    norm: LowPrecision, x: Tensor, dtype: torch.dtype, call: Call, parameters: Parameters
) -> WaitingNorm:
    options = norm.low_precision
    stock = (
        modules.stock_of(options, call, parameters, x, dtype) if modules.follows_stock(options, x) else None
    )
    return WaitingNorm(norm, stock, call, x, parameters)


def _takes_step_before(waiting: WaitingNorm, before: Waiting) -> bool:
    x = before.x
    if not waiting.norm.low_precision.fuse_activation:
        return False
    is_sum, is_grouped = type(before) is Sum and waiting.x is x, waiting.call.kind == "groupnorm"
    if is_sum and not is_grouped and before.other.shape == x.shape:
        waiting.total, waiting.version = before, before.version
    elif is_sum and is_grouped and _may_be_added(before) and waiting.has_kernels():
        added = before.other
        waiting.added = added if added.shape[0] == x.shape[0] else added.expand(x.shape[0], *added.shape[1:])
        before.settle(x)  # a placeholder that nothing reads, so that `flush` does not compute the sum
    elif type(before) is Widened and waiting.has_kernels():
        before.settle(x)  # likewise, for the widened input
        waiting.dtype = waiting.dtype or autocast_dtype(x) or torch.float32
    else:
        return False
    return True


def _may_be_added(total: Any) -> bool:
    """Return whether a GroupNorm may add its smaller term, which has a value for each channel, as it reads."""
    return not total.is_shared and total.dtype is total.x.dtype and total.other.shape != total.x.shape
