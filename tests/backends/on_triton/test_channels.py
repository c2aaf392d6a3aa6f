"""Contiguous images whose channels are no whole number of vectors, though their groups are."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.models import DEVICE
from helpers.results import assert_accurate, run
from normsurgery import backends
from normsurgery.backends.on_torch import pieces
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.plans import Chip, Tuning
from normsurgery.backends.settings import override
from normsurgery.kernel_tools.workloads import Workload
from normsurgery.spec import Saved

ON_CHIP, MANY_SPANS = (
    {},
    {"tuning": Tuning(resident_elements=8, tile_elements=512, thread_elements=32, merge_launch_bytes=0)},
)
ONE_SPAN = {
    "tuning": MANY_SPANS["tuning"]._replace(programs_per_sm=1, merge_launch_bytes=1 << 40),
    "chip": Chip(sms=1),
}
PLANS = {"on chip": ON_CHIP, "many spans": MANY_SPANS, "one span": ONE_SPAN}


def image(channels, length, groups=2):
    return Workload("groupnorm", (2, channels, length), groups, "silu", dtype=torch.float16)


@pytest.mark.each_value_once
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    "workload",
    [
        image(16, 13 * 19),
        image(20, 2 * 38),
        image(24, 62),
        image(16, 257),  # most lines end with their second span, and have nothing in the third
        image(8, 131).but(dtype=torch.float32),
    ],
    ids=str,
)
def test_vectors_that_reach_into_the_next_channel(workload, plan, kernels):
    with override(**PLANS[plan]), recording() as launches:
        assert_accurate(workload, backend="triton")
    tiles = [launch.constants.tile for launch in launches if launch.name.startswith("group")]
    assert {(tile.snapped, tile.vector * workload.dtype.itemsize) for tile in tiles} == {(True, 16)}
    assert ("group_forward" in kernels) == (plan == "on chip")


@pytest.mark.long
@settings(max_examples=8)
@given(st.sampled_from([4, 8, 12, 24]), st.integers(1, 3), st.integers(60, 200), st.sampled_from(list(PLANS)))
def test_any_length(kernels, group, groups, length, plan):
    with override(**PLANS[plan]):
        assert_accurate(image(group * groups, length, groups), backend="triton")


@pytest.mark.parametrize("plan", ["on chip", "one span"])
def test_nan_stays_in_its_channel_and_group(plan, kernels):
    workload = image(16, 131).but(activation=None)
    tensors = workload.random_tensors(DEVICE)
    tensors.dy[0, 1, 0] = tensors.dy[0, 7, -1] = torch.nan
    with override(**PLANS[plan]):
        _, dx, dw, db = run(workload, tensors, backend="triton")
    assert dw.isnan().nonzero().flatten().tolist() == db.isnan().nonzero().flatten().tolist() == [1, 7]
    assert dx[0, 8:].isfinite().all() and dx[1].isfinite().all()


@pytest.mark.each_value_once
@pytest.mark.parametrize("save_format", ["int8", "fp8"])
@pytest.mark.parametrize("workload", [image(32, 129), image(20, 76), image(24, 62)], ids=str)
def test_both_backends_keep_the_same_codes_and_read_each_others(workload, save_format, kernels, monkeypatch):
    """`backend="auto"` may build a forward kernel and fail to build the backward one."""
    monkeypatch.setattr(pieces, "CPU_PIECE" if DEVICE == "cpu" else "DEVICE_PIECE", 300)
    tensors = workload.random_tensors(DEVICE)
    x = tensors.x.detach() * 2 ** torch.randint_like(tensors.x, -6, 6)  # so that neighbouring scales differ
    spec = workload.but(activation=None).spec(tensors, save_format=save_format)
    source = Saved(x, None, x.new_zeros(4).float(), x.new_ones(4).float())
    both = [backends.choose(name, spec, x.device) for name in ("triton", "torch")]
    by_triton, by_torch = (stages.apply(source)[1] for stages in both)
    assert torch.equal(by_triton.values, by_torch.values) and torch.equal(by_triton.scales, by_torch.scales)
    assert torch.equal(*(stages.rebuild(by_triton) for stages in both))
