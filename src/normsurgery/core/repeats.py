"""Recognising an eager call that is like an earlier one, so that it goes to its backend without the checks.

Without this, a split GroupNorm takes more host time than Liger's. Anything that the checks or the choice of a
route depend on must be in the signature, or make it None.
"""

from __future__ import annotations

import torch

from normsurgery import _compat
from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.core.arguments import autocast_dtype
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Operands, Spec

MOST_KNOWN = 4096
# A signature has the id of its options, which is quicker than their hash. Holding them keeps the id theirs.
known: dict[tuple | None, tuple[Spec, ComputeOptions]] = {}


def signature(call: Call, operands: Operands, options: ComputeOptions) -> tuple | None:
    over = call.over
    # 32.0 equals 32, but is refused; and a tensor or a list has no lasting hash.
    if type(call.eps) not in (float, type(None)) or type(call.negative_slope) is not float:
        return None
    if type(over) not in (int, tuple, torch.Size) or type(call.activation) not in (str, type(None)):
        return None
    if _compat.is_watched():
        return None
    facts, trains = [call, id(options)], False
    try:
        for t in operands:
            if t is None:
                facts.append(None)
            elif type(t) not in PLAIN_TYPES or t.is_neg():
                return None
            else:
                facts += t.shape, t.stride(), t.dtype, t.is_cpu or t.device, t.layout
                trains = trains or t.requires_grad
        return *facts, autocast_dtype(operands.x), trains and torch.is_grad_enabled()
    except (RuntimeError, AttributeError):  # it is sparse or nested, or there is no input
        return None


def remember(key: tuple, spec: Spec, options: ComputeOptions) -> None:
    if len(known) >= MOST_KNOWN:
        known.clear()
    known[key] = spec, options
