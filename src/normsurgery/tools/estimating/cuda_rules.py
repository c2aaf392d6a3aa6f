"""Where CUDA would keep other tensors than a CPU does: its autocast, and its fused kernels.

Fake CUDA tensors follow these rules themselves, but without a GPU they cannot be relied on to run backward.
So the rules are applied to fake CPU tensors, and tests hold the two against each other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from normsurgery._compat import FUSES_RMS_NORM, has_autocast_rule, tree_map
from normsurgery.listeners import LISTENERS
from normsurgery.tools.memory import dense_tensors

_HALVES = (torch.bfloat16, torch.float16)
# CUDA autocast runs these in fp32, and CPU autocast does not. Some are widened by an operator inside them.
WIDENED = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rdiv rtruediv rsqrt sinh tan pow rpow square
    softplus layer_norm native_layer_norm group_norm cosine_similarity dist pdist renorm logsumexp""".split()
) | ({"rms_norm"} if has_autocast_rule("rms_norm", "CUDA") else set())
# It has these return fp32, unless the call names a dtype.
ACCUMULATED = frozenset("softmax log_softmax cumprod cumsum sum norm linalg_vector_norm linalg_norm".split())
# CPU autocast runs these in fp32, and CUDA autocast does not.
UNTOUCHED = frozenset("pad avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d".split())
# CUDA autocast gives these the widest dtype among their arguments.
PROMOTED = frozenset(
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler scatter_add tensordot".split()
)
# It runs these in 16 bits, where CPU autocast does not, or does so only further in.
NARROWED = frozenset("scaled_dot_product_attention einsum mv addmv addr linalg_multi_dot".split())


def treat_cuda_autocast_as_the_cpus() -> None:
    """From now on, a region for either device acts on both. The model sees CPU tensors, and may name either."""
    cls: Any = torch.autocast
    make, enter, leave = cls.__init__, cls.__enter__, cls.__exit__

    def making(
        self: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: object = None,
    ) -> None:
        if device_type.partition(":")[0] not in ("cpu", "cuda"):
            return make(self, device_type, dtype, enabled, cache_enabled)
        # CUDA takes float32 too.
        make(self, "cpu", torch.bfloat16, enabled, cache_enabled)
        self.fast_dtype = dtype or torch.get_autocast_dtype("cpu")

    def on_both(method: Callable) -> Callable:
        def changed(self: torch.autocast, *error: object) -> object:
            self.device = "cpu" if self.device == "cuda" else self.device  # in one that came with the model
            result = method(self, *error)
            torch.set_autocast_enabled("cuda", torch.is_autocast_enabled("cpu"))
            torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
            return result

        return changed

    cls.__init__, cls.__enter__, cls.__exit__ = making, on_both(enter), on_both(leave)


def as_on_cuda(function: Callable, args: tuple, kwargs: dict[str, object]) -> object:
    """Call one of torch's built-in functions or methods."""
    name = getattr(function, "__name__", "").strip("_") if not _is_in_place(function) else ""
    if torch.is_autocast_enabled("cpu"):
        if name in WIDENED or name.startswith("upsample_"):
            args, kwargs = _cast((args, kwargs), torch.float32)
        elif name in ACCUMULATED and _would_return_16_bits(args, kwargs):
            kwargs = {**kwargs, "dtype": torch.float32}
        elif name in NARROWED:
            args, kwargs = _cast((args, kwargs), torch.get_autocast_dtype("cpu"))
        elif name == "binary_cross_entropy":
            raise RuntimeError("CUDA's autocast refuses binary_cross_entropy. Use the version with logits.")
        elif name in UNTOUCHED or name in PROMOTED:
            if name in PROMOTED and any(t.dtype is torch.float32 for t in dense_tensors((args, kwargs))):
                args, kwargs = _cast((args, kwargs), torch.float32)
            with torch.autocast("cpu", enabled=False):
                return function(*args, **kwargs)
    return _KERNELS[name](function, *args, **kwargs) if name in _KERNELS else function(*args, **kwargs)


def _is_in_place(function: Callable) -> bool:
    name = getattr(function, "__name__", "")
    return name.endswith("_") and not name.endswith("__")


def _cast(values: object, dtype: torch.dtype) -> Any:
    eligible = (*_HALVES, torch.float32)
    return tree_map(lambda v: v.to(dtype) if isinstance(v, Tensor) and v.dtype in eligible else v, values)


def _would_return_16_bits(args: tuple, kwargs: dict[str, object]) -> bool:
    given = (*args, *kwargs.values())
    is_16_bit = any(isinstance(value, Tensor) and value.dtype in _HALVES for value in given)
    return is_16_bit and kwargs.get("out") is None and not any(isinstance(v, torch.dtype) for v in given)


class _Fused(torch.autograd.Function):
    """One kernel each way. It keeps its inputs, one fp32 value for each row, and attention's output."""

    @staticmethod
    def forward(
        ctx: Any, new_output: Callable[[], Tensor], rows: Any, kind: str, *inputs: Tensor | None
    ) -> Tensor:
        output = new_output()
        statistics = output.new_empty(rows, dtype=torch.float32)
        ctx.save_for_backward(statistics, output if kind == "attention" else None, *inputs)
        ctx.is_norm = kind == "norm"
        _moved(ctx.is_norm, output, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, output, *inputs = ctx.saved_tensors
        gradients = [
            torch.empty_like(t) if wanted else None for t, wanted in zip(inputs, ctx.needs_input_grad[3:])
        ]
        _moved(ctx.is_norm, gradient, output, *inputs, *gradients)
        return None, None, None, *gradients


def _moved(is_norm: bool, *tensors: Tensor | None) -> None:
    for listener in LISTENERS:
        listener.moved(*tensors, by_norm=is_norm)


def _attention(
    function: Callable,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> Tensor:
    is_strided = any(tensor.stride(-1) != 1 for tensor in (query, key, value))
    if query.dim() != 4 or is_strided or not query.dtype == key.dtype == value.dtype != torch.float64:
        # CUDA keeps the whole matrix too, or raises.
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", enabled=False):
            return function(query, key, value, attn_mask, *args, **kwargs)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype)
    batch, heads, length, _ = query.shape
    # The kernels write the heads side by side, so joining them afterwards copies nothing.
    shape = batch, length, heads, value.shape[-1]
    strides = length * heads * shape[3], shape[3], heads * shape[3], 1
    new_output = functools.partial(query.new_empty_strided, (batch, heads, length, shape[3]), strides)
    return _Fused.apply(new_output, query.shape[:3], "attention", query, key, value, attn_mask)


def _rms_norm(
    function: Callable,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    if not FUSES_RMS_NORM or (weight is not None and weight.dtype != input.dtype):
        return function(input, normalized_shape, weight, eps)
    x, rows = input.contiguous(), input.shape[: -len(normalized_shape)]
    return _Fused.apply(functools.partial(torch.empty_like, x), rows, "norm", x, weight)


def _group_norm(function: Callable, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    return function(input.contiguous(), *args, **kwargs)  # CUDA has no channels-last kernel


def _grouped_mm(function: Callable, left: Tensor, right: Tensor, *args: object, **kwargs: object) -> Tensor:
    """A mixture of experts calls it on fp32 weights, which CUDA takes and a fake tensor does not."""
    if left.dtype is torch.bfloat16 or (left.dim(), right.dim()) != (2, 3):
        return function(left, right, *args, **kwargs)
    return _Fused.apply(
        functools.partial(left.new_empty, len(left), right.shape[2]), 0, "product", left, right
    )


def _dropout(function: Callable, input: Tensor, p: float, train: bool) -> Tensor:
    """CUDA's keeps a mask of one byte for each element."""
    return torch.native_dropout(input, p, train)[0] if train and 0 < p < 1 else function(input, p, train)


def _cross_entropy(function: Callable, logits: Tensor, target: Tensor, *args: Any) -> Tensor:
    """CUDA autocast widens after the softmax, and CPU autocast before it. The shapes are all that count."""
    if not torch.is_autocast_enabled("cpu") or target.is_floating_point():
        return function(logits, target, *args)
    weight, reduction, ignore_index, _ = args
    logs = logits.log_softmax(int(logits.dim() > 1))
    return functional.nll_loss(
        logs, target, weight, None, ignore_index, None, ("none", "mean", "sum")[reduction]
    )


_KERNELS: dict[str, Callable] = {
    "scaled_dot_product_attention": _attention,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "grouped_mm": _grouped_mm,
    "dropout": _dropout,
    "cross_entropy_loss": _cross_entropy,
}
