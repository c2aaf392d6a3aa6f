"""`scripts/gpu`, with stand-ins for the programs that it starts."""

import os
import re
import subprocess
import sys

import pytest

from helpers.processes import ROOT

STAND_IN = """#!/bin/sh
echo "$(basename "$0") $*"
case "$*" in *" bench "*) exit 3 ;; "-m pytest "*) exec sleep 60 ;; esac
"""


def gpu(folder, *parts, stand_in=STAND_IN, seconds=2):
    for name in ("python3", "compute-sanitizer"):
        (folder / name).write_text(stand_in)
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "PART_SECONDS": str(seconds)}
    command = [ROOT / "scripts/gpu", "--out", "results", *parts]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_part_that_fails_or_overruns_does_not_stop_the_rest(tmp_path):
    assert gpu(tmp_path).returncode == 1
    summary = [
        line.split(" after")[0] for line in (tmp_path / "results/summary.txt").read_text().splitlines()
    ]
    assert summary == [
        "steps: passed",
        "check: passed",
        "bench: failed",
        "tests: ran out of time",
        "sanitize: passed",
        "tune: passed",
    ]
    log = (tmp_path / "results/log.txt").read_text()
    assert (
        "compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no" in log
        and "compute-sanitizer --tool racecheck" in log
    )


@pytest.mark.slow
def test_tests_that_run_out_of_time_still_name_their_failures(tmp_path):
    """The real pytest runs. The second test interrupts it through `timeout`, as the deadline would."""
    (tmp_path / "test_two.py").write_text("""
import os, signal, time
def test_wrong(): assert 1 + 1 == 3
def test_endless(): time.sleep(1); os.kill(int(os.environ["TIMEOUT"]), signal.SIGALRM); time.sleep(600)
""")
    stand_in = f'#!/bin/sh\ncd {tmp_path}\nTIMEOUT=$PPID exec {sys.executable} "$@" -n 1\n'
    output = gpu(tmp_path, "tests", stand_in=stand_in, seconds=120).stdout
    assert "FAILED test_two.py::test_wrong" in output and "tests: ran out of time" in output
    assert "assert (1 + 1) == 3" in (tmp_path / "results/tests.txt").read_text()


def test_each_part_fits_ten_minutes_and_all_fit_half_an_hour():
    script = (ROOT / "scripts/gpu").read_text()
    grace = int(re.search(r"--kill-after=(\d+)", script)[1])
    seconds = [int(allowed) + 2 * grace for allowed in re.findall(r"\[\w+\]=(\d+)", script)]
    assert len(seconds) == 6 and max(seconds) < 600 and sum(seconds) < 1800


def test_parts_can_be_chosen(tmp_path):
    done = gpu(tmp_path, "tune", "check")
    assert done.returncode == 0 and done.stdout.index("== tune") < done.stdout.index("== check")
    assert "bench" not in done.stdout and "Unknown part 'benhc'" in gpu(tmp_path, "benhc").stderr
