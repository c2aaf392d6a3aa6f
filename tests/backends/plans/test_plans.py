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
    assert tile.chunks * tile.lines * tile.positions <= (81920 if tile.packed else 32768) and tile.warps <= 16


@settings(max_examples=500)
@given(sizes, st.integers(1, 64), st.integers(1, 700), sizes, st.booleans(), st.sampled_from([2, 4]), tunings)
@example(512, 32, 20, 1, True, 2, TUNING)
@example(1, 32, 4, 16128 * 1200, True, 2, TUNING)
@example(1, 2, 4, 2**30, False, 2, TUNING)
def test_group_plans(samples, groups, group, length, interleaved, itemsize, tuning):
    shape = Geometry(samples, groups * group, length, interleaved)
    if samples * shape.lines * length > 2**38:
        return
    on_chip = group_plans.plan_on_chip(shape, groups, itemsize, itemsize, H100, tuning)
    plan = on_chip or group_plans.plan_split(shape, groups, itemsize, H100, tuning)
    assert_legal(plan)
    assert (plan.splits - 1) * plan.span < length <= plan.splits * plan.span
    assert (plan.tile.positions * shape.lines if interleaved else plan.tile.lines * length) < 2**31
    writing = plan.tile if plan.resident else group_plans.holding_blocks(plan.tile, 64)
    assert writing.positions >= min(64, length), "a block of 8-bit codes must fit in a chunk"
    if plan.tile.snapped:
        assert group * length % plan.tile.vector == plan.tile.positions % plan.tile.vector == 0
    if plan.resident:
        assert (
            plan.tile.chunks * plan.tile.lines >= plan.groups_per_tile * group
            and plan.tile.positions >= length
        )
        assert plan.programs * plan.groups_per_tile == samples * groups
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


@pytest.mark.parametrize(
    ("channels", "side", "interleaved", "forward", "backward", "switch"),
    [
        (320, 64, False, True, True, "packed_bytes"),
        (640, 64, False, True, False, "packed_bytes"),
        (960, 64, False, False, False, "packed_bytes"),
        (1280, 16, True, True, True, "interleaved_bytes"),
        (2560, 16, True, True, True, "interleaved_bytes"),
    ],
)
def test_packed_groups_stay_on_chip_unless_tuned_off(channels, side, interleaved, forward, backward, switch):
    def on_chip(chip, tuning):
        shape = Geometry(8, channels, side * side, interleaved)
        return [bool(group_plans.plan_on_chip(shape, 32, 2, read, chip, tuning)) for read in (2, 4)]

    assert on_chip(H100, TUNING) == [forward, backward]
    assert (
        on_chip(H100, TUNING._replace(**{switch: 0}))
        == on_chip(H100._replace(runs_ptx=False), TUNING)
        == [False] * 2
    )


def test_the_last_wave_is_nearly_full_unless_tuned_off():
    shape = Geometry(32, 320, 64 * 64, False)
    filled, plain = (
        group_plans.plan_split(shape, 32, 2, H100, TUNING._replace(fills_waves=on)) for on in (1, 0)
    )
    assert plain.programs == 640 and filled.programs / 528 / plans.ceil_div(filled.programs, 528) >= 0.85
