"""The ways to run one norm that the benchmark compares."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normsurgery.kernel_tools.workloads import Consumer, Returned, Tensors, Workload, as_returned
from normsurgery.options import OptionValues
from normsurgery.spec import Call, Inputs, Parameters, operators
from normsurgery.spec.activations import activate
from normsurgery.surgery.recompute import releasing
from normsurgery.tools import baselines
from normsurgery.tools.memory import TorchLaunches

OURS, STOCK, COMPOSER, LIGER = "normsurgery", "stock autocast", "Composer's method", "Liger"
SAME_DTYPES, COPY, EAGER = "torch, same dtypes", "device copy", "stock"
COMPILED = {f"compiled {STOCK}": baselines.stock_autocast, f"compiled {COMPOSER}": baselines.composers_method}
MODES: dict[str, OptionValues] = {
    f"{OURS} int8": {"save_format": "int8"},
    f"{OURS} fp8": {"save_format": "fp8"},
    f"{OURS} recompute": {"recompute_output": True},
}
EAGER_TORCH = {STOCK, COMPOSER, SAME_DTYPES}
Method = Callable[[Tensors], Any]


def methods(workload: Workload, device: str, compiled: bool) -> dict[str, Method]:
    """Each returns the autocast dtype, as the next layer would make it."""
    dtype = workload.out_dtype

    def under_autocast(norm: baselines.Method, compile_it: bool = False) -> Method:
        def run(call: Call, inputs: Inputs, parameters: Parameters) -> object:
            with torch.autocast(inputs.x.device.type, dtype):
                result = _liger_fused(call, inputs, parameters) if norm is liger else None
                if result is None:
                    result = as_returned(operators.unfused(call, inputs, parameters, norm))
                return _narrowed(result, dtype)

        chosen = torch.compile(run, dynamic=False) if compile_it else run
        return lambda tensors: chosen(workload.call(), tensors.inputs, tensors.parameters)

    by_name = {
        OURS: ours(workload, device),
        STOCK: under_autocast(baselines.stock_autocast),
        COMPOSER: under_autocast(baselines.composers_method),
    }
    if compiled:
        torch.compiler.reset()  # or the limit on recompiles would silently leave later shapes eager
        by_name |= {name: under_autocast(norm, True) for name, norm in COMPILED.items()}
    if device == "cpu":
        by_name[SAME_DTYPES] = lambda tensors: _narrowed(workload.stock(tensors), dtype)
    if not why_no_liger(device):
        by_name[LIGER] = under_autocast(liger)
    return by_name | {name: ours(workload, device, **options) for name, options in MODES.items()}


def _narrowed(result: Any, dtype: torch.dtype) -> Any:
    return (result[0].to(dtype), result[1]) if isinstance(result, tuple) else result.to(dtype)


def ours(workload: Workload, device: str, **options: object) -> Method:
    options["backend"] = "torch" if device == "cpu" else "triton"  # never a silent fallback
    mixed = workload.but(autocast=workload.out_dtype)

    def consumed(result: object) -> Any:
        return (Consumer.apply(result[0]), result[1]) if isinstance(result, tuple) else Consumer.apply(result)

    def with_consumer(tensors: Tensors) -> Any:
        return releasing(lambda: consumed(mixed.ours(tensors, **options)))

    return (
        with_consumer if options.get("recompute_output") else lambda tensors: mixed.ours(tensors, **options)
    )


def operators_run(method: Method, tensors: Tensors) -> list[str]:
    with TorchLaunches() as launched:
        method(tensors)
    return launched.names


def which_rms_norm(ran: list[str], device: str) -> str:
    """torch has up to three, by version, dtypes and what is installed."""
    if not any("rms_norm" in operator for operator in ran):
        return "elementwise operators"
    cute = getattr(getattr(torch.backends, "python_native", None), "cutedsl", None)
    has_quack = device == "cuda" and cute is not None and cute.available and cute.enabled
    if has_quack and torch.cuda.get_device_capability()[0] in (9, 10):
        return "quack's kernels, if they take the shape"
    return "torch's own fused kernel"


def why_no_liger(device: str) -> str:
    if device == "cpu":
        return "it needs a GPU"
    try:
        _liger_function("layer_norm", "LayerNorm")
    except ModuleNotFoundError:
        return "it is not installed"
    except Exception as error:  # it may not fit this torch or this Triton
        return f"importing it failed: {error}"
    return ""


def liger(call: Call, x: Tensor, parameters: Parameters) -> Tensor:
    weight, bias = parameters.weight, parameters.bias
    if call.kind == "layernorm" and weight is None:
        return operators.stock(call, x, parameters)  # Liger's needs parameters
    if call.kind == "groupnorm":
        y = _liger_function("group_norm", "GroupNorm").apply(
            x, weight, bias, x.shape[1], call.groups_or_shape, call.eps
        )
    elif call.kind == "layernorm":
        y = _liger_function("layer_norm", "LayerNorm").apply(x, weight, bias, call.eps)
    else:
        # Not in place: by default it overwrites dy, which every method here shares.
        y = _liger_function("rms_norm", "RMSNorm").apply(x, weight, call.eps, 0.0, "gemma", False)
    return activate(y, call)


def _liger_fused(call: Call, inputs: Inputs, parameters: Parameters) -> Returned | None:
    """Return Liger's own kernel for the whole of it, where it has one."""
    x, weight = inputs.x, parameters.weight
    if call.kind != "rmsnorm" or call.channels_first or call.activation or operators.is_plain(call, inputs):
        return None
    if inputs.gate is not None or call.row_groups > 1:
        return None
    if inputs.scale is None:
        function = _liger_function("fused_add_rms_norm", "FusedAddRMSNorm")
        return function.apply(x, inputs.residual, weight, call.eps, 0.0, "gemma", False)
    if inputs.residual is not None:
        return None
    function = _liger_function("modulated_rms_norm", "ModulatedRMSNorm")
    return function.apply(x, weight, inputs.scale, inputs.shift, call.eps, 0.0, "gemma", False)


@functools.cache
def _liger_function(module: str, name: str) -> type[torch.autograd.Function]:
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function")
