"""What a norm returned before surgery. It is found by calling the stock code on a tiny tensor.

The answer depends on the class, the device, the version of torch and any function mode, so no table could give it.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from normsurgery import _compat
from normsurgery.core import sites
from normsurgery.spec import Call, Parameters, operators


class Stock(NamedTuple):
    dtype: torch.dtype
    drops_layout: bool = False  # a GroupNorm returns a contiguous output for this channels-last input
    keeps_input: bool = False  # for backward, and so the model cannot be changing it in place


@_compat.constant_while_compiling
def of_torchs_norm(
    kind: str, dtype: torch.dtype, weight_dtype: torch.dtype | None, device: torch.device, last: bool
) -> tuple[torch.dtype, bool]:
    """Return the first two fields of `Stock`, for input that is channels-last if `last`."""
    with contextlib.suppress(RuntimeError), quietly():
        layout = torch.channels_last if last else torch.contiguous_format
        x = torch.ones(1, 2, 2, 2, dtype=dtype, device=device).contiguous(memory_format=layout)
        weight = None if weight_dtype is None else x.new_ones(2, dtype=weight_dtype)
        y = operators.stock(Call(kind, 2, 1e-5), x, Parameters(weight))
        return y.dtype, last and y.is_contiguous()
    return dtype, False


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A selective checkpoint would count these operators, and a trial would take them for the model's."""
    with sites.unobserved(), _compat.outside_any_mode(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
