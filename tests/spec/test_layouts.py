"""Tensors that a kernel cannot read as they are get copied, or refused."""

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from helpers.launches import kernels_run
from helpers.models import DEVICE
from helpers.results import assert_accurate, assert_identical, run
from normsurgery.kernel_tools.accuracy import errors, relative_error
from normsurgery.kernel_tools.workloads import Workload

GROUP = Workload("groupnorm", (4, 16, 6, 6), 4)
LAYER, RMS = Workload("layernorm", (24, 200)), Workload("rmsnorm", (24, 200))
SMALL = [GROUP, LAYER, RMS]
small = pytest.mark.parametrize("workload", SMALL, ids=str)


@small
def test_misaligned_storage(workload, backend):
    tensors = workload.random_tensors(DEVICE)
    aligned = assert_accurate(
        workload, tensors, backend=backend
    )  # first, so that a stale kernel would be reused
    x = (
        torch.cat([tensors.x.new_zeros(1), tensors.x.detach().flatten()])[1:]
        .view(workload.shape)
        .requires_grad_()
    )
    assert x.data_ptr() % 16
    assert (
        relative_error(assert_accurate(workload, tensors._replace(x=x), backend=backend)[0], aligned[0])
        < 1e-3
    )


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


@pytest.mark.parametrize("unpack", [torch.Tensor.contiguous, with_gaps], ids=["contiguous", "with gaps"])
@pytest.mark.parametrize("save_format", ["half", "int8"])
def test_saved_tensors_that_come_back_with_other_strides(save_format, unpack, backend):
    """Offloading to pinned memory makes them contiguous, where blocks of 8-bit codes lie elsewhere."""
    workload = Workload("groupnorm", (1, 16, 14, 14), 2, channels_last=True)
    tensors = workload.random_tensors(DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
        results = run(workload, tensors, backend=backend, save_format=save_format)
    assert all(error.ok for error in errors(workload, tensors, results, save_format))


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("kind", ["groupnorm", "layernorm"])
def test_a_parameter_that_shrank_since_forward_is_refused(kind, name, backend):
    workload = Workload(kind, (2, 32, 32), 4)
    tensors = workload.random_tensors(DEVICE)
    y = workload.ours(tensors, backend=backend)
    getattr(tensors, name).data = torch.ones(16, device=DEVICE)
    with pytest.raises(RuntimeError, match=rf"{name} of a {kind} had shape \(32,\) .* shape \(16,\)"):
        y.backward(tensors.dy)


@pytest.mark.parametrize(
    ("workload", "field", "name"),
    [
        (LAYER, "x", "input"),
        (Workload("rmsnorm", (2, 4, 32), gate="silu"), "gate", "gate"),
        (GROUP.but(added=True), "add", "added term"),
    ],
    ids=str,
)
def test_an_operand_that_shrank_since_forward_reaches_no_kernel(workload, field, name, kernels):
    tensors = workload.random_tensors(DEVICE)
    workload.ours(tensors, backend="triton").backward(tensors.dy)
    y = workload.ours(tensors, backend="triton")
    shrunk, before = getattr(tensors, field), list(kernels)
    shrunk.data = shrunk.new_empty(1)
    with pytest.raises(RuntimeError, match=rf"the {name}.* but has shape \(1,\) in backward"):
        y.backward(tensors.dy)
    assert kernels == before


@pytest.mark.parametrize("negated", ["x", "weight", "bias", "dy"])
@pytest.mark.parametrize("workload", [GROUP, LAYER], ids=str)
def test_a_negated_view_has_its_own_sign(workload, negated, backend):
    tensors = workload.random_tensors(DEVICE)
    tensor = getattr(tensors, negated)
    view = torch._neg_view(-tensor.detach()).requires_grad_(tensor.requires_grad)
    found = run(workload, tensors._replace(**{negated: view}), backend=backend)
    assert_identical(found, run(workload, tensors, backend=backend))


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize(("freed", "name"), [("x", "input"), ("weight", "weight")])
@pytest.mark.parametrize("offset", [0, 8])
def test_freed_storage_reaches_no_kernel(freed, name, when, offset, kernels):
    tensors = LAYER.random_tensors(DEVICE)
    tensor = getattr(tensors, freed).detach()
    tensor = torch.cat([tensor.new_zeros(offset), tensor.flatten()])[offset:].view_as(tensor).requires_grad_()
    tensors = tensors._replace(**{freed: tensor})
    y = LAYER.ours(tensors, backend="triton")
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{name}, of shape .* is not allocated"):
        LAYER.ours(tensors, backend="triton") if when == "forward" else y.backward(tensors.dy)
    assert kernels == ["row_forward"]


@small
def test_real_tensors_under_a_fake_mode_reach_no_kernel(workload):
    tensors = workload.random_tensors(DEVICE)
    with kernels_run() as launched, FakeTensorMode(allow_non_fake_inputs=True):
        y = workload.ours(tensors, backend="triton")
    assert type(y) is FakeTensor and y.shape == workload.shape and not launched
