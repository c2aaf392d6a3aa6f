"""Sharded norms and DTensors, on real processes."""

import pytest
import torch

from helpers import rank_work
from helpers.ranks import Ranks
from helpers.selection import long
from normsurgery.distributed import sharded_group_norm
from normsurgery.kernel_tools.workloads import Workload

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
IMAGE = Workload("groupnorm", (2, 12, 12, 10), 3, "silu")
backends = pytest.mark.parametrize("name", ["triton", "torch"])


@pytest.mark.each_value_once
@backends
@pytest.mark.parametrize(
    ("workload", "rows", "settings"),
    [
        (IMAGE, [6, 6], {}),
        (IMAGE.but(dtype=FP16, channels_last=True), [1, 7, 4], {"step": 50}),
        (IMAGE.but(weight_dtype=BF16), [5, 0, 7, 0], {"step": 3}),
        (IMAGE.but(activation=None), [0, 12], {"reduce": False}),
        (IMAGE.but(dtype=FP32, activation=None), [3, 4, 5], {"mean": 1000}),
        (IMAGE.but(dtype=FP32, autocast=BF16), [3, 3, 3, 3], {"mean": 1000, "step": 20}),
        *long((Workload("groupnorm", (1, 4, 150, 128), 1, dtype=FP16), [70, 80], {"mean": 200, "step": 100})),
        (Workload("groupnorm", (1, 8, 5, 4, 6), 2, "gelu", channels_last=True), [2, 2, 1], {}),
        (IMAGE, [8, 0, 4], {"save_format": "int8"}),
        (IMAGE, [5, 7, 0], {"recompute_output": True}),
    ],
    ids=str,
)
def test_plain_shards_match_unsharded_float64(workload, rows, settings, name, ranks):
    for forward, backward in ranks(len(rows)).run(
        rank_work.plain_shards, workload, rows, backend=name, **settings
    ):
        assert len(forward) == len(backward) == 1


def test_messages_do_not_grow_with_the_image(ranks):
    small, large = (
        ranks(2).run(rank_work.plain_shards, IMAGE.but(shape=(2, 12, 2 * n, 10)), [n, n], backend="torch")
        for n in (2, 200)
    )
    assert small == large and max(small[0][0] + small[0][1]) < 150


@backends
def test_groups_within_the_world(name, ranks):
    ranks(4).run(rank_work.in_subgroups, backend=name)


@pytest.mark.parametrize(
    ("change", "its_own", "the_others"),
    [
        ({"weight": torch.ones(7)}, "weight must have shape", "rank 2 of the group has bad arguments"),
        ({"num_groups": 3}, "not divisible", "rank 2 of the group has bad arguments"),
        ({"backend": "gpu"}, "backend cannot be", "rank 2 of the group has bad arguments"),
        ({"local": torch.ones(2, 8, 3).long()}, "not torch.int64", "rank 2 of the group has bad arguments"),
        ({"num_groups": 4}, "disagree on num_groups (by rank: 2, 2, 4)", None),
        ({"eps": 0.1}, "disagree on eps", None),
        ({"activation": "relu"}, "disagree on activation", None),
        ({"weight": torch.ones(8)}, "disagree on needs_gradients", None),
        ({"reduce_param_grads": False}, "disagree on reduced_gradients", None),
    ],
)
def test_bad_arguments_on_one_rank_fail_on_all(change, its_own, the_others, ranks):
    if ranks(3).device != "cpu":
        pytest.skip("on GPUs a disagreement ends the process")
    *others, last = ranks(3).run(rank_work.last_rank_differs, change)
    assert its_own in last and all((the_others or its_own) in message for message in others)


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="NCCL ends this at its timeout")
@pytest.mark.slow
def test_different_batch_sizes_end_in_the_transports_error():
    doomed = Ranks(2)
    try:
        futures = [pool.submit(rank_work.batch_sizes_differ) for pool in doomed.pools]
        assert all(future.exception(timeout=60) for future in futures)
    finally:
        doomed.close()


def test_under_torch_compile(ranks):
    ranks(2).run(rank_work.compiled_sharded_norms)


def test_training_on_a_shard_from_inference_mode(ranks):
    for ordinary, frozen in ranks(2).run(rank_work.gradients_of_frozen_features):
        assert any(ordinary) and frozen == ordinary


def test_clear_errors(ranks):
    with pytest.raises(RuntimeError, match="init_process_group"):
        sharded_group_norm(torch.ones(1, 2, 3), 1)
    with pytest.raises(RuntimeError, match="no second derivative"):
        ranks(2).run(rank_work.second_derivative)
    with pytest.raises(ValueError, match="splits a group of 4"):
        ranks(2).run(rank_work.dtensor_input, IMAGE, (2,), (1,), "plain", "torch")


@pytest.mark.each_value_once
@backends
@pytest.mark.parametrize(
    ("workload", "mesh", "dims", "parameters", "in_forward", "in_backward"),
    [
        (IMAGE, (3,), (3,), "plain", 1, 2),
        (IMAGE.but(shape=(2, 12, 2, 10)), (4,), (2,), "replicated", 1, 2),  # two shards are empty
        (IMAGE.but(dtype=FP32, autocast=FP16), (2, 2), (2, 3), "replicated", 1, 2),
        (IMAGE.but(channels_last=True), (2, 2), (0, 2), "plain", 1, 2),
        (IMAGE.but(shape=(1, 12, 5, 3)), (2, 2), (0, 2), "plain", 1, 2),  # one pair has no sample
        (IMAGE, (2, 2), (None, 2), "replicated", 1, 2),
        (IMAGE, (2, 2, 1), (2, 3, 0), "plain", 1, 2),
        (IMAGE, (2,), (0,), "plain", 0, 1),
        (IMAGE, (3,), (1,), "plain", 0, 1),
        (IMAGE, (3,), (1,), "sharded", 0, 0),
        (IMAGE.but(groups=4), (2, 2), (1, 2), "sharded", 1, 2),
        (IMAGE, (2,), (None,), "replicated", 0, 0),
        (Workload("layernorm", (2, 7, 24)), (2, 2), (0, 1), "replicated", 0, 1),
        (Workload("rmsnorm", (2, 7, 24)), (3,), (1,), "plain", 0, 1),
    ],
    ids=str,
)
def test_dtensors(workload, mesh, dims, parameters, in_forward, in_backward, name, ranks):
    results = ranks(torch.Size(mesh).numel()).run(
        rank_work.dtensor_input, workload, mesh, dims, parameters, backend=name
    )
    assert max(len(forward) for forward, _ in results) == in_forward
    assert max(len(backward) for _, backward in results) == in_backward
    assert all(
        size < 150 for forward, backward in results for size in forward + backward
    )  # never the activation


@backends
def test_torchs_sequence_parallel(name, ranks):
    ranks(2).run(rank_work.sequence_parallel, backend=name)


@backends
def test_training_on_a_data_by_spatial_mesh_matches_one_process(name, ranks):
    ranks(4).run(rank_work.train_dtensors_on_data_by_space, backend=name)
    for wrapper in ("ddp", "fsdp2"):
        ranks(4).run(rank_work.train_on_data_by_space, wrapper, backend=name)
