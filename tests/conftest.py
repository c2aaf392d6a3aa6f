"""One suite for both places: the kernels run on a GPU if there is one, and otherwise in the interpreter."""

import multiprocessing
import os
import zlib
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
os.environ.setdefault("NORMSURGERY_TUNING", "off")  # tests expect the default plans

from hypothesis import HealthCheck, settings

from helpers.launches import kernels_run, without_cpu_kernels
from helpers.models import DEVICE
from helpers.ranks import Ranks
from normsurgery import notices

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Tests compare against fp32 convolutions.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


def pytest_addoption(parser):
    parser.addoption(
        "--half", type=int, choices=(0, 1), help="run only this stack's part of the shared cases"
    )


def _share(item):
    """Interpreted cases, and others that take long, are dealt out by this number. None for other tests."""
    if marker := item.get_closest_marker("half"):
        return marker.args[0]
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    is_interpreted = (
        backend == "triton" and DEVICE == "cpu" and item.path.parent.name in ("kernels", "memory")
    )
    is_shared = is_interpreted or item.get_closest_marker("either_stack")
    return zlib.crc32(item.name.encode()) if is_shared else None


def pytest_itemcollected(item):
    """Whatever needs another process is slow. So are all but a sample of the shared cases."""
    if {"uninterpreted", "ranks"} & set(item.fixturenames) or (_share(item) or 0) % 8:
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    """Of two stacks side by side, the first takes a third of the shared cases: it has the model libraries too."""
    if (half := config.getoption("half")) is not None:
        others = {item for item in items if _share(item) is not None and min(_share(item) % 3, 1) != half}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    notices._given.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    item.finished = True  # neither skipped nor failed
    return result


@pytest.fixture
def kernels(request):
    """The names of the Triton kernels launched so far. The test fails if there are none by its end."""
    with kernels_run() as names:
        yield names
    assert names or not hasattr(request.node, "finished"), "no Triton kernel ran"


@pytest.fixture
def operators_only():
    with without_cpu_kernels():
        yield


def pytest_generate_tests(metafunc):
    """On a CPU the torch backend has C++ kernels, so tests of the numbers also run it on operators alone."""
    if "backend" in metafunc.fixturenames:
        both_ways = DEVICE == "cpu" and metafunc.definition.path.parent.name in ("kernels", "memory")
        metafunc.parametrize("backend", ["triton", "torch", *["operators"] * both_ways], indirect=True)


@pytest.fixture
def backend(request):
    if request.param == "operators":
        request.getfixturevalue("operators_only")
    with kernels_run() as names:
        yield "triton" if request.param == "triton" else "torch"
    if hasattr(request.node, "finished"):
        assert bool(names) == (request.param == "triton"), (
            f"the {request.param} backend ran these kernels: {names}"
        )


@pytest.fixture(scope="session")
def uninterpreted():
    """Calls a function in a second process, since one process cannot both interpret and compile."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="module")
def ranks():
    """`ranks(n)` is a group of n processes. Together they hold several GB, so they end with the file."""
    groups = {}

    def group(size):
        if size not in groups:
            groups[size] = Ranks(size)
        return groups[size]

    yield group
    for started in groups.values():
        started.close()
