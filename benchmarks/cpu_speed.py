"""The torch backend's forward + backward time over torch's, on a CPU, at every production shape."""

import ctypes
import math
import platform
import statistics
import warnings
from collections import defaultdict

import torch

from normsurgery import functional
from normsurgery.backends.on_cpu import build
from normsurgery.kernel_tools.bench.clock import Clock
from normsurgery.kernel_tools.bench.run import environment
from normsurgery.kernel_tools.workloads import ROW_WIDTHS, UNET_SHAPES, VAE_SHAPES, Workload
from normsurgery.tables import Table
from normsurgery.tools.progress import Progress

SMALL = 1_000_000  # elements
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def workloads():
    shapes = [(batch, channels, side, side) for channels, side in UNET_SHAPES for batch in (1, 8)]
    shapes += [(1, channels, side, side) for channels, side in VAE_SHAPES]
    images = [
        Workload("groupnorm", shape, activation=activation, channels_last=last)
        for last in (False, True)
        for activation in (None, "silu")
        for shape in shapes
    ]
    return images + [Workload(kind, (4096, w)) for kind in ("layernorm", "rmsnorm") for w in ROW_WIDTHS]


def ratio(workload, clock):
    """Both sides are called the same way, with nothing else inside the timing."""
    tensors = workload.random_tensors("cpu")
    call, leaves, name = workload.call(), tensors.leaves(), workload.kind.replace("norm", "_norm")
    arguments = (tensors.x, call.groups_or_shape, *leaves[1:], call.eps)
    ours, stock, grad = getattr(functional, name), getattr(torch.nn.functional, name), torch.autograd.grad
    runs = {
        "ours": lambda: grad(ours(*arguments), leaves, tensors.dy),
        "torch": lambda: grad(stock(*arguments), leaves, tensors.dy),
    }
    if call.activation:
        runs = {
            "ours": lambda: grad(ours(*arguments, activation="silu"), leaves, tensors.dy),
            "torch": lambda: grad(torch.nn.functional.silu(stock(*arguments)), leaves, tensors.dy),
        }
    times = clock.compare(runs)
    return times["ours"] / times["torch"], times["ours"] - times["torch"]


def table(cases, clock):
    found, progress = defaultdict(lambda: ([], [])), Progress(len(cases))
    for workload in cases:
        progress.step(workload)
        name = str(workload).replace(" " + "x".join(map(str, workload.shape)), "")
        found[name][math.prod(workload.shape) < SMALL].append(ratio(workload, clock))
    progress.close()

    def spread(results):
        ratios = [ratio for ratio, _ in results]
        return f"{statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f})" if ratios else ""

    rows = [
        (name, spread(large), spread(small), f"{max(gap for _, gap in large + small):+.2f}")
        for name, (large, small) in found.items()
    ]
    return Table(("mean (worst)", "a million elements or more", "fewer", "largest gap, ms"), rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Mismatch dtype")
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory. Otherwise one method's frees turn into the other's page faults.
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    print(table(workloads(), Clock("cpu", 0.3)))
    print(environment("cpu")["hardware"], f"No C++ kernels: {build.why_not()}" if build.why_not() else "")
