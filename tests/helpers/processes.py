"""Running Python in another process."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from normsurgery.tools import process

ROOT = Path(__file__).parents[2]


def install(folder, *packages):
    """For a package that must not be importable in other tests, or whose requirements clash with the stack's."""
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *packages)


# First line of a script that must work where normsurgery is not installed.
WITHOUT_NORMSURGERY = "import sys; sys.modules['normsurgery'] = None\n"


def python(*arguments, cwd=None, status=0, minutes=15, **environment):
    """Run Python on the source tree, and return what it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **environment}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=60 * minutes,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextlib.contextmanager
def _forked():
    importlib.import_module("torch._dynamo")  # or each fork would
    (requests, to_child), (from_child, answers) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            torch.set_grad_enabled(True)
            process.serve(open(requests, "rb"), open(answers, "wb"))
        finally:
            os._exit(1)
    os.close(requests), os.close(answers)
    with open(to_child, "wb") as writing, open(from_child, "rb") as reading:
        try:
            yield writing, reading
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def counting_in_forks():
    """A new process takes seconds to import torch. Without a GPU, a fork can serve the same requests."""
    is_possible = not torch.cuda.is_available()
    # After a fake mode, a process's first backward pass starts a thread for a GPU, and then no fork can run one.
    torch.ones((), requires_grad=True).neg().backward()
    return mock.patch.object(process, "started", _forked if is_possible else process.started)
