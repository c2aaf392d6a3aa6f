"""What tests ask of the process that compiles kernels. See the `uninterpreted` fixture."""

import contextlib
import io
import os
import re
import threading
import warnings
from unittest import mock

import torch
import triton
import triton.language as tl

from helpers.launches import replanned
from helpers.results import peak_bytes, run
from normsurgery import apply_low_precision_norm, backends
from normsurgery.backends import variants
from normsurgery.backends.on_triton import building, launch, row_kernels
from normsurgery.backends.on_triton.constants import constants
from normsurgery.backends.plans import Chip, Tile, Tuning
from normsurgery.backends.settings import override
from normsurgery.core.function import saved_by_norm
from normsurgery.kernel_tools.bench.models import UNet
from normsurgery.kernel_tools.inspection import machine_code
from normsurgery.kernel_tools.inspection.driver import Driver, compile_only
from normsurgery.kernel_tools.inspection.work import traffic
from normsurgery.kernel_tools.workloads import Workload, with_gradients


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


def unet_variants(batch):
    """The kernels that the first step of Stable Diffusion's UNet would compile."""
    built = []

    def note(kernel, arguments, tile):
        built.append(kernel.fn.__name__)
        return mock.Mock()

    with torch.device("meta"):
        model = apply_low_precision_norm(UNet().bfloat16(), backend="triton")
        inputs = torch.empty(batch, 4, 64, 64), torch.ones(batch), torch.empty(batch, 77, 768)
    with (
        mock.patch.object(Driver, "get_current_device", return_value=object()),  # so that none is built yet
        compile_only("sm_90"),
        mock.patch.multiple(building, build=note, compile_together=mock.Mock()),
    ):
        model(*(tensor.bfloat16() for tensor in inputs)).sum().backward()
    return built


def unet_bytes_over_floor(batch):
    with torch.device("meta"):
        model = apply_low_precision_norm(UNet().bfloat16(), backend="triton")
        inputs = torch.empty(batch, 4, 64, 64), torch.ones(batch), torch.empty(batch, 77, 768)
    with compile_only("sm_90"), override(builds=False), launch.recording() as launches:
        model(*(tensor.bfloat16() for tensor in inputs)).sum().backward()
    launches = [n for n in launches if n.name.startswith("group")]
    floor = sum(5 * n.operands["y_ptr"].nbytes for n in launches if "y_ptr" in n.operands)
    return sum(sum(traffic(n).values()) for n in launches) / floor


def kernels_that_evict(workload, evicts):
    with compile_only("sm_90"), override(tuning=Tuning(evicts=evicts)), launch.recording() as launches:
        step(workload)
    return [n.name for n in launches if "evict_first" in n.result.asm["ptx"]]


def compiled_in_threads(workload):
    """Return the kernels that the forward pass compiles in other threads, and what is printed meanwhile."""
    names, real, printed = [], building._compile, io.StringIO()

    def note(kernel, *rest):
        if threading.current_thread() is not threading.main_thread():
            names.append(kernel.fn.__name__)
        return real(kernel, *rest)

    with (
        compile_only("sm_90"),
        override(compiles_only=False),
        mock.patch.dict(os.environ, NORMSURGERY_SELF_CHECK="0"),
        mock.patch.multiple(building, _compile=note, SECONDS_BETWEEN_REPORTS=0),
        contextlib.redirect_stderr(printed),
    ):
        workload.ours(workload.empty_tensors("cpu"), backend="triton")
    return sorted(names), printed.getvalue()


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
        mock.patch.object(variants.launched, "unproven", []),
        mock.patch.multiple(torch.cuda, current_device=lambda: current[-1], device=switch),
        mock.patch.object(launch, "raw_stream", lambda index: f"stream {index}"),
    ):
        fixed, scalars = constants(Tile(1, 1, 1, 1)), {"rows": 1, "samples": 1, "eps": 0.0}
        launch.Launcher(row_kernels.row_forward, torch.device("cuda", 1), 1, fixed, **scalars).start(
            {"x_ptr": torch.empty(4)}
        )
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
