"""Launches go to the right device, compile few variants, and can be captured."""

import pytest
import torch

from helpers import compiled_work
from normsurgery.backends.on_triton.building import TRITON_VERSION
from normsurgery.kernel_tools.workloads import Workload


def image(*shape, channels_last=False):
    return Workload("groupnorm", shape, activation="silu", channels_last=channels_last)


@pytest.mark.skipif(TRITON_VERSION < (3, 6), reason="an older Triton compiles one kernel at a time")
def test_a_calls_kernels_are_compiled_together_and_not_in_silence(uninterpreted):
    names, printed = uninterpreted(compiled_work.compiled_in_threads, image(2, 14, 4, 4).but(groups=2))
    assert names == ["group_backward", "group_forward", "merge_sums"]
    assert "normsurgery is compiling kernels" in printed


@pytest.mark.parametrize(("batch", "most"), [(1, 58), (8, 58), (32, 58)])
def test_a_unets_first_step_compiles_few_variants(batch, most, uninterpreted):
    """Of those, six are for fused residual sums, and eight or more for fused time embeddings."""
    built = uninterpreted(compiled_work.unet_variants, batch)
    assert built.count("row_forward") == built.count("row_backward") == 2 * 3
    assert 20 < len(built) <= most


@pytest.mark.both_stacks("each Triton's launcher takes other arguments")
def test_new_batch_sizes_and_lengths_compile_nothing(uninterpreted):
    sequences = [
        Workload("layernorm", (batch, length, 320)) for batch in (1, 3, 16) for length in (1, 16, 77, 1023)
    ]
    assert uninterpreted(compiled_work.distinct_kernels, sequences) == 3
    images = [image(batch, 960, height, 64) for batch in (1, 2, 7, 16) for height in (64, 72, 96)]
    assert uninterpreted(compiled_work.distinct_kernels, images) == 4


@pytest.mark.skipif(TRITON_VERSION < (3, 6), reason="a target of the current stack")
def test_amd_does_not_reuse_32_bit_addressing_beyond_2_gib(uninterpreted):
    sizes = [Workload("layernorm", (rows, 256)) for rows in (1024, 2**23 + 16)]
    assert uninterpreted(compiled_work.distinct_kernels, sizes, "gfx942") == 5


@pytest.mark.both_stacks("each Triton's launcher takes other arguments")
def test_launch_goes_to_the_inputs_device_and_stream(uninterpreted):
    assert uninterpreted(compiled_work.launch_from_another_device) == ([(1, "stream 1")], [0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("workload", [image(2, 320, 64, 64), Workload("layernorm", (4096, 768))], ids=str)
def test_a_cuda_graph_captures_forward_and_backward(workload, kernels):
    from helpers.results import assert_identical, run

    run(workload, workload.random_tensors("cuda"))  # compiles
    tensors, graph = workload.random_tensors("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run(workload, tensors)
    for seed in (1, 2):
        others = workload.random_tensors("cuda", seed=seed)
        for captured, other in zip(tensors, others):
            captured.detach().copy_(other)
        graph.replay()
        assert_identical(found, run(workload, others))
