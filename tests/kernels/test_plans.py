"""Every shape gets a legal plan that covers it."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from normsurgery.backends import plans
from normsurgery.backends.contract import Geometry
from normsurgery.bench.norms import SWEEP

H100, TUNING = plans.Chip(), plans.Tuning()
sizes = st.one_of(st.integers(1, 70), st.integers(1, 70_000))
tunings = st.sampled_from([TUNING, *(TUNING._replace(**{name: v}) for name in SWEEP for v in SWEEP[name])])


def assert_legal(plan):
    tile = plan.tile
    assert 1 <= plan.programs < 2**31
    assert all(n >= 1 and n & (n - 1) == 0 for n in (tile.lines, tile.steps, tile.warps, tile.vector))
    assert tile.lines * tile.steps <= 32768 and tile.warps <= 16


@settings(max_examples=500)
@given(sizes, st.integers(1, 64), st.integers(1, 700), sizes, st.booleans(), st.sampled_from([2, 4]), tunings)
@example(512, 32, 20, 1, True, 2, TUNING)
@example(1, 32, 4, 16128 * 1200, True, 2, TUNING)
@example(1, 2, 4, 2**30, False, 2, TUNING)
def test_group_plans(samples, groups, group, length, interleaved, itemsize, tuning):
    shape = Geometry(samples, groups * group, length, interleaved)
    if samples * shape.lines * length > 2**38:
        return
    plan = plans.plan_groups(shape, groups, itemsize, H100, tuning)
    assert_legal(plan)
    assert (plan.splits - 1) * plan.span < length <= plan.splits * plan.span
    assert (plan.tile.steps * shape.lines if interleaved else plan.tile.lines * length) < 2**31
    assert plan.tile.steps >= min(64, length), "a block of 8-bit codes must fit in a tile"
    if plan.tile.snapped:
        assert group * length % plan.tile.vector == plan.tile.steps % plan.tile.vector == 0
        assert plan.resident or plan.tile.lines * length % plan.tile.vector == 0
    if plan.resident:
        assert plan.tile.lines >= plan.groups_per_tile * group and plan.tile.steps >= length
        assert plan.programs * plan.groups_per_tile == samples * groups


@settings(max_examples=300)
@given(sizes, sizes, st.sampled_from([2, 4]), tunings)
def test_row_plans(rows, width, itemsize, tuning):
    backward = plans.plan_row_backward(rows, width, itemsize, 2 * itemsize, H100, tuning)
    for plan in (plans.plan_row_forward(rows, width, itemsize, tuning), backward):
        assert_legal(plan)
        assert plan.column_tiles * plan.tile.steps >= width
        assert plan.resident or plan.tile.lines == 1


@pytest.mark.parametrize("interleaved", [False, True])
def test_one_large_image_gives_every_sm_work(interleaved):
    assert (
        plans.plan_groups(Geometry(1, 128, 512 * 512, interleaved), 32, 2, H100, TUNING).programs
        >= 4 * H100.sms
    )
