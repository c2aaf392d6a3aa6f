"""The checks that the interpreter adds must be able to fail."""

import pytest
import torch
import triton
import triton.language as tl

from helpers.results import run
from normsurgery.backends.on_triton.constants import INTERPRETED
from normsurgery.backends.on_triton.interpreter import interpret
from normsurgery.backends.on_triton.launch import recording
from normsurgery.kernel_tools.inspection.work import traffic
from normsurgery.kernel_tools.workloads import Workload

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="the kernels run on a GPU")


@triton.jit
def copy(x_ptr, y_ptr, FAULT: tl.constexpr):
    at = tl.arange(0, 256)
    x = tl.load(x_ptr + at, at < 255) if FAULT == "no other" else tl.load(x_ptr + at)
    if FAULT == "narrow sum":
        x = x.to(tl.float16) + x.to(tl.float16)
    target = x_ptr if FAULT == "overwrite" else y_ptr
    if FAULT == "shared element":
        at = at // 2
    tl.store(target + at + (FAULT == "stray"), x.to(target.dtype.element_ty))


@pytest.mark.both_stacks("our patches use the interpreter's private names")
def test_bf16_rounds_to_nearest_as_hardware_does():
    x, y = torch.randn(256), torch.empty(256, dtype=torch.bfloat16)
    assert interpret(copy, 1, (x, y, "")) == {"x_ptr": 1024, "y_ptr": 512}
    assert torch.equal(y, x.bfloat16())


@pytest.mark.both_stacks("our patches use the interpreter's private names")
@pytest.mark.parametrize(
    ("fault", "programs", "message"),
    [
        ("stray", 1, "out-of-bounds store"),
        ("overwrite", 1, "both read and written"),
        ("", 2, "written twice"),
        ("shared element", 1, "written twice"),
        ("no other", 1, "no `other`"),
        ("narrow sum", 1, "arithmetic in 16 bits"),
    ],
)
def test_faults_are_caught(fault, programs, message):
    with pytest.raises(Exception, match=message):
        interpret(copy, programs, (torch.randn(256), torch.empty(256), fault))


@pytest.mark.long_if("20500")
@pytest.mark.each_value_once
@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize(
    "workload",
    [
        Workload("groupnorm", (2, 20, 8, 8), 2, "silu"),
        Workload("groupnorm", (1, 72, 20, 20), 2, "silu", channels_last=True),
        Workload("groupnorm", (1, 72, 40, 40), 6, channels_last=True),
        Workload("groupnorm", (2, 20, 4, 19), 2),
        Workload("groupnorm", (1, 6, 64, 64), 1),
        Workload("layernorm", (70, 96)),
        Workload("layernorm", (2, 20500)),
    ],
    ids=str,
)
def test_counted_bytes_are_the_bytes_that_the_kernels_move(workload, save_format, kernels):
    with recording() as launches:
        run(workload, workload.random_tensors("cpu"), backend="triton", save_format=save_format)
    shared = {"weight_ptr", "bias_ptr", "mean_ptr", "rstd_ptr"}
    for launch in launches:
        ignored = shared | ({"sums_ptr"} if launch.name == "group_input_gradient" else set())
        counted = {name: size for name, size in traffic(launch).items() if name not in ignored}
        assert counted == {name: launch.result[name] for name in counted}, launch.name
