"""The model of torch's caching allocator."""

import pytest
import torch
from hypothesis import given, strategies

from helpers.models import DEVICE
from normsurgery.tools.fitting.allocator import MIB, bytes_needed, is_served, most_alive


@pytest.mark.parametrize(
    ("events", "mebibytes"),
    [
        ([(1, 1), (2, MIB)], 2),  # small ones share a segment
        ([(1, 2 * MIB), (2, 9 * MIB), (3, 9 * MIB)], 20),  # and so do middling ones
        ([(1, 11 * MIB)], 12),
        ([(1, 100 * MIB), (1, 0), (2, 200 * MIB)], 200),  # an empty segment is given back
        ([(1, 100 * MIB), (1, 0), (2, 30 * MIB), (3, 200 * MIB)], 300),  # but not one that a block pins
        (
            [
                (1, 90 * MIB),
                (1, 0),
                (2, 30 * MIB),
                (3, 30 * MIB),
                (2, 0),
                (3, 0),
                (4, 10 * MIB),
                (5, 80 * MIB),
            ],
            90,
        ),
    ],
)
def test_the_least_capacity(events, mebibytes):
    assert is_served(events, mebibytes * MIB) and not is_served(events, mebibytes * MIB - 1)


@strategies.composite
def traces(draw):
    events, alive = [], []
    for number, size in enumerate(
        draw(strategies.lists(strategies.integers(1, 99), min_size=1, max_size=30))
    ):
        events.append((number, size**4))
        alive.append(number)
        if draw(strategies.booleans()):
            events.append((alive.pop(draw(strategies.integers(0, len(alive) - 1))), 0))
    return events


@given(traces(), strategies.integers(-MIB, 999 * MIB))
def test_the_need_is_within_the_budget_exactly_if_the_budget_serves(events, budget):
    needed = bytes_needed(events, budget)
    assert is_served(events, needed) and needed >= most_alive(events)
    assert (needed <= budget) == is_served(events, budget)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_against_the_real_allocator():
    events = [(1, 100 * MIB), (1, 0), (2, 30 * MIB), (3, 200 * MIB), (4, 3 * MIB), (5, 11 * MIB)]
    torch.cuda.empty_cache()
    before, held = torch.cuda.memory_reserved(), {}
    with torch.cuda.stream(torch.cuda.Stream()):  # so that no block of an earlier test serves
        for number, size in events:
            held[number] = torch.empty(size, dtype=torch.uint8, device="cuda") if size else None
    assert torch.cuda.memory_reserved() - before == 300 * MIB and is_served(events, 300 * MIB)
