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
from normsurgery.modules import LowPrecision, call_of
from normsurgery.spec import Call, Parameters, operators
from normsurgery.surgery.recognition import stock_class_of
from normsurgery.surgery.swap.called import bound_arguments, kind_of_function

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
def running_as(model: nn.Module, method: Method) -> Iterator[list[nn.Module]]:
    """Inside, those of torch's norms and of their subclasses that surgery has not taken run by `method`. Yield them."""
    changed = []
    for module in model.modules():
        stock: Any = stock_class_of(type(module))
        if stock is not None and not isinstance(module, LowPrecision) and "forward" not in vars(module):
            run = _by_method if type(module).forward is stock.forward else _own_forward_by_method
            module.forward = functools.partial(run, module, method)
            changed.append(module)
    try:
        yield changed
    finally:
        for module in changed:
            del module.forward


def _by_method(module: nn.Module, method: Method, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = (*args, *kwargs.values())
    call, parameters = call_of(module)
    return method(call, x, parameters)


def _own_forward_by_method(module: nn.Module, method: Method, *args: object, **kwargs: object) -> object:
    with _NormsByMethod(method):
        return type(module).forward(module, *args, **kwargs)


class _NormsByMethod(torch.overrides.TorchFunctionMode):
    """A subclass may permute or activate around torch's function, so only that call is replaced."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def __torch_function__(
        self, function: Callable, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kind = kind_of_function(function)
        bound: Any = kind and bound_arguments(kind, args, kwargs or {})
        return self.method(bound[1], bound[0], bound[2]) if bound else function(*args, **(kwargs or {}))
