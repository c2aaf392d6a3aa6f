"""What a norm returned before surgery. It is found by calling the stock code on a tiny tensor.

The answer depends on the class, the device, the version of torch and any function mode, so no table could give it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from normsurgery import _compat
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
    layout = torch.channels_last if last else torch.contiguous_format
    is_absent = device.type == "cuda" and not torch.cuda.is_available()  # the input is fake
    try:
        with quietly(), _compat.FakeTensorMode() if is_absent else contextlib.nullcontext():
            x = torch.ones(1, 2, 2, 2, dtype=dtype, device=device).contiguous(memory_format=layout)
            weight = None if weight_dtype is None else x.new_ones(2, dtype=weight_dtype)
            y = operators.stock(Call(kind, 2, 1e-5), x, Parameters(weight))
    except RuntimeError as error:
        # Only torch's refusal of these dtypes is an answer, which the caller keeps. Any other error may pass.
        if not re.search("dtype|scalar type|not implemented for|mixed", str(error), re.IGNORECASE):
            raise
        return dtype, False
    return y.dtype, last and y.is_contiguous()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A selective checkpoint would count these operators."""
    with _compat.outside_any_mode(), torch.no_grad():
        yield
