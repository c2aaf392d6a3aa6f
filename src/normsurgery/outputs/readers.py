"""The table of what each of torch's functions does with a norm's output. Eager mode and `torch.compile` share it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from normsurgery.spec.geometry import CHANNELS_LAST

# The readers' gradients are added up in 16 bits, and each sum rounds once more.
MOST_READERS = 4
OUTPUT = object()  # among a call's arguments, the norm's output or a view of it


class OutputForm(NamedTuple):
    """How an output may differ from stock's without changing what its readers compute."""

    is_narrow: bool = False  # it has the autocast dtype
    keeps_layout: bool = False  # it stays channels-last
    reader: str = ""  # that needs stock's dtype


AS_STOCK = OutputForm()


class Use(NamedTuple):
    effect: Literal["none", "passes", "splits", "rounds", "other"]
    needs_layout: bool = False
    if_any_is_off: tuple = ()  # otherwise its effect is "other"
    weight: Any = None  # of a convolution, which needs the layout unless that is channels-last
    dtype: Any = None  # of a cast, which rounds only if that is the autocast dtype

    @property
    def readers(self) -> int:
        """A cast to the dtype that a tensor has returns the tensor itself, so no other reader may share it."""
        return 0 if self.effect != "rounds" else 1 if self.dtype is None else MOST_READERS


# The answers do not depend on the dtype or the layout. `dtype` is not here, since models cast other tensors to it.
_QUESTIONS = """shape size dim ndim ndimension numel nelement len device get_device is_cuda is_cpu is_nested
    is_sparse is_floating_point is_complex requires_grad"""
# None of these repeats an element, whose gradients would add up.
_VIEWS = """reshape flatten unflatten squeeze unsqueeze permute transpose t T mT swapaxes swapdims movedim moveaxis
    narrow contiguous clone float"""
_PRODUCTS = "linear matmul mm bmm addmm baddbmm multi_head_attention_forward"
_USES = {
    **dict.fromkeys(_QUESTIONS.split(), Use("none")),
    **dict.fromkeys(_VIEWS.split(), Use("passes")),
    **dict.fromkeys(("chunk", "split", "unbind"), Use("splits")),
    **dict.fromkeys(_PRODUCTS.split(), Use("rounds")),
    # Its result takes the layout of the queries.
    "scaled_dot_product_attention": Use("rounds", needs_layout=True),
    "bfloat16": Use("rounds", needs_layout=True, dtype=torch.bfloat16),
    "half": Use("rounds", needs_layout=True, dtype=torch.float16),
}
_OTHER = Use("other")


def use_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Use:
    """Return what that function, method or attribute does with the `OUTPUT` among its arguments."""

    def argument(index: int, keyword: str, default: object = None) -> Any:
        return args[index] if index < len(args) else kwargs.get(keyword, default)

    if "out" in kwargs:
        return _OTHER
    if name in ("cat", "concat", "concatenate", "stack"):
        return Use("passes")
    if re.fullmatch(r"conv(_transpose)?[123]d", name):
        return Use("rounds", weight=argument(1, "weight")) if argument(0, "input") is OUTPUT else _OTHER
    if name == "einsum":
        return Use("rounds") if len(args) == 3 and _is_product(args[0]) else _OTHER
    if name in _USES and _USES[name].effect == "rounds":
        return _USES[name]
    if argument(0, "input") is not OUTPUT:
        return _OTHER
    if re.fullmatch(r"dropout([123]d)?", name):
        return Use("passes", if_any_is_off=(argument(1, "p", 0.5), argument(2, "training", True)))
    if name == "pad" and argument(2, "mode", "constant") == "constant":
        return Use("passes", if_any_is_off=(argument(3, "value"),))
    if name == "view" and not isinstance(argument(1, "dtype"), torch.dtype):
        return Use("passes", needs_layout=True)
    if name in ("to", "type") and len(args) + len(kwargs) == 2:
        dtype = argument(1, "dtype")
        if isinstance(dtype, torch.dtype):
            return Use("passes") if dtype is torch.float32 else Use("rounds", needs_layout=True, dtype=dtype)
    return _USES.get(name, _OTHER)


def _is_product(equation: object) -> bool:
    """A CPU's autocast rounds an einsum only where that comes down to a matrix product."""
    parts = re.fullmatch(r"([^,]*),([^,]*)->([^,]*)", equation) if isinstance(equation, str) else None
    if parts is None:
        return False
    left, right, result = (set(filter(str.isalpha, part)) for part in parts.groups())
    return left - result == right - result != set()


def is_off(switch: object) -> bool:
    return switch is None or (isinstance(switch, int | float) and not switch)


def is_channels_last_weight(weight: object) -> bool:
    """Then a convolution's output is channels-last whatever its input is."""
    if not isinstance(weight, Tensor) or weight.dim() not in CHANNELS_LAST:
        return False
    return weight.stride(1) == 1 and weight.stride(-1) == weight.shape[1] > 1
