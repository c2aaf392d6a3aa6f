"""Helpers that several test files share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from normsurgery import backends, dispatch
from normsurgery.backends.on_cpu import calls
from normsurgery.backends.on_triton.launch import recording
from normsurgery.tools.accuracy import errors, relative_error
from normsurgery.tools.bench import norms
from normsurgery.tools.workloads import with_gradients

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = ("groupnorm", "layernorm", "rmsnorm")


class _Names(list):
    def append(self, launch):
        super().append(launch.name)  # not the launch, which would keep its tensors alive


@contextlib.contextmanager
def kernels_run():
    with recording(_Names()) as names:
        yield names


def forget_plans():
    """After a change to something that routes and plans take for fixed."""
    dispatch.known_routes.clear()
    backends._chosen.cache_clear()


@contextlib.contextmanager
def replanned(patch):
    try:
        with patch as patched:
            forget_plans()
            yield patched
    finally:
        forget_plans()


def without_cpu_kernels():
    return replanned(mock.patch.object(calls, "find", lambda *_: None))


def run(workload, tensors, **options):
    return with_gradients(workload.ours(tensors, **options), tensors)


def assert_accurate(workload, tensors=None, **options):
    """Values against float64, and the dtype of each. Returns y and the gradients."""
    tensors = tensors or workload.random_tensors(DEVICE)
    results = run(workload, tensors, **options)
    assert [r.dtype for r in results] == [workload.out_dtype, *(leaf.dtype for leaf in tensors.leaves())]
    assert not [e for e in errors(workload, tensors, results, options.get("save_format", "half")) if not e.ok]
    return results


def peak_bytes(function):
    """The most that the tensors which `function` allocates hold at once."""
    sizes, totals = {}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not operator.is_view:
                sizes[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            totals.append(sum(size for storage, size in sizes.items() if not storage.expired()))
            return result

    with Watch():
        function()
    return max(totals)


def randomised(model):
    """Ones and zeros in the norms hide faults."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, 1.0 if name.endswith("weight") else 0.0, 0.3)
    return model.to(DEVICE)


def small_net():
    """Takes `small_images`. It has a fusible GroupNorm, a LayerNorm and an RMSNorm, each with a consumer."""
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1), nn.Flatten()]
    return randomised(
        nn.Sequential(*layers, nn.LayerNorm(144), nn.Linear(144, 32), nn.RMSNorm(32), nn.Linear(32, 5))
    )


def small_images(batch=4):
    return torch.randn(batch, 3, 6, 6, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def autocast(dtype=torch.bfloat16):
    return torch.autocast(DEVICE, dtype or torch.bfloat16, enabled=dtype is not None)


def step(model, *inputs, dtype=None):
    """The output, then each parameter's gradient, under a loss that weights every element differently."""
    model.zero_grad()
    with autocast(dtype):
        y = model(*inputs)
    y = y if isinstance(y, torch.Tensor) else y[0]
    (y.float() * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sum().backward()
    return [y.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


def assert_same(found, expected, tolerance=2e-5):
    """Outputs, and all gradients taken together, by relative L2 error."""
    assert [t.shape for t in found] == [t.shape for t in expected]
    assert relative_error(found[0], expected[0]) <= tolerance
    if len(found) > 1:
        assert relative_error(flat(found[1:]), flat(expected[1:])) <= tolerance


def fused_in_kernels(model, *inputs, **keywords):
    """The activation of each GroupNorm launch in one forward pass."""
    with recording() as launches:
        model(*inputs, **keywords)
    return [n.constants.fields.activation for n in launches if n.name in ("group_forward", "group_apply")]


def install(folder, *packages):
    """For a package that must not be importable in other tests, or whose requirements clash with the stack's."""
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *packages)


def assert_identical(found, expected):
    assert len(found) == len(expected) and all(map(torch.equal, found, expected))


def flat(tensors):
    return torch.cat([t.float().flatten() for t in tensors])


# First line of a script that must work where normsurgery is not installed.
WITHOUT_NORMSURGERY = "import sys; sys.modules['normsurgery'] = None\n"


def python(*arguments, cwd=None, status=0, **environment):
    """Run Python on the source tree, and return what it printed."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), **environment}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def small_production_workloads():
    """One of each kind that `bench` and `tune` run on a GPU, at a size that the interpreter can run."""
    small = {}
    for workload in norms.workloads("cuda", quick=False):
        shape = [min(size, 4) for size in workload.shape]
        shape[-1], shape[1 if workload.by_channel else -1] = 8, 32
        small[workload.but(shape=tuple(shape), groups=min(workload.groups, 4))] = None
    return list(small)
