"""One suite for both places: the kernels run on a GPU if there is one, and otherwise in the interpreter."""

import contextlib
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
os.environ.setdefault("NORMSURGERY_TUNING", "off")  # tests expect the default plans

from hypothesis import HealthCheck, settings

from helpers import selection
from helpers.launches import kernels_run
from helpers.processes import counting_in_forks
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
    parser.addoption("--all", action="store_true", help="every case of every test, with the long ones")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        for marker in [*item.iter_markers("both_stacks"), *item.iter_markers("older_stack")]:
            if not marker.args:
                raise pytest.UsageError(f"{item.nodeid} must say why it needs that stack.")
        if selection.needs_another_process(item):
            item.add_marker("slow")
    chosen = set(items)
    if not config.getoption("all"):
        chosen.clear()
        for cases in selection.by_test(item for item in items if not selection.is_long(item)):
            chosen |= selection.covering(cases, 1 if cases[0].get_closest_marker("each_value_once") else 2)
        # A case that is asked for by its name runs.
        chosen |= {item for item in items if any(item.nodeid.endswith(given) for given in config.args)}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
    for cases in selection.by_test(filter(selection.runs_triton, items)):
        for case in cases[1:]:
            case.add_marker("slow")


def pytest_collection_finish():
    """Otherwise each garbage collection walks through every library that the tests have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    notices._given.clear()


@pytest.fixture
def counting_in_new_processes():
    """As users do. Other tests count in a fork, which is quicker."""


@pytest.fixture(autouse=True)
def _quick_counts(request):
    with (
        contextlib.nullcontext()
        if "counting_in_new_processes" in request.fixturenames
        else counting_in_forks()
    ):
        yield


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


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    with kernels_run() as names:
        yield request.param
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
