"""What tests ask of the process that compiles kernels. See the `uninterpreted` fixture."""

import contextlib
import io
import os
import re
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import torch
import triton
import triton.language as tl

from helpers.launches import replanned
from helpers.results import peak_bytes, run
from normsurgery import apply_low_precision_norm, backends
from normsurgery.backends.on_triton import building, launch, program
from normsurgery.backends.on_triton.rows import Rows
from normsurgery.backends.plans import Chip, Tuning
from normsurgery.backends.settings import override
from normsurgery.core.function import saved_by_norm
from normsurgery.kernel_tools.inspection import machine_code
from normsurgery.kernel_tools.inspection.driver import Driver, compile_only
from normsurgery.kernel_tools.inspection.work import traffic
from normsurgery.kernel_tools.workloads import Workload, with_gradients
from plain_models import UNet


def step(workload, device="meta", **options):
    tensors = workload.empty_tensors(device)
    return with_gradients(workload.ours(tensors, **{"backend": "triton", **options}), tensors)


def counts(workloads):
    """(kernel, programs, bytes) of each launch of each workload, compiling nothing."""

    counted = []
    with (
        compile_only("sm_90"),
        override(builds=False),
    ):
        for workload in workloads:
            with launch.recording() as launches:
                step(workload)
            counted.append([(n.name, n.programs, sum(traffic(n).values())) for n in launches])
    return counted


def distinct_kernels(workloads, target="sm_90"):
    with compile_only(target), launch.recording() as launches:
        for workload in workloads:
            step(workload)
    return len({id(made.result) for made in launches})


def peak_on_the_kernels(workload, **options):
    tensors = workload.empty_tensors("meta")
    with compile_only("sm_90"):
        return peak_bytes(lambda: run(workload, tensors, backend="triton", **options))


def unet_variants(shapes):
    """The kernels that each step of Stable Diffusion's UNet would compile, on latents of those shapes in turn."""
    built, by_step = [], []

    def note(order, in_background):
        built.append(order.kernel.fn.__name__)
        return mock.Mock()

    with torch.device("meta"):
        model = apply_low_precision_norm(UNet().bfloat16(), backend="triton")
    with (
        on_a_new_device(),
        mock.patch.multiple(building, build=note, compile_in_background=lambda order: None),
    ):
        for batch, *size in shapes:
            with torch.device("meta"):
                inputs = torch.empty(batch, 4, *size), torch.ones(batch), torch.empty(batch, 77, 768)
            model(*(tensor.bfloat16() for tensor in inputs)).sum().backward()
            by_step.append(built[sum(map(len, by_step)) :])
    return by_step


@contextlib.contextmanager
def on_a_new_device():
    """Nothing has been built for it yet."""
    with mock.patch.object(Driver, "get_current_device", return_value=object()), compile_only("sm_90"):
        yield


def python_calls_of_a_fused_group_norm():
    """The names of the library's functions that one steady forward pass enters. The driver stands for compiled code."""
    model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.SiLU())
    x, names = torch.randn(1, 8, 4, 4, requires_grad=True), []

    def note(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith("normsurgery") and "driver" not in module:
            names.append(frame.f_code.co_name)

    apply_low_precision_norm(model, backend="triton")
    with compile_only("sm_90"):
        model(x).sum().backward()
        sys.setprofile(note)
        model(x)
        sys.setprofile(None)
    return names


def kernels_that_evict(workload, evicts):
    with compile_only("sm_90"), override(tuning=Tuning(evicts=evicts)), launch.recording() as launches:
        step(workload)
    return [n.name for n in launches if "evict_first" in n.result.asm["ptx"]]


def forward_while_backward_compiles(workload):
    """Return the kernels that were compiled when forward returned, those in the end, and what was printed.

    Forward's own kernel is asked for twice if a thread begins on it first, so repeats are left out.
    """
    names, real, printed, may_end = [], building._compile, io.StringIO(), threading.Event()

    def note(order, *rest):
        name = order.kernel.fn.__name__
        if threading.current_thread() is not threading.main_thread() and "forward" not in name:
            assert may_end.wait(60)
            name += " in the background"
        compiled = real(order, *rest)
        names.append(name)
        return compiled

    with (
        on_a_new_device(),
        override(compiles_only=False),
        mock.patch.dict(os.environ, NORMSURGERY_SELF_CHECK="0"),
        mock.patch.multiple(building, _compile=note, SECONDS_BETWEEN_REPORTS=0, PARSES_IN_THREADS=True),
        contextlib.redirect_stderr(printed),
    ):
        workload.ours(workload.empty_tensors("cpu"), backend="triton")
        in_forward = sorted(set(names))
        may_end.set()
        wait(list(building._in_background))
    return in_forward, sorted(set(names)), printed.getvalue()


def threads_on_a_cold_kernel():
    """Return how many of four threads' launches ran, and how often their kernel was built."""
    workload, real, start = Workload("layernorm", (8, 40)), building.build, threading.Barrier(4)

    def slowly(*arguments):
        time.sleep(0.2)
        return real(*arguments)

    def call(_):
        with torch.no_grad():
            start.wait()
            workload.ours(workload.empty_tensors("cpu"), backend="triton")

    with (
        on_a_new_device(),
        mock.patch.object(building, "build", side_effect=slowly) as build,
        launch.recording() as launches,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(call, range(4)))
    return len(launches), build.call_count


def statistics_layouts(workload, save_format):
    """The thread layout of the tile that the forward kernel reads and adds up."""
    with compile_only("sm_90"), launch.recording() as launches:
        workload.ours(workload.empty_tensors("meta"), backend="triton", save_format=save_format)
    text = launches[0].result.asm["ttgir"]
    name = re.search(r"tt\.load.*tensor<\d+x\d+x!tt.ptr<\w+>, (#\w+)>", text).group(1)
    return re.search(rf"^{name} = (.*)", text, re.MULTILINE).group(1)


@triton.jit
def bad(x_ptr, total_ptr):
    x = tl.load(x_ptr + tl.arange(0, 8192)).to(tl.float64)
    tl.atomic_add(total_ptr, tl.sum(x * tl.sum(x)).to(tl.float32))


def bad_kernel_report():
    with compile_only("sm_90"):
        return machine_code.read(bad[(1,)](torch.empty(8192), torch.empty(1), num_warps=1))


def launch_from_another_device():
    """The device that is current when the launcher runs, and the stream it is given, for input on cuda:1."""
    current, seen = [0], []

    @contextlib.contextmanager
    def switch(index):
        current.append(index)
        yield
        current.pop()

    compiled = mock.MagicMock()
    compiled.run = lambda x, y, z, stream, *rest: seen.append((current[-1], stream))
    with (
        mock.patch.object(building, "build", return_value=compiled),
        mock.patch.object(launch, "_CALLS_LAUNCHER", True),
        mock.patch.object(torch.cuda, "device", switch),
        mock.patch.object(program, "QUICK_ALLOCATORS", {"cuda": lambda *_: None}),
        mock.patch.object(program, "current_gpu", lambda: current[-1]),
        mock.patch.object(launch, "raw_stream", lambda index: f"stream {index}"),
    ):
        workload = Workload("layernorm", (4, 8))
        tensors = workload.empty_tensors("cpu")
        planner = Rows(workload.spec(tensors), torch.device("cuda", 1), Chip(), Tuning())
        planned = planner.program("forward")
        planned.build()
        planned.run(tensors.inputs, tensors.parameters)
    return seen, current


def with_failing_build(error, backend, width):
    """A step on a pretend GPU."""
    with (
        compile_only("sm_90"),
        replanned(mock.patch.object(backends, "is_gpu", return_value=True)),
        mock.patch.object(building, "_load", side_effect=error),
    ):
        step(Workload("layernorm", (4, width)), "cpu", backend=backend)


def with_failing_launch(error):
    with (
        compile_only("sm_90"),
        mock.patch.object(building, "build", return_value=mock.Mock(**{"run.side_effect": error})),
    ):
        step(Workload("layernorm", (4, 88)))


def planned_for_a_larger_gpu():
    """Warnings over two steps on a pretend sm_86, and whether backward, which then runs on torch, is finite."""
    workload = Workload("layernorm", (64, 768), activation="gelu", residual=True)
    tensors = workload.random_tensors("cpu")
    with (
        compile_only("sm_86"),
        override(chip=Chip()),
        replanned(mock.patch.object(backends, "is_gpu", return_value=True)),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            y, total = workload.ours(tensors)
            saved = saved_by_norm(y.grad_fn)
            for unset in (saved.values, saved.mean, saved.rstd):  # the driver has run nothing
                unset.data.fill_(1)
            gradients = with_gradients((y, total), tensors)[1:]
    return [str(w.message) for w in caught], all(gradient.isfinite().all() for gradient in gradients)
