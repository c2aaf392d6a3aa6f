"""What tests ask of the PTX machine, in the process that compiles kernels."""

import torch
import triton
import triton.language as tl

import ptx_machine
from normsurgery import recomputing
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.plans import Chip
from normsurgery.backends.settings import override
from normsurgery.kernel_tools import check
from normsurgery.kernel_tools.accuracy import errors
from normsurgery.kernel_tools.inspection.driver import compile_only
from normsurgery.kernel_tools.workloads import with_gradients


def checked(case, target="sm_90"):
    """The outcome, and for each launch its programs and its trips."""
    with ptx_machine.executing(target) as runs, recording() as launches:
        outcome = check.check_case(case, "cpu")
    return outcome, [(n.name, n.programs, run.trips) for n, run in zip(launches, runs, strict=True)]


def launches_of(function, *arguments):
    with ptx_machine.executing() as runs:
        function(*arguments)
    return len(runs)


def rebuilt_under_other_plans(workload, tunings):
    """For each tuning in forward: the output, and what the next tuning rebuilds. Then the kernels that ran."""
    tensors, pairs = workload.random_tensors("cpu", mean=3), []
    with ptx_machine.executing() as runs:
        for first, second in zip(tunings, [*tunings[1:], tunings[0]]):
            with override(tuning=first), recomputing():
                y = workload.ours(tensors, backend="triton", recompute_output=True)
                consumer = y.sin()
            with override(tuning=second):
                pairs.append((y.detach(), consumer.grad_fn._saved_self.detach()))
    return pairs, {run.name for run in runs}


def outputs_by_storage(workload):
    tensors = workload.random_tensors("cpu")
    with ptx_machine.executing() as runs:
        found = [
            workload.ours(tensors, backend="triton", save_format=kept).detach() for kept in ("half", "int8")
        ]
    return found, len(runs)


@triton.jit
def copy(x_ptr, y_ptr, shift, CLAIMS_ALIGNMENT: tl.constexpr):
    at = shift + tl.arange(0, 1024)
    if CLAIMS_ALIGNMENT:
        at = tl.multiple_of(at, 16)
    tl.store(y_ptr + tl.arange(0, 1024), tl.load(x_ptr + at))


def copied(size, shift, claims_alignment):
    x, y = torch.arange(float(size)), torch.empty(1024)
    with ptx_machine.executing():
        copy[(1,)](x, y, shift, claims_alignment)
    return y


def launch_a_copy_for_fp32(x, runs):
    with ptx_machine.executing() if runs else compile_only("sm_90"):
        compiled = copy[(1,)](torch.ones(1024), torch.empty(1024), 0, False)
        compiled[1, 1, 1](x, torch.empty(1024), 0, False)


def on_hard_input(workload, moments, options):
    """Return the errors beyond their bounds, and the kernels that ran."""
    tensors = workload.random_tensors("cpu", *moments)
    if moments[1] == 0.5:
        tensors.x.detach()[0, 0, 0, 0], tensors.weight.detach()[1] = 300, 0
    with ptx_machine.executing(), override(chip=Chip(sms=1)), recording() as launches:
        results = with_gradients(workload.ours(tensors, backend="triton", **options), tensors)
    wrong = [e for e in errors(workload, tensors, results, options.get("save_format", "half")) if not e.ok]
    return wrong, [launch.name for launch in launches]


def groups_with_nan(workload):
    """Return which groups of y and of dx have NaN, after one is planted in the first."""
    tensors = workload.random_tensors("cpu")
    tensors.x.detach()[0, 0, 0, 0] = torch.nan
    with ptx_machine.executing():
        results = with_gradients(workload.ours(tensors, backend="triton"), tensors)
    return [result.reshape(workload.groups, -1).isnan().any(1).tolist() for result in results[:2]]
