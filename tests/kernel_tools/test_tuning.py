"""`normsurgery tune` and its files. Every time here is planted."""

import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from helpers.launches import forget_plans, with_planted_fault
from helpers.models import DEVICE
from helpers.results import small_production_workloads
from normsurgery import NormSurgeryWarning
from normsurgery.backends.on_triton import tuned
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.on_triton.rows import Rows
from normsurgery.backends.plans import Chip, Tuning
from normsurgery.backends.settings import override
from normsurgery.cli import main
from normsurgery.kernel_tools import accuracy
from normsurgery.kernel_tools.bench.clock import Clock
from normsurgery.kernel_tools.tuning import run, search, trials
from normsurgery.kernel_tools.workloads import Workload, with_gradients
from normsurgery.tools.memory import Allocations

GPU = "NVIDIA Pretend 80GB"
ROWS = Workload("layernorm", (16, 1024))


class Planted:
    """Each change that a tuning has multiplies its time by the next of that change's factors."""

    def __init__(self, rejected=(), **factors):
        self.rejected, self.timed = rejected, []
        self.factors = {change: itertools.cycle(values) for change, values in factors.items()}

    def changes(self, tuning):
        return [f"{name}_{value}" for name, value in tuned.changes(tuning).items()]

    def verify(self, tuning):
        if set(self.changes(tuning)) & set(self.rejected):
            raise search.Rejected("dx is off")
        return repr(tuning._replace(prefetch_tiles=0))  # as if that changed no launch

    def time(self, *tunings):
        self.timed.append(tunings[1])
        return [[self.sample(tuning) for _ in range(20)] for tuning in tunings]

    def sample(self, tuning):
        found = 1.0
        for change in self.factors.keys() & self.changes(tuning):
            found *= next(self.factors[change])
        return found


@pytest.mark.parametrize(
    ("factors", "expected", "speed_up"),
    [
        ({}, Tuning(), 1),
        ({"tile_elements_512": [0.8], "tile_elements_2048": [0.9]}, Tuning(tile_elements=512), 1.25),
        (
            {"tile_elements_512": [0.8], "programs_per_sm_8": [0.5]},
            Tuning(tile_elements=512, programs_per_sm=8),
            2.5,
        ),
        ({"tile_elements_512": [0.99]}, Tuning(), 1),
        ({"tile_elements_512": [0.7, 1.1, 0.9, 0.9, 0.7, 1.1]}, Tuning(), 1),
    ],
    ids=["no winner", "the faster of two", "two fields", "too small a gain", "within the noise"],
)
def test_only_a_clear_win_is_kept(factors, expected, speed_up):
    choice = search.choose(Planted(**factors))
    assert choice.tuning == expected and choice.speed_up == pytest.approx(speed_up)


def test_a_winner_has_to_win_again():
    # It is timed for itself, against its one alternative, and on both sides for each of the two later fields.
    planted = Planted(merge_launch_bytes_0=[0.5] * 20 * (2 + 2 * 2) + [1.0] * 20)
    assert search.choose(planted).tuning == Tuning() and planted.timed[-1] == Tuning(merge_launch_bytes=0)


def test_what_is_wrong_or_plans_alike_is_never_timed():
    planted = Planted(["tile_elements_512"], tile_elements_512=[0.1], prefetch_tiles_1=[0.1])
    choice = search.choose(planted)
    assert choice.tuning == Tuning() and choice.rejected == {"tile_elements=512": "dx is off"}
    assert planted.timed and not [t for t in planted.timed if t.tile_elements == 512 or t.prefetch_tiles == 1]


def test_a_search_that_runs_out_of_time_keeps_what_it_has():
    has_time = iter([True] * 3 + [False])
    choice = search.choose(Planted(tile_elements_512=[0.8], programs_per_sm_8=[0.5]), lambda: next(has_time))
    assert choice.tuning == Tuning(tile_elements=512) and not choice.complete


@pytest.mark.slow
def test_the_worker_outlives_errors_crashes_and_hangs(monkeypatch):
    worker = trials.Worker()
    first = worker.call(os.getpid)
    with pytest.raises(search.Rejected, match="ValueError: invalid literal"):
        worker.call(int, "x")
    with pytest.raises(search.Rejected, match="crashed"):
        worker.call(os._exit, 1)
    assert worker.call(os.getpid) not in (first, os.getpid())
    monkeypatch.setattr(worker._remote, "_patience", 0.1)
    with pytest.raises(search.Rejected, match="took over"):
        worker.call(time.sleep, 60)


def test_real_trials_check_results_and_time_each_plan(monkeypatch, kernels):
    here, workload = (
        mock.Mock(call=lambda function, *arguments: function(*arguments)),
        ROWS.but(shape=(4, 96)),
    )
    monkeypatch.setattr(
        Clock, "samples", lambda self, runs, _: {name: [len(step())] for name, step in runs.items()}
    )
    real = trials.DeviceTrials(here, workload, DEVICE)
    assert (
        real.verify(Tuning())
        == real.verify(Tuning(thread_elements=32))
        != real.verify(Tuning(prefetch_tiles=1))
    )
    assert real.time(Tuning(), Tuning(tile_elements=512)) == ([4], [4])
    with with_planted_fault(Rows, lambda dy: dy * 1.05), pytest.raises(ValueError, match="dx is off"):
        real.verify(Tuning())


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Returns a function that forgets the tuning file, as starting again would."""

    def forget():
        tuned._loaded.cache_clear()
        forget_plans()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(tuned.SWITCH, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: GPU)
    monkeypatch.setattr(run, "DeviceTrials", lambda *_: Planted(tile_elements_2048=[0.5]))
    forget()
    yield forget
    forget()


def is_tuned(workload=ROWS, gpu=GPU, **options):
    """The planted winner takes eight rows at once, and the default four."""
    with override(chip=Chip(name=gpu)), recording() as launches:
        workload.ours(workload.random_tensors(DEVICE), backend="triton", **options)
    return {4: False, 8: True}[launches[0].constants.tile.lines]


def test_later_runs_load_the_file_for_their_gpu(new_process, monkeypatch, tmp_path):
    assert not is_tuned()
    assert "tile_elements=2048 | 2.00" in run.tune([ROWS], None, 60)
    run.tune([Workload("groupnorm", (2, 64, 8, 8))], None, 60)
    (file,) = tmp_path.glob("normsurgery/nvidia-pretend-80gb-triton-3.*.json")
    assert json.loads(file.read_text())["format"] == 1 and len(tuned.read(file)) == 2
    new_process()
    assert is_tuned() and is_tuned(save_format="int8") and is_tuned(ROWS.but(shape=(9, 1024)))
    assert not any(is_tuned(other) for other in (ROWS.but(shape=(7, 1024)), ROWS.but(kind="rmsnorm")))
    assert not is_tuned(gpu="another")
    monkeypatch.setenv(tuned.SWITCH, "off")
    new_process()
    assert not is_tuned()


def test_a_file_can_be_chosen_or_shipped(new_process, monkeypatch, tmp_path):
    file = tmp_path / "shipped" / tuned.default_file(GPU).name
    assert f"Set {tuned.SWITCH}" in run.tune([ROWS], file, 60) and not is_tuned()
    monkeypatch.setattr(tuned, "SHIPPED", file.parent)
    new_process()
    assert is_tuned() and not is_tuned(gpu="another")
    file.write_text(file.read_text(), encoding="utf-16")  # as PowerShell saves it
    monkeypatch.setenv(tuned.SWITCH, str(file))
    new_process()
    assert is_tuned(gpu="another")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("]", "", "Expecting"),
        ('"format": 1', '"format": 2', "not a tuning file of format 1"),
        ("2048", "2047", "tile_elements must be one of"),
        ("2048", "2048.0", "tile_elements must be one of"),
        ("tile_elements", "tile", "unknown field"),
        ('"batch": 16', '"batch": 0', "no possible norm"),
        ('"batch": 16', '"batch": [16]', "no possible norm"),
        ('"plans": [', '"plans": [3, ', "unknown field"),
    ],
)
def test_a_damaged_file_gives_a_warning_and_the_defaults(old, new, cause, new_process):
    run.tune([ROWS], None, 60)
    file = tuned.default_file(GPU)
    file.write_text(file.read_text().replace(old, new))
    with pytest.warns(NormSurgeryWarning, match=f"{file.name}.*{cause}"):
        assert not is_tuned()
    with pytest.raises(ValueError, match="would be overwritten"):
        run.tune([ROWS], None, 60)


def test_a_file_that_turns_off_a_plan_of_0_3_still_opens(new_process):
    run.tune([ROWS], None, 60)
    file = tuned.default_file(GPU)
    file.write_text(
        file.read_text().replace('"tuning": {', '"tuning": {"packed_bytes": 0, "interleaved_bytes": 0,')
    )
    assert is_tuned() and list(tuned.read(file).values()) == [Tuning(tile_elements=2048)]


def test_a_chosen_file_that_is_missing_gives_a_warning(new_process, monkeypatch):
    monkeypatch.setenv(tuned.SWITCH, "missing.json")
    with pytest.warns(NormSurgeryWarning, match="No such file"):
        assert not is_tuned()


def test_the_command(new_process, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", os.environ["TRITON_INTERPRET"])  # the command sets it
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune"]) == 2 and "needs a GPU" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert main("tune groupnorm 8x30x8x8".split()) == 2 and "not divisible" in capsys.readouterr().err
    assert main("tune groupnorm 8x64x8x8 4x64x8x8 --layout channels-last".split()) == 0
    assert [case.channels_last for case in tuned.read(tuned.default_file(GPU))] == [True, True]
    assert main("tune rmsnorm --seconds -1".split()) == 0 and "17 workloads left" in capsys.readouterr().out


@pytest.mark.parametrize("workload", small_production_workloads(), ids=str)
def test_every_kind_of_production_workload_passes_the_tuners_check(workload, kernels):
    assert "backward" in trials._verify(workload, DEVICE, Tuning())


@pytest.mark.parametrize(
    "workload",
    [
        Workload("layernorm", (512, 512), residual=True),
        Workload("layernorm", (2, 256, 512), modulated=True),
        Workload("groupnorm", (2, 32, 64, 64), activation="silu", modulated=True),
        Workload("rmsnorm", (1, 16, 4, 64, 64), channels_first=True),
    ],
    ids=str,
)
def test_the_check_against_float64_works_in_pieces(workload, monkeypatch):
    """So the largest workload, of 268M elements, needs under 1 GB beside its own tensors."""
    tensors = workload.random_tensors(DEVICE)
    results = with_gradients(workload.ours(tensors), tensors)
    whole = accuracy.errors(workload, tensors, results)
    monkeypatch.setattr(accuracy, "PIECE", 8192)
    with Allocations() as allocations:
        in_pieces = accuracy.errors(workload, tensors, results)
    assert allocations.peak < 200 * accuracy.PIECE and all(error.ok for error in in_pieces)
    assert [e.error for e in in_pieces] == pytest.approx([e.error for e in whole], rel=1e-3)
    results[1] = results[1].clone()
    results[1].view(-1)[-1] += 1
    assert [e.name for e in accuracy.errors(workload, tensors, results) if not e.ok] == ["dx"]


def test_two_tuners_keep_each_others_plans(tmp_path):
    cases = [tuned.Case("layernorm", 0, 0, 64, False, 2, batch) for batch in range(1, 41)]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for pool, case in zip(itertools.cycle([first, second]), cases):
            pool.submit(tuned.update, tmp_path / "plans.json", GPU, {case: Tuning()})
    assert sorted(tuned.read(tmp_path / "plans.json")) == cases
