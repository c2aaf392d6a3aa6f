"""The forms in which backward can keep the normalised value."""

from __future__ import annotations

from typing import NamedTuple

import torch

LONGEST_BLOCK = 64
# On shorter lines a scale for every line would eat up what 8 bits save.
SHORTEST_8_BIT_LINE = 8


class Format(NamedTuple):
    stored_as: torch.dtype | None  # None for the input itself
    codes: torch.dtype | None = None  # what the stored bytes mean, where each block of them has a scale
    largest_code: float = 0.0
    gradient_error: float = 0.0  # the bound on relative L2 error, a fused activation included
    next_largest_code: float = 0.0


FORMATS = {
    "input": Format(None),
    "half": Format(torch.float16),
    "int8": Format(torch.int8, torch.int8, 127.0, 0.025, 126.0),
    # Stored as uint8, so that GPUs without an fp8 type can hold them.
    "fp8": Format(torch.uint8, torch.float8_e4m3fn, 448.0, 0.08, 416.0),
}
EIGHT_BIT = tuple(name for name, row in FORMATS.items() if row.codes is not None)


def scale_block(length: int) -> int:
    """Return elements per scale. A ragged line takes longer blocks, to stay within 1/32 scale per element."""
    return 32 if length % 32 == 0 else LONGEST_BLOCK


def smallest_scale(dtype: torch.dtype) -> float:
    """Return the least power of two that `dtype` holds and fp32 can invert. Blocks of zeros get it."""
    return 2.0**-24 if dtype == torch.float16 else 2.0**-126
