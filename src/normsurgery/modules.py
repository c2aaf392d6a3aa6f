"""Subclasses of torch's norms that run on the backends, and script to stock operators."""

from __future__ import annotations

from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from normsurgery import pickles
from normsurgery._compat import is_tracing, weight_and_bias
from normsurgery.core import kept
from normsurgery.core.arguments import DTYPES, autocast_dtype, dtype_of, refusal
from normsurgery.core.routes import is_exporting, note_fallback
from normsurgery.options import KEYWORDS, ComputeOptions, Options, compute_options
from normsurgery.outputs.readers import AS_STOCK
from normsurgery.outputs.stock import Stock, of_torchs_norm
from normsurgery.patches import FUNCTION_IS_PATCHED, FUNCTION_NAMES, computes_as, is_function_patched
from normsurgery.spec import Call, Inputs, Parameters
from normsurgery.spec.geometry import is_channels_last
from normsurgery.steady import KnownCall

__all__ = ["LowPrecisionGroupNorm", "LowPrecisionLayerNorm", "LowPrecisionRMSNorm"]


class LowPrecision:
    """The mark of a norm that surgery has taken. `low_precision` holds its options."""

    __jit_ignored_attributes__ = ("low_precision", "low_precision_as_built", "low_precision_recognition")
    low_precision = ComputeOptions()

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), unusual_options(self)]))  # type: ignore[misc]


def unusual_options(norm: LowPrecision) -> str:
    """A norm that the user has built has other defaults than one that surgery has set."""
    is_as_built = norm.low_precision is getattr(norm, "low_precision_as_built", LowPrecision.low_precision)
    return norm.low_precision.unusual(ComputeOptions() if is_as_built else Options())


class _TakesOptions(LowPrecision):
    """`low_precision_stock` is torch's class, and `low_precision_base` is that or the user's subclass of it."""

    low_precision_base: Any
    low_precision_stock: Any

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Take the arguments of torch's class, and the keyword options of `normsurgery.functional`."""
        options = compute_options({name: kwargs.pop(name) for name in KEYWORDS if name in kwargs})
        super().__init__(*args, **kwargs)
        self.low_precision = self.low_precision_as_built = options

    def __prepare_scriptable__(self) -> nn.Module:
        return ready_to_script(self, is_patched(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        return reduce_swapped(self, protocol, SWAPS[self.low_precision_stock], self.low_precision_stock)


def reduce_swapped(norm: object, protocol: SupportsIndex, swapped: type, original: Any) -> tuple:
    """Act as `__reduce_ex__`, with our loader and the original class in place of the swapped class."""
    reduced = original.__reduce_ex__(norm, protocol)
    names_us = type(norm) is swapped and any(part is swapped for part in (reduced[0], *reduced[1][:1]))
    return (*pickles.reduced("norm", original), *reduced[2:]) if names_us and len(reduced) > 2 else reduced


def ready_to_script(norm: Any, patched: bool) -> nn.Module:
    if patched:
        raise RuntimeError(
            f"the class that {type(norm).__name__} stands in for was patched after surgery, and TorchScript would "
            "not see the patch. Apply surgery again, or call restore_torch_norms, before scripting."
        )
    return norm


# TorchScript compiles only the `is_scripting` branch of each `forward`, so the live module is left alone.


class LowPrecisionGroupNorm(_TakesOptions, nn.GroupNorm):
    low_precision_base = low_precision_stock = nn.GroupNorm

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        else:
            return _run(self, input)


class LowPrecisionLayerNorm(_TakesOptions, nn.LayerNorm):
    low_precision_base = low_precision_stock = nn.LayerNorm

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        else:
            return _run(self, input)


class LowPrecisionRMSNorm(_TakesOptions, nn.RMSNorm):
    low_precision_base = low_precision_stock = nn.RMSNorm

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        else:
            return _run(self, x)


def is_patched(norm: object) -> bool:
    """Return whether the class that it stands in for now has another `forward`."""
    return isinstance(norm, _TakesOptions) and not computes_as(
        norm.low_precision_base.forward, norm.low_precision_stock
    )


def call_of(norm: Any) -> tuple[Call, Parameters]:
    if isinstance(norm, nn.GroupNorm):
        return Call("groupnorm", norm.num_groups, norm.eps), Parameters(norm.weight, norm.bias)
    if isinstance(norm, nn.LayerNorm):
        return Call("layernorm", norm.normalized_shape, norm.eps), Parameters(norm.weight, norm.bias)
    return Call("rmsnorm", norm.normalized_shape, norm.eps), Parameters(norm.weight)


def _run(norm: Any, x: Tensor) -> Tensor:
    # A wrapper such as accelerate's may still hold our `forward` after the class was restored.
    if not isinstance(norm, LowPrecision):
        return type(norm).forward(norm, x)
    known, parameters = known_call(norm, x)
    if isinstance(known, str):
        note_fallback(norm.low_precision, known, [x, *parameters])
        return norm.low_precision_base.forward(norm, x)  # type: ignore[attr-defined]
    return known.run(None, AS_STOCK, known.call, Inputs(x), parameters, norm.low_precision).y


def known_call(
    norm: Any, x: Tensor, dtype: torch.dtype | None = None, term: Tensor | None = None
) -> tuple[KnownCall | str, Parameters]:
    """Return the call of one of torch's norms, or why its class has to run.

    A `dtype` replaces that of `x`, and `term` is still to be added to `x`.
    """
    cls, options = type(norm), norm.low_precision
    if is_dynamo_compiling():
        parameters, keep = call_of(norm)[1], None
    else:
        stock = cls.low_precision_stock
        weight, bias = weight_and_bias(norm, stock is not nn.RMSNorm)
        parameters, name = Parameters(weight, bias), _FUNCTIONS[stock]
        over = norm.num_groups if stock is nn.GroupNorm else norm.normalized_shape
        code = cls.forward, cls.low_precision_base.forward, getattr(functional, name), getattr(torch, name)
        key = dtype, over, type(over), norm.eps, code
        known, keep = kept.find(options.record.calls, key, x, weight, bias, term)
        if known is not None:
            return known, parameters
    if is_patched(norm):
        return "its class was patched after surgery; undo the patch", parameters
    call = call_of(norm)[0]
    if is_function_patched(call.kind):
        return FUNCTION_IS_PATCHED, parameters
    return new_call(keep, call, x, dtype, parameters, options), parameters


def new_call(
    keep: kept.Keep | None,
    call: Call,
    x: Tensor,
    dtype: torch.dtype | None,
    parameters: Parameters,
    options: ComputeOptions,
) -> KnownCall:
    """Describe a call of torch's own norm, and keep that if possible."""
    stock = stock_of(options, call, parameters, x, dtype or x.dtype) if follows_stock(options, x) else None
    known = KnownCall(stock, x)
    known.call = call
    # A refused argument may be a tensor, whose value the key does not have.
    if keep is not None and refusal(call, x, parameters) is None:
        known.be_kept(keep)
    return known


def follows_stock(options: ComputeOptions, x: Tensor) -> bool:
    """Return whether the output is to be as stock's. Anything but a floating-point tensor goes to torch's own norm."""
    return (
        options.output_dtype == "auto"
        and not (is_tracing() and is_exporting(x))
        and dtype_of(x) in DTYPES
        and x.layout == torch.strided
        and not x.is_nested
    )


def stock_of(
    options: ComputeOptions, call: Call, parameters: Parameters, x: Tensor, dtype: torch.dtype
) -> Stock:
    """Describe what torch's class returns for an input like `x`, of that dtype."""
    last, autocast = call.kind == "groupnorm" and is_channels_last(x), autocast_dtype(x)
    answer = dtype, False
    if last or autocast is not None:
        question = (
            call.kind,
            dtype,
            None if parameters.weight is None else parameters.weight.dtype,
            x.device,
            last,
        )
        known = {} if torch.compiler.is_compiling() else options.record.stock_outputs
        key = (*question, autocast)
        answer = known[key] if key in known else known.setdefault(key, of_torchs_norm(*question))
    return Stock(*answer, call.kind != "rmsnorm" and answer[0] is x.dtype and not answer[1])


SWAPS: dict[type, type] = {
    nn.GroupNorm: LowPrecisionGroupNorm,
    nn.LayerNorm: LowPrecisionLayerNorm,
    nn.RMSNorm: LowPrecisionRMSNorm,
}
_FUNCTIONS = {cls: FUNCTION_NAMES[cls.__name__.lower()] for cls in SWAPS}
