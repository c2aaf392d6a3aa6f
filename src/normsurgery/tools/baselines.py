"""What a model does without normsurgery: stock CUDA autocast, and Composer's method."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import has_autocast_rule, tree_map
from normsurgery.core.arguments import autocast_dtype
from normsurgery.modules import SWAPS, LowPrecision, call_of
from normsurgery.spec import Call, Parameters, operators

_WIDENS_RMS_NORM = has_autocast_rule("rms_norm", "CUDA")
_WIDENED = ("group_norm", "layer_norm", *["rms_norm"] * _WIDENS_RMS_NORM)
_HALVES = (torch.bfloat16, torch.float16)
Method = operators.PlainNorm


def stock_autocast(call: Call, x: Tensor, parameters: Parameters) -> Tensor:
    """Run the norm as CUDA autocast does. CPU autocast does not widen norms, so there this does it by hand."""
    widens = autocast_dtype(x) is not None and not x.is_cuda and (call.kind != "rmsnorm" or _WIDENS_RMS_NORM)
    return (
        _cast_then_stock(call, x, parameters, torch.float32)
        if widens
        else operators.stock(call, x, parameters)
    )


class CudaNorms(torch.overrides.TorchFunctionMode):
    """Inside, torch's norms on a CPU return the dtype and the layout that they would on CUDA. Swapped ones follow."""

    def __torch_function__(
        self, function: Callable, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _WIDENED and torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map(widened, (args, kwargs))
        if name == "group_norm" and args:
            args = (args[0].contiguous(), *args[1:])
        return function(*args, **kwargs)


def widened(value: object) -> object:
    """A 16-bit tensor or dtype becomes fp32, and anything else stays as it is."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def composers_method(call: Call, x: Tensor, parameters: Parameters) -> Tensor:
    """Cast input and parameters down, then call torch with autocast off."""
    dtype = autocast_dtype(x)
    if dtype is None:
        return operators.stock(call, x, parameters)
    with torch.autocast(x.device.type, enabled=False):
        return _cast_then_stock(call, x, parameters, dtype)


def _cast_then_stock(call: Call, x: Tensor, parameters: Parameters, dtype: torch.dtype) -> Tensor:
    return operators.stock(
        call, x.to(dtype), Parameters(*[p if p is None else p.to(dtype) for p in parameters])
    )


@contextlib.contextmanager
def running_as(model: nn.Module, method: Method) -> Iterator[None]:
    """Inside, those of torch's norms that surgery has not taken run by `method`."""
    changed = []
    for module in model.modules():
        stock = next((cls for cls in SWAPS if isinstance(module, cls)), None)
        if stock is None or isinstance(module, LowPrecision) or "forward" in vars(module):
            continue
        if type(module).forward is stock.forward:  # type: ignore[attr-defined]
            module.forward = functools.partial(_by_method, module, method)
        elif method is stock_autocast and stock is not nn.RMSNorm:
            module.forward = functools.partial(_widened, module)
        else:
            continue
        changed.append(module)
    try:
        yield
    finally:
        for module in changed:
            del module.forward


def _by_method(module: nn.Module, method: Method, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = (*args, *kwargs.values())
    call, parameters = call_of(module)
    return method(call, x, parameters)


def _widened(module: nn.Module, *args: Any, **kwargs: object) -> object:
    """A subclass is taken to end in torch's norm, unless it manages fp32 itself."""
    weight = module.weight
    if (
        args
        and not args[0].is_cuda
        and autocast_dtype(args[0])
        and "fp32" not in type(module).__name__.lower()
    ):
        if weight is None or weight.dtype == torch.float32:
            args = (args[0].float(), *args[1:])
    return type(module).forward(module, *args, **kwargs)
