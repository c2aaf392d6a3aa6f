"""Every shape gets a legal plan that covers it."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from normsurgery.backends import plans
from normsurgery.backends.plans import groups as group_plans
from normsurgery.backends.plans import rows as row_plans
from normsurgery.spec.formats import scale_block
from normsurgery.spec.geometry import Geometry

H100, TUNING = plans.Chip(), plans.Tuning()
sizes = st.one_of(st.integers(1, 70), st.integers(1, 70_000))
# All that a tuning file may hold.
choices = {
    name: st.sampled_from([getattr(TUNING, name), *others]) for name, others in plans.ALTERNATIVES.items()
}
tunings = st.builds(plans.Tuning, **choices)


def assert_legal(plan):
    tile = plan.tile
    assert 1 <= plan.programs < 2**31
    assert all(n >= 1 and n & (n - 1) == 0 for n in (tile.lines, tile.positions, tile.warps, tile.vector))
    assert tile.chunks * tile.lines * tile.positions <= 32768 and tile.warps <= 16


@settings(max_examples=500)
@given(sizes, st.integers(1, 64), st.integers(1, 700), sizes, st.booleans(), st.sampled_from([2, 4]), tunings)
@example(512, 32, 20, 1, True, 2, TUNING)
@example(1, 32, 4, 16128 * 1200, True, 2, TUNING)
@example(1, 2, 4, 2**30, False, 2, TUNING)
def test_group_plans(samples, groups, group, length, interleaved, itemsize, tuning):
    shape = Geometry(samples, groups * group, length, interleaved)
    if samples * shape.lines * length > 2**38:
        return
    on_chip = group_plans.plan_on_chip(shape, groups, itemsize, H100, tuning)
    plan = on_chip or group_plans.plan_split(shape, groups, itemsize, H100, tuning)
    assert_legal(plan)
    assert (plan.splits - 1) * plan.span < length <= plan.splits * plan.span
    assert (plan.tile.positions * shape.lines if interleaved else plan.tile.lines * length) < 2**31
    writing = plan.tile if plan.resident else group_plans.holding_blocks(plan.tile, 64)
    assert writing.positions >= min(64, length), "a block of 8-bit codes must fit in a chunk"
    if plan.tile.snapped:
        assert group * length % plan.tile.vector == plan.tile.positions % plan.tile.vector == 0
    if plan.resident:
        assert plan.tile.chunks * plan.tile.lines >= plan.slots * group and plan.tile.positions >= length
        assert plan.programs * plan.slots == samples * groups
    else:
        assert plan.span % (plan.tile.chunks * plan.tile.positions) == 0
    if plan.merges_itself:
        assert group_plans.overlap(shape.lines, group, plan.tile.lines).reach * plan.splits <= plan.merged


@settings(max_examples=300)
@given(sizes, sizes, st.sampled_from([2, 4]), tunings)
def test_row_plans(rows, width, itemsize, tuning):
    backward = row_plans.plan_backward(Geometry(1, rows, width, False), itemsize, 2 * itemsize, H100, tuning)
    for plan in (row_plans.plan_forward(Geometry(1, rows, width, False), itemsize, H100, tuning), backward):
        assert_legal(plan)
        assert plan.column_tiles * plan.tile.chunks * plan.tile.positions >= width
        assert plan.tile.positions >= min(scale_block(width), width)


@pytest.mark.parametrize("interleaved", [False, True])
def test_one_large_image_gives_every_sm_work(interleaved):
    assert (
        group_plans.plan_split(Geometry(1, 128, 512 * 512, interleaved), 32, 2, H100, TUNING).programs
        >= 3 * H100.sms
    )


@settings(max_examples=300)
@given(sizes, st.integers(1, 64), st.integers(1, 700), sizes, st.booleans(), st.sampled_from([2, 4]), tunings)
@example(64, 32, 4, 1024 * 1024, False, 2, TUNING)
def test_one_sample_decides_the_kernels(samples, groups, group, length, interleaved, itemsize, tuning):
    def compiled_for(samples):
        shape = Geometry(samples, groups * group, length, interleaved)
        arguments = shape, groups, itemsize, H100, tuning
        plan = group_plans.plan_on_chip(*arguments) or group_plans.plan_split(*arguments)
        rows = row_plans.plan_backward(shape._replace(samples=1, lines=samples), itemsize, 4, H100, tuning)
        return (
            plan.tile,
            plan.resident,
            plan.slots,
            plan.merged,
            plan.merges_itself,
            rows.splits,
            interleaved or rows.tile,
        )

    assert compiled_for(samples) == compiled_for(1)


def test_the_last_wave_is_nearly_full_unless_tuned_off():
    shape = Geometry(32, 320, 64 * 64, False)
    filled, plain = (
        group_plans.plan_split(shape, 32, 2, H100, TUNING._replace(fills_waves=on)) for on in (1, 0)
    )
    assert plain.programs == 640 and filled.programs / 528 / plans.ceil_div(filled.programs, 528) >= 0.85
