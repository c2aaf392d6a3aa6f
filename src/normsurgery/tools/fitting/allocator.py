"""A model of torch's caching allocator, which needs more than the tensors do because it splits and keeps segments."""

from __future__ import annotations

import bisect
import os
from collections.abc import Sequence

from normsurgery.tools.memory import Event

MIB = 1 << 20


def is_expandable() -> bool:
    """Return whether this program has turned on expandable segments, which lose next to nothing between blocks."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return "expandable_segments:True" in settings.replace(" ", "")


def most_alive(events: Sequence[Event]) -> int:
    sizes: dict[int, int] = {}
    alive = most = 0
    for number, size in events:
        alive += size - sizes.get(number, 0)
        sizes[number], most = size, max(most, alive)
    return most


def bytes_needed(events: Sequence[Event], first_guess: int) -> int:
    """Return about the least capacity that serves the events. It is within `first_guess` if that serves them."""
    too_little, enough = most_alive(events) - 1, first_guess
    while enough <= too_little or not is_served(events, enough):
        too_little = max(too_little, enough)
        enough = too_little + too_little // 16 + 2 * MIB
    while enough - too_little > max(2 * MIB, enough // 256):
        middle = min((too_little + enough) // 2, 2 * too_little + 24 * MIB)
        too_little, enough = (too_little, middle) if is_served(events, middle) else (middle, enough)
    return enough


def is_served(events: Sequence[Event], capacity: int) -> bool:
    small, large = _Pool(least_rest=512), _Pool(least_rest=MIB + 1)
    blocks: dict[int, tuple[_Pool, int, int]] = {}
    for number, asked in events:
        if not asked:
            pool, start, size = blocks.pop(number)
            pool.free(start, size)
            continue
        size = -(-asked // 512) * 512
        pool = small if size <= MIB else large
        if not pool.has_block_for(size):
            segment = (
                2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
            )
            if small.reserved + large.reserved + segment > capacity:
                small.release_empty_segments()
                large.release_empty_segments()
            if small.reserved + large.reserved + segment > capacity:
                return False
            pool.add_segment(segment)
        blocks[number] = pool, *pool.take(size)
    return True


class _Pool:
    def __init__(self, least_rest: int) -> None:
        """A block is split only if at least `least_rest` bytes remain."""
        self.least_rest, self.reserved, self._next_address = least_rest, 0, 0
        self._segments: dict[int, int] = {}  # the size of each, by its start
        self._by_size: list[tuple[int, int]] = []  # the size and the start of each free block
        self._size_from: dict[int, int] = {}
        self._size_until: dict[int, int] = {}

    def has_block_for(self, size: int) -> bool:
        return bool(self._by_size) and self._by_size[-1][0] >= size

    def add_segment(self, size: int) -> None:
        self._segments[self._next_address] = size
        self.free(self._next_address, size)
        # The gap keeps the blocks of two segments from merging.
        self.reserved, self._next_address = self.reserved + size, self._next_address + size + 1

    def take(self, size: int) -> tuple[int, int]:
        """Return the start and the size of the best fit."""
        found, start = self._by_size[bisect.bisect_left(self._by_size, (size, 0))]
        self._remove(start, found)
        if found - size < self.least_rest:
            return start, found
        self.free(start + size, found - size)
        return start, size

    def free(self, start: int, size: int) -> None:
        if before := self._size_until.get(start):
            self._remove(start - before, before)
            start, size = start - before, size + before
        if after := self._size_from.get(start + size):
            self._remove(start + size, after)
            size += after
        bisect.insort(self._by_size, (size, start))
        self._size_from[start] = self._size_until[start + size] = size

    def release_empty_segments(self) -> None:
        for size, start in list(self._by_size):
            if self._segments.get(start) == size:
                self._remove(start, size)
                self.reserved -= self._segments.pop(start)

    def _remove(self, start: int, size: int) -> None:
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        del self._size_from[start], self._size_until[start + size]
