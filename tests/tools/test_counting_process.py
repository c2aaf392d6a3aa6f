"""`estimate` and `what_fits` count in another process: all that the step needs gets there, and nothing comes back."""

import functools
import importlib.util
import os
import signal
import sys
import threading

import pytest
import torch
from torch import nn

from helpers.processes import python
from normsurgery import audit, estimate, what_fits


@functools.lru_cache
def table(length):
    return torch.linspace(0, 1, length)[:, None]


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, x):
        return self.last(self.norm(self.first(x) + table(x.shape[1])))


class AveragedLoss(nn.Module):
    average = 0.0

    def forward(self, y):
        self.average = 0.9 * self.average + 0.1 * y.detach().mean()
        return (y - self.average).square().mean()


def loss_fn(model, size=2):
    return model(torch.randn(size, 9, 32)).square().mean()


def test_no_fake_tensor_is_left_in_a_cache_or_in_a_loss_module():
    model, loss = WithTable(), AveragedLoss()
    table.cache_clear()
    what_fits(model, lambda model, size: loss(model(torch.randn(size, 9, 32))), [1, 2], "L4", progress=False)
    assert table.cache_info().currsize == 0 and loss.average == 0.0
    loss(model(torch.randn(2, 9, 32))).backward()
    assert type(model.last.weight.grad) is torch.Tensor and model.last.weight.grad.any()


@pytest.mark.slow
def test_qwen_image_runs_afterwards():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 16, "num_layers": 1}
    model = pytest.importorskip("diffusers").QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, axes_dims_rope=(8, 4, 4), **sizes
    )

    def step(model, batch):
        tokens, text, shapes = torch.randn(batch, 16, 16), torch.randn(batch, 7, 16), [(1, 4, 4)] * batch
        return model(tokens, text, timestep=torch.ones(batch), img_shapes=shapes).sample.square().mean()

    assert what_fits(model, step, [2], "L4", progress=False).size == 2
    assert type(step(model, 2)) is torch.Tensor


NOTEBOOK = r'''
import linecache, sys, torch, settings_file
from normsurgery import what_fits

CELL = """
import functools, torch
from torch import nn
from settings_file import Widening

@functools.lru_cache
def table(length):
    return torch.ones(length)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.widen = nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), Widening()

    def forward(self, x):
        print("the model may print")
        return self.widen(nn.functional.silu(self.norm(self.conv(x))) * table(64))
"""
linecache.cache["<cell 1>"] = len(CELL), None, CELL.splitlines(True), "<cell 1>"
exec(compile(CELL, "<cell 1>", "exec"))
settings_file.config.copies = 100
model = Net()
model(torch.randn(1, 3, 64, 64)).sum().backward()
with torch.no_grad():
    fit = what_fits(model, lambda m, n: m(torch.randn(n, 3, 64, 64)).square().mean(), [4], "L4", progress=False)
kept = fit.counts["normsurgery"][0].kept_by_layer
assert fit.trains and kept["the loss"] >= 100 * 4 * 8 * 64 * 64 * 2, kept
assert "Net" not in kept or kept["Net"] < 1000, "the SiLU was not fused"
assert table.cache_info().hits == 0
'''
SETTINGS_FILE = """
import types, torch
config = types.SimpleNamespace(copies=1)

class Widening(torch.nn.Module):
    def forward(self, x):
        return x.repeat(config.copies, 1, 1, 1)
"""


@pytest.mark.slow
@pytest.mark.both_stacks("each torch pickles in its own way")
def test_a_new_process_gets_a_notebooks_code_and_the_programs_settings(tmp_path):
    (tmp_path / "settings_file.py").write_text(SETTINGS_FILE)
    assert "the model may print" in python("-c", NOTEBOOK, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("counting_in_new_processes")
def test_code_that_a_new_process_could_not_import_or_would_import_otherwise(tmp_path, monkeypatch):
    (tmp_path / "from_a_path.py").write_text(SETTINGS_FILE)
    found = importlib.util.spec_from_file_location("from_a_path", tmp_path / "from_a_path.py")
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    monkeypatch.setitem(sys.modules, "from_a_path", module)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.repeat(10, 1, 1, 1))
    module.config.copies = 3
    model = nn.Sequential(nn.LayerNorm(32), module.Widening(), nn.Tanh())
    kept = estimate(
        model, loss_fn, None, progress=False, save_format="half", recompute_output=False
    ).kept_by_layer
    assert kept["stock"]["the loss"] >= 30 * 2 * 9 * 32 * 4


def test_what_pickle_refuses_stops_nothing_unless_the_step_uses_it():
    model, batches = WithTable(), (torch.randn(2, 9, 32) for _ in range(9))
    expected = estimate(model, loss_fn, progress=False).kept_bytes
    model.lock, model.loader, scripted = threading.Lock(), batches, torch.jit.script(nn.Identity())

    def locked(model):
        with model.lock:
            return torch.compile(loss_fn)(lambda x: scripted(model(x)))

    assert estimate(model, locked, progress=False).kept_bytes == expected
    with pytest.raises(ValueError, match="uses a generator, which cannot be copied"):
        estimate(model, lambda model: model(next(model.loader)).sum(), progress=False)
    nn.utils.parametrizations.weight_norm(model.last)
    assert estimate(model, loss_fn, progress=False).kept_bytes["stock"] > expected["stock"]


def test_a_process_that_dies_is_an_error():
    with pytest.raises(RuntimeError, match="has crashed"):
        estimate(WithTable(), lambda model: os._exit(1), progress=False)


@pytest.fixture
def ctrl_c_works():
    """A shell's background job, as in scripts/test, starts with that signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.slow
@pytest.mark.usefixtures("counting_in_new_processes")
def test_ctrl_c_ends_the_other_process(tmp_path, ctrl_c_works):
    def interrupting(model):
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGINT)
        threading.Event().wait(60)

    with pytest.raises(KeyboardInterrupt):
        estimate(WithTable(), interrupting, progress=False)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_ctrl_c_stops_an_audit_between_two_passes(ctrl_c_works):
    model, finished = WithTable(), []

    def interrupting(model):
        signal.raise_signal(signal.SIGINT)
        finished.append(loss_fn(model))
        return finished[-1]

    with pytest.raises(KeyboardInterrupt):
        audit(model, interrupting, progress=False)
    assert len(finished) == 1 and type(model.norm) is nn.LayerNorm and model.last.weight.grad is None
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


LIBRARY = """
import logging, sys
from torch import nn

class Registry:
    def __init__(self):
        self.entries = {}

    def __getattr__(self, name):
        if name in self.entries:
            return self.entries[name]
        raise AttributeError(name)

registry, handler, width = Registry(), logging.StreamHandler(sys.stderr), 8

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.LayerNorm(8))

    def forward(self, x):
        handler.flush()
        return super().forward(x).repeat(1, width).sin()
"""


@pytest.mark.slow
@pytest.mark.usefixtures("counting_in_new_processes")
def test_a_library_outside_site_packages(tmp_path, monkeypatch):
    """One that pip has put there is imported afresh. Any other may be the user's own, so its variables go along."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "installed-1.dist-info").mkdir()
    (tmp_path / "installed-1.dist-info/RECORD").write_text("installed/__init__.py,,\n")
    kept = {}
    for name in ("installed", "copied"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(LIBRARY)
        importlib.invalidate_caches()
        library = importlib.import_module(name)
        library.width = 800
        kept[name] = estimate(
            library.Net(), lambda m: m(torch.randn(64, 8)).sum(), progress=False
        ).kept_bytes["stock"]
        del sys.modules[name]
    assert kept["copied"] > 20 * kept["installed"] > 0
