"""Surgery under DDP and FSDP, on real processes."""

import pytest

from helpers import rank_work

backends = pytest.mark.parametrize("name", ["triton", "torch"])


@pytest.mark.each_value_once
@pytest.mark.parametrize(("name", "recompute"), [("triton", False), ("torch", True)])
@pytest.mark.parametrize("surgery_first", [True, False])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_data_parallel_gives_the_single_process_gradients(wrapper, surgery_first, name, recompute, ranks):
    ranks(2).run(rank_work.data_parallel, wrapper, surgery_first, backend=name, recompute_output=recompute)


@pytest.mark.each_value_once
@pytest.mark.older_stack("it needs Composer")
@backends
def test_fsdp1_as_composer_wraps_it(name, ranks):
    pytest.importorskip("composer")
    ranks(2).run(rank_work.fsdp1_as_composer_wraps, backend=name, recompute_output=True)


@pytest.mark.parametrize("surgery_first", [True, False])
def test_equal_blocks_under_fsdp2_compile_to_one_graph(surgery_first, ranks):
    assert ranks(2).run(rank_work.equal_blocks_under_fsdp2, surgery_first) == [[True]] * 2


@pytest.mark.each_value_once
@pytest.mark.older_stack("it needs Composer")
@pytest.mark.parametrize("wrapper", ["original", "flat", "fsdp2"])
@pytest.mark.parametrize("event", ["before_load", "after_load"])
def test_composers_load_events_come_after_fsdp_wrapping(event, wrapper, ranks):
    pytest.importorskip("composer")
    ranks(2).run(rank_work.composer_after_wrapping, event, wrapper, backend="triton", recompute_output=True)
