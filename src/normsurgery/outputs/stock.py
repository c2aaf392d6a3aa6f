"""What a norm returned before surgery. It is found by calling the stock code on a tiny tensor.

The answer depends on the class, the device, the version of torch and any function mode, so no table could give it.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normsurgery import _compat
from normsurgery.core import sites
from normsurgery.spec import Call, Parameters, operators
from normsurgery.spec.geometry import CHANNELS_LAST


class Stock(NamedTuple):
    dtype: torch.dtype
    drops_layout: bool = False  # a GroupNorm returns a contiguous output for this channels-last input
    keeps_input: bool = False  # for backward, and so the model cannot be changing it in place


def asked(forward: Callable[[Tensor], Tensor], sample: Callable[[], Tensor], dtype: torch.dtype) -> Stock:
    """Call `forward` on `sample()`. If stock refuses such a call, the output gets `dtype`."""
    if torch.compiler.is_compiling():
        return _described(forward, sample())  # a compiler drops these operators, since nothing reads them
    with contextlib.suppress(Exception), _quietly():
        return _described(forward, sample())
    return Stock(dtype)


def tiny(
    like: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device, last: bool
) -> Tensor:
    """Ones, channels-last if `last`. They are fake if `like` is, as the weights then are."""
    is_fake = type(like) is _compat.FakeTensor
    ones = like.new_ones(shape, dtype=dtype) if is_fake else torch.ones(shape, dtype=dtype, device=device)  # type: ignore[union-attr]
    return ones.contiguous(memory_format=CHANNELS_LAST[len(shape)]) if last else ones


@_compat.constant_while_compiling
def of_torchs_norm(
    kind: str, dtype: torch.dtype, weight_dtype: torch.dtype | None, device: torch.device, last: bool
) -> tuple[torch.dtype, bool]:
    """Return the first two fields of `Stock`."""

    def forward(x: Tensor) -> Tensor:
        weight = None if weight_dtype is None else x.new_ones(2, dtype=weight_dtype)
        return operators.stock(Call(kind, 2, 1e-5), x, Parameters(weight))

    with contextlib.suppress(RuntimeError), _quietly():
        return _described(forward, tiny(None, (1, 2, 2, 2), dtype, device, last))[:2]
    return dtype, False


def _described(forward: Callable[[Tensor], Tensor], x: Tensor) -> Stock:
    y = forward(x)
    return Stock(y.dtype, y.is_contiguous() and not x.is_contiguous())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A selective checkpoint would count these operators, and a trial would take them for the model's."""
    with sites.unobserved(), _compat.outside_any_mode(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
