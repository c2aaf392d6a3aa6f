"""Kernels that are wrong or cannot be built, on the PTX machine as a pretend GPU. See the `uninterpreted` fixture."""

import contextlib
import itertools
import os
import re
import subprocess
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import ptx_machine
from helpers.launches import replanned
from helpers.models import randomised, step
from normsurgery import apply_low_precision_norm, backends, notices, summary
from normsurgery.backends import guard, self_check
from normsurgery.backends.on_triton import building
from normsurgery.kernel_tools.accuracy import relative_error
from normsurgery.kernel_tools.inspection.driver import Driver
from ptx_machine import driver

_devices = itertools.count()


class Step(NamedTuple):
    error: float  # the largest of the output and of each gradient, against stock
    kernels: list[str]
    checks: int
    warnings: list[str]
    notes: list[str]  # what `summary` says of each norm that has fallen back
    headline: str


@contextlib.contextmanager
def new_gpu():
    """Nothing has been built on it. Yields a function that trains a model on it for one step."""
    with (
        mock.patch.object(Driver, "get_current_device", return_value=f"GPU {next(_devices)}"),
        ptx_machine.executing() as runs,
        replanned(mock.patch.object(backends, "is_gpu", return_value=True)),
        mock.patch.dict(guard._fallen_back, clear=True),
        mock.patch.object(notices, "_given", set()),
        mock.patch.object(building, "_without_headers", []),
        mock.patch.object(self_check, "compare", wraps=self_check.compare) as compare,
    ):

        def train(rows=6, backend="auto", scale=1.0):
            torch.manual_seed(0)
            layers = nn.LayerNorm(32), nn.Linear(32, 16), nn.RMSNorm(16)
            model, x = randomised(nn.Sequential(nn.Linear(32, 32), *layers)).cpu(), torch.randn(rows, 32)
            model.register_forward_hook(lambda module, inputs, y: y * scale)
            expected = step(model, x)
            runs.clear(), compare.reset_mock()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = step(apply_low_precision_norm(model, backend=backend), x)
            report = summary(model)
            return Step(
                max(map(relative_error, found, expected)),
                [run.name for run in runs],
                compare.call_count,
                [str(warning.message) for warning in caught],
                [entry.reason if "falls back" in entry.reason else "" for entry in report],
                report.headline(),
            )

        yield train


def miscompiling(kernel):
    """In the LayerNorm's variant of that kernel, each multiply-add has become a product."""
    real = driver._execute

    def execute(ptx, run, grid, arguments):
        if run.name == kernel and arguments[0][1].shape[-1] == 32:
            ptx = re.sub(r"fma(\.rn\.f32[^;]*),[^,;]*;", r"mul\1;", ptx)
        real(ptx, run, grid, arguments)

    return mock.patch.object(driver, "_execute", execute)


def steps(*settings, wrong=None, **environment):
    with new_gpu() as train, miscompiling(wrong), mock.patch.dict(os.environ, environment):
        return [train(**each) for each in settings]


def steps_around_a_capture(backend, scale):
    with new_gpu() as train:
        with mock.patch.object(guard, "is_capturing", return_value=True):
            captured = train(backend=backend)
        warm_up = train(backend=backend, scale=scale)
        with mock.patch.object(guard, "is_capturing", return_value=True):
            return captured, warm_up, train(backend=backend)


def steps_with_failing_builds(error, failing, healthy, backend="auto"):
    """That many steps of each kind, with None for one that raised. Then how many builds failed."""
    results = []
    with new_gpu() as train:
        with mock.patch.object(building, "_load", side_effect=error) as load:
            for _ in range(failing):
                results.append(None)
                with contextlib.suppress(RuntimeError):
                    results[-1] = train(backend=backend)
        return [*results, *(train(backend=backend) for _ in range(healthy))], load.call_count


def steps_without_python_headers(empty_folder):
    """Triton's own code runs the real C compiler, with its folder of headers empty."""
    from triton.runtime import build

    source = empty_folder / "launcher.c"
    source.write_text("#include <Python.h>\n")

    def load(*unused):
        with mock.patch.object(build.sysconfig, "get_paths", return_value={"include": str(empty_folder)}):
            flags = [[]] * (build._build.__code__.co_argcount > 6)
            build._build("launcher", str(source), str(empty_folder), [], [], [], *flags)
        raise subprocess.SubprocessError("this compiler finds Python.h by itself")

    return steps_with_failing_builds(load, 3, 0)
