"""Values that have not been computed yet. Each method of a norm takes a step over if it can, and says whether."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from normsurgery import modules
from normsurgery._compat import FakeTensor
from normsurgery.core import routes
from normsurgery.core.arguments import autocast_dtype, channels_of, refusal
from normsurgery.core.modulation import by_sample
from normsurgery.dispatch import dispatch
from normsurgery.options import ComputeOptions
from normsurgery.patches import is_forward_of
from normsurgery.spec import Call, Inputs, changed
from normsurgery.surgery import adapters
from normsurgery.surgery.activations import is_observed

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


def is_fusible_tensor(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter, FakeTensor)
    return is_plain and value.dtype in _DTYPES and value.layout == torch.strided and not value.is_nested


class Pending:
    """`parts` is dropped once there is a value, so that nothing lives longer than it would unfused."""

    def __init__(self, *parts: Any) -> None:
        self.parts: Any = parts
        self.value: Tensor | None = None

    def result(self) -> Tensor:
        if self.value is None:
            self.settle(self.compute())
        return self.value  # type: ignore[return-value]

    def settle(self, value: Tensor) -> None:
        self.value, self.parts = value, None

    def compute(self) -> Tensor:
        raise NotImplementedError


class Sum(Pending):
    @staticmethod
    def takes(left: Any, right: Any) -> bool:
        if not (is_fusible_tensor(left) and is_fusible_tensor(right)) or routes.is_exporting(left):
            return False
        return left.shape == right.shape and left.device == right.device

    def compute(self) -> Tensor:
        return self.parts[0] + self.parts[1]


class Widened(Pending):
    def compute(self) -> Tensor:
        return self.parts[0].float()


class WaitingNorm(Pending):
    def __init__(
        self, prepared: adapters.Prepared, source: Any, dtype: torch.dtype, options: ComputeOptions
    ) -> None:
        """`dtype` is that of the input as the model has it, which is `source`."""
        super().__init__(prepared, source if isinstance(source, Sum) else None, None, None)
        self.call: Call = prepared.call
        self.options, self.dims = options, prepared.dims
        x = prepared.x
        self.channels = channels_of(self.call, x.shape)  # raises here, at the norm's own line
        self.dtype = self.call.out_dtype or (dtype if self.call.in_fp32 else autocast_dtype(x) or dtype)
        self.was_narrowed = self.is_dense = False
        if isinstance(source, Widened):
            source.settle(x)  # nothing else has it

    def activate(self, name: str, slope: float) -> bool:
        if self.call.activation is not None:
            return False
        self.call = changed(self.call, activation=name, negative_slope=slope)
        return True

    def times(self, value: Any) -> bool:
        operands, total, gain, shift = self.parts
        found = self._modulation(value) if gain is None and shift is None else None
        if found is not None:
            self.parts = operands, total, found, None
        return found is not None

    def plus(self, value: Any) -> bool:
        operands, total, gain, shift = self.parts
        found = self._modulation(value) if shift is None else None
        if found is not None:
            self.parts = operands, total, gain, found
        return found is not None

    def method(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        if name in _CASTS:
            return not args and not kwargs and self._cast(_CASTS[name])
        if name in ("to", "type", "type_as"):
            target: Any = args[0] if len(args) == 1 and not kwargs else None
            if name == "to" and not args and len(kwargs) == 1:
                target = kwargs.get("dtype")
            if name != "type" and is_fusible_tensor(target):
                return target.device == self.parts[0].x.device and self._cast(target.dtype)
            return name != "type_as" and isinstance(target, torch.dtype) and self._cast(target)
        if kwargs or self.is_dense:
            return False
        if name == "contiguous":
            self.is_dense = not args
            return not args
        return self._permute(name, args)

    def compute(self) -> Tensor:
        prepared, total, gain, shift = self.parts
        x, residual = prepared.x, None
        if total is not None and total.value is None:
            x, residual = total.parts
        elif total is not None:  # something has read it meanwhile
            x = total.value
        call = changed(self.call, out_dtype=self.dtype, scale_offset=False)
        y, summed = dispatch(call, Inputs(x, residual, gain, shift), prepared.parameters, self.options)
        if residual is not None:
            total.settle(summed)
        y = y if self.dims is None else y.permute(self.dims)
        return y.contiguous() if self.is_dense else y

    def _modulation(self, value: Any) -> Tensor | None:
        x = self.parts[0].x
        if self.call.activation is not None or not is_fusible_tensor(value) or value.device != x.device:
            return None
        # With a value for every element, the partial sums would cost more than fusion saves.
        if not 0 < value.dim() <= x.dim() or value.numel() >= x.numel():
            return None
        if self.dims is not None:
            value = value[(None,) * (x.dim() - value.dim())].permute(
                [self.dims.index(d) for d in range(x.dim())]
            )
        found = by_sample(value, self.call, x.shape, self.channels)
        return (
            found
            if found is not None and self._become(torch.promote_types(self.dtype, value.dtype))
            else None
        )

    def _cast(self, dtype: torch.dtype) -> bool:
        narrows = dtype is not self.dtype and dtype is not torch.float32
        if dtype not in _DTYPES or not self._become(dtype):
            return False
        self.was_narrowed = self.was_narrowed or narrows
        return True

    def _become(self, dtype: torch.dtype) -> bool:
        """A model that rounds to 16 bits and then widens again gets that rounding."""
        if self.was_narrowed and dtype is not self.dtype:
            return False
        self.dtype = dtype
        return True

    def _permute(self, name: str, args: tuple) -> bool:
        rank = self.parts[0].x.dim()
        given = (
            args[0] if name == "permute" and len(args) == 1 and isinstance(args[0], (tuple, list)) else args
        )
        if not all(type(dim) is int and -rank <= dim < rank for dim in given):
            return False
        order, given = list(range(rank)), [dim % rank for dim in given]
        if name == "permute" and sorted(given) == order:
            order = given
        elif name == "transpose" and len(given) == 2:
            order[given[0]], order[given[1]] = given[1], given[0]
        elif name in ("movedim", "moveaxis") and len(given) == 2:
            order.insert(given[1], order.pop(given[0]))
        else:
            return False
        self.dims = tuple(order if self.dims is None else [self.dims[dim] for dim in order])
        return True


class _WaitingShardedNorm(WaitingNorm):
    """Of a DTensor. Its kernels take an activation and nothing else."""

    def method(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        return False

    def _modulation(self, value: Any) -> Tensor | None:
        return None


def obstacle(norm: Any) -> str:
    """Why nothing can be fused with this taken norm right now, or nothing."""
    if not norm.low_precision.fuse_activation:
        return "fuse_activation is off"
    if is_observed(norm):
        return "it has hooks or is wrapped"
    if adapters.is_adapted(norm):
        is_ours = type(norm).forward is norm.low_precision_forward[0]
    else:
        is_ours = not modules.is_patched(norm) and is_forward_of(
            type(norm).forward, modules.SWAPS[norm.low_precision_stock]
        )
    return "" if is_ours else "its class has a forward of its own"


def waiting_norm(norm: Any, source: Any) -> WaitingNorm | None:
    """The call `norm(source)`, not yet run. None if it has to run as it is."""
    if isinstance(source, WaitingNorm) or (isinstance(source, Pending) and source.value is not None):
        source = source.result()
    x = source.parts[0] if isinstance(source, Pending) else source
    is_sharded = routes.is_dtensor(x) and x.dtype in _DTYPES and not adapters.is_adapted(norm)
    if not (is_sharded or is_fusible_tensor(x)) or routes.is_exporting(x) or obstacle(norm):
        return None
    if is_sharded:
        call, parameters = modules.call_of(norm)
        return _WaitingShardedNorm(adapters.Prepared(call, x, parameters), x, x.dtype, norm.low_precision)
    dtype = torch.float32 if isinstance(source, Widened) else x.dtype
    if isinstance(source, Sum):
        dtype = torch.promote_types(dtype, source.parts[1].dtype)
    if adapters.is_adapted(norm):
        prepared = adapters.prepared_for_fusion(norm, x, dtype)
    else:
        call, parameters = modules.call_of(norm)
        prepared = adapters.Prepared(call, x, parameters)
    if prepared is None or not all([p is None or is_fusible_tensor(p) for p in prepared.parameters]):
        return None
    if refusal(prepared.call, prepared.x, prepared.parameters) is not None:
        return None
    if isinstance(source, Sum) and (prepared.call.kind == "groupnorm" or prepared.x is not x):
        return waiting_norm(norm, source.result())
    return WaitingNorm(prepared, source, dtype, norm.low_precision)
