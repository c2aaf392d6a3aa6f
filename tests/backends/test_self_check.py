"""The comparison behind the self-check: it finds one wrong element, raises no false alarm, and takes little memory.

test_hard_inputs.py runs it on each of its inputs too.
"""

import contextlib
from unittest import mock

import pytest
import torch

from helpers.launches import checking_every_launch
from helpers.models import DEVICE
from helpers.results import run
from normsurgery import _compat
from normsurgery.backends import self_check
from normsurgery.backends.on_torch.norms import OnOperators
from normsurgery.kernel_tools.workloads import Workload
from normsurgery.spec import Inputs, Outputs, layouts
from normsurgery.tools.memory import Allocations

FP32 = torch.float32
FORMS = [
    Workload("groupnorm", (2, 8, 40, 40), 2, "silu", dtype=FP32, autocast=torch.bfloat16),
    Workload("groupnorm", (2, 8, 26, 38), 2, channels_last=True),
    Workload("layernorm", (60, 96), residual=True),
    Workload("rmsnorm", (2, 9, 3, 64), gate="silu", gate_first=True, row_groups=True),
    Workload("layernorm", (2, 20, 128), gate="sigmoid"),
    Workload("rmsnorm", (2, 96, 3, 4, 6), activation="silu", channels_first=True),
]
MODULATED = [FORMS[0].but(modulated=True), Workload("layernorm", (3, 5, 64), modulated=True)]


def stages(workload, save_format="half"):
    """The spec, and the arguments and the right result of each stage."""
    tensors = workload.random_tensors(DEVICE)
    spec = workload.spec(tensors, save_format=save_format)
    backend, inputs = (
        OnOperators(spec, tensors.x.device),
        Inputs(tensors.x, tensors.residual, gate=tensors.gate),
    )
    calls = {"forward": layouts.dense_operands(spec, inputs, tensors.parameters)}
    with torch.no_grad():
        saved = backend.forward(*calls["forward"])[1]
        calls |= {"backward": (saved, Outputs(tensors.dy, tensors.of_sum)), "rebuild": (saved,)}
        if workload.kind == "groupnorm":
            means = backend.sums(saved, tensors.dy)[0] / backend.count
            calls |= {"moments": (tensors.x,), "apply": (saved._replace(values=tensors.x, scales=None),)}
            calls |= {"sums": (saved, tensors.dy), "input_gradient": (saved, tensors.dy, means)}
        return spec, {name: (given, getattr(backend, name)(*given)) for name, given in calls.items()}


@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize("workload", FORMS, ids=str)
def test_one_wrong_element_of_any_result_is_found(workload, save_format):
    spec, results = stages(workload, save_format)
    for stage, (arguments, result) in results.items():

        def verdict(stage=stage, arguments=arguments, result=result):
            return self_check.compare(spec, torch.device(DEVICE), stage, arguments, result)

        assert verdict() == ("", True), stage
        given = {id(leaf) for leaf in _compat.tree_leaves(arguments)}
        made = [t for t in _compat.tree_leaves(result) if t is not None and id(t) not in given]
        assert made
        for tensor in made:
            last = tensor.data[(-1,) * tensor.dim()]
            right, far = last.clone(), 0.2 * tensor.float().abs().max()
            for wrong in [right + far, torch.nan] if tensor.is_floating_point() else [right ^ 64]:
                last.fill_(wrong)
                assert verdict().faults, (stage, tensor.shape, wrong)
            last.copy_(right)


@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize("workload", [*FORMS, *MODULATED], ids=str)
def test_tensors_that_prove_nothing_are_replaced_and_use_no_random_numbers(workload, save_format, kernels):
    tensors = workload.random_tensors(DEVICE).map(
        lambda t: torch.zeros_like(t, requires_grad=t.requires_grad)
    )
    state = torch.get_rng_state()
    with checking_every_launch() as verdicts:
        run(workload, tensors, backend="triton", save_format=save_format)
    assert verdicts == [("", False), ("", True)] * 2 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
@pytest.mark.parametrize("kind", ["groupnorm", "layernorm"])
def test_an_input_on_the_kink_of_a_relu_is_no_alarm(kind, activation, kernels):
    """Each bias cancels one rounded product, so only an exact multiply-add gives the kernel's sign there."""
    workload = Workload(kind, (1, 64, 64), 1, activation, dtype=FP32)
    tensors = workload.random_tensors(DEVICE)
    scaled = workload.but(activation=None).ours(tensors._replace(bias=None), backend="triton")
    tensors.bias.data = -scaled[0].diagonal().detach().clone()
    with checking_every_launch() as verdicts:
        run(workload, tensors, backend="triton")
    assert verdicts == [("", True)] * 2


@pytest.mark.parametrize(("mean", "std"), [(0, 0), (1000, 0), (0, 1e-25), (0, 1e19), (1e30, 1e30)])
@pytest.mark.parametrize("workload", [w.but(autocast=None) for w in FORMS[2:5]], ids=str)
def test_extreme_scales_are_no_alarm(workload, mean, std, kernels):
    with checking_every_launch() as verdicts:
        run(workload.but(eps=0.0), workload.random_tensors(DEVICE, mean, std), backend="triton")
    assert len(verdicts) >= 2 and not any(verdict.faults for verdict in verdicts)


@pytest.mark.parametrize(
    "workload",
    [
        Workload("groupnorm", (1, 2, 1024, 1024), 1, "silu"),
        Workload("groupnorm", (2, 64, 128, 128), activation="relu", channels_last=True),
        Workload("layernorm", (2048, 1024), residual=True),
        Workload("rmsnorm", (2, 4096, 256), gate="silu", gate_first=True),
    ],
    ids=str,
)
def test_it_adds_under_a_twentieth_to_the_peak_of_a_single_norm(workload):
    spec, results = stages(workload)
    arguments, gradients = results["backward"]
    alive = [results["forward"][1][0], arguments, gradients]
    peak = sum(t.nbytes for t in _compat.tree_leaves(alive) if t is not None)
    with (
        mock.patch.object(_compat, "outside_any_mode", contextlib.nullcontext),
        mock.patch.object(torch.cuda, "memory_allocated", return_value=peak),
        Allocations() as allocations,
    ):
        for stage in ("forward", "backward"):
            assert self_check.compare(spec, torch.device(DEVICE), stage, *results[stage]) == ("", True)
    assert 0 < allocations.peak < 0.05 * peak
