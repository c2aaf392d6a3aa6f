"""Finding the launches of a call beforehand, by making it on meta tensors."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction

from normsurgery import _compat
from normsurgery.backends.allocation import Allocator
from normsurgery.backends.on_triton.building import Order
from normsurgery.backends.on_triton.constants import Constants
from normsurgery.backends.on_triton.launch import Launcher
from normsurgery.spec import Inputs, Outputs, Parameters, Spec


def launches_of_call(backend: Any) -> list[Order]:
    """Return those of its forward and backward pass, in order."""
    with _compat.outside_any_mode(), _compat.outside_function_modes():
        return _rehearsed(backend, backend.spec, True)


def _rehearsed(real: Any, spec: Spec, with_backward: bool) -> list[Order]:
    orders: list[Order] = []

    def noting_launcher(kernel: JITFunction, programs: int, fixed: Constants, **scalars: object) -> object:
        launcher = Launcher(kernel, real.device, programs, fixed, **scalars)
        return types.SimpleNamespace(start=lambda pointers: orders.append(launcher.order(pointers)))

    def blank(dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else torch.empty(spec.shape, dtype=dtype, device="meta")

    backend = type(real)(spec, real.device, real.chip, real.tuning)
    backend.new, backend.launcher = Allocator.on(spec, torch.device("meta")), noting_launcher
    dtypes = Inputs(
        spec.in_dtype, spec.residual_dtype, None, spec.shift_dtype, spec.gate_dtype, spec.add_dtype
    )
    parameters = Parameters(blank(spec.weight_dtype), blank(spec.bias_dtype))
    outputs, saved = backend.forward(Inputs(*map(blank, dtypes)), parameters)
    if spec.wanted and with_backward:
        backend.backward(saved._replace(mean=saved.mean if spec.keeps_input else None), Outputs(*outputs))
    return orders
