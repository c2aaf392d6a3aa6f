"""Launches go to the right device, compile few variants, and can be captured."""

import pytest
import torch

from helpers import compiled_work
from normsurgery.backends.on_triton.building import TRITON_VERSION
from normsurgery.kernel_tools.workloads import Workload


def image(*shape, channels_last=False):
    return Workload("groupnorm", shape, activation="silu", channels_last=channels_last)


@pytest.mark.skipif(TRITON_VERSION < (3, 6), reason="an older Triton compiles one kernel at a time")
def test_forward_waits_only_for_its_own_kernel_and_not_in_silence(uninterpreted):
    workload = image(2, 14, 4, 4).but(groups=2)
    in_forward, in_the_end, printed = uninterpreted(compiled_work.forward_while_backward_compiles, workload)
    assert in_forward == ["group_forward"] and "normsurgery is compiling kernels" in printed
    assert in_the_end == ["group_backward in the background", "group_forward", "merge_sums in the background"]


@pytest.mark.both_stacks("only the newer Triton compiles in the background")
def test_threads_wait_for_a_cold_kernel(uninterpreted):
    assert uninterpreted(compiled_work.threads_on_a_cold_kernel) == (4, 1)


def test_a_unet_compiles_few_kernels_and_none_for_another_batch(uninterpreted):
    """Six are for residual sums, which this UNet fuses and diffusers' does not."""
    shapes = [(8, 64, 64), (1, 64, 64), (3, 64, 64), (32, 64, 64), (8, 56, 72), (8, 48, 80)]
    first, *batches, uneven, wide = uninterpreted(compiled_work.unet_variants, shapes)
    assert 20 < len(first) <= 36 + 6 and batches == [[]] * 3 and len(first + uneven + wide) <= 55 + 6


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
    assert uninterpreted(compiled_work.distinct_kernels, sizes, "gfx942") == 6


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
