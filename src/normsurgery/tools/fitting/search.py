"""Finding the last size that fits in few steps, since each count is a whole pass over the model."""

from __future__ import annotations

import math
from collections.abc import Callable

# Some models take longer to count at a larger size, so no guess lies further out than this many times the last.
_MOST_GROWTH = 16
_STEPS_BEFORE_HALVING = 7


def last_that_fits(bytes_at: Callable[[int], int], room: int, length: int, start: int = 0) -> int:
    """The last index below `length` whose bytes are within `room`, or -1. The bytes must not fall as it rises."""
    fits, too_large = -1, length
    points = [(-1, 0)]  # One place before the first size, a step is taken to need nothing.
    index = start
    while too_large - fits > 1:
        index = min(max(index, fits + 1), too_large - 1)
        points.append((index, bytes_at(index)))
        if points[-1][1] <= room:
            fits = index
        else:
            too_large = index
        crossing = _crossing(points[-2], points[-1], room)
        # A line through the last two counts usually lands at once. Halving every other step bounds the worst case.
        is_slow = len(points) > _STEPS_BEFORE_HALVING and len(points) % 2 == 0
        if crossing is None or is_slow:
            crossing = (fits + too_large) // 2
        index = min(crossing, _MOST_GROWTH * (index + 1))
    return fits


def _crossing(first: tuple[int, int], second: tuple[int, int], room: int) -> int | None:
    """Return the index at which the line through two points reaches `room`, or None if the line does not rise."""
    (first_index, first_bytes), (second_index, second_bytes) = first, second
    slope = (second_bytes - first_bytes) / (second_index - first_index)
    return math.floor(second_index + (room - second_bytes) / slope) if slope > 0 else None
