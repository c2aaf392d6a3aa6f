"""`scripts/gpu`, with stand-ins for the programs that it starts."""

import os
import subprocess

from helpers.processes import ROOT

STAND_IN = """#!/bin/sh
echo "$(basename "$0") $*"
case "$*" in *" bench "*) exit 3 ;; "-m pytest "*) exec sleep 60 ;; esac
"""


def gpu(folder, *parts):
    for name in ("python3", "compute-sanitizer"):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "PART_SECONDS": "4"}
    command = [ROOT / "scripts/gpu", "--out", "results", *parts]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_part_that_fails_or_overruns_does_not_stop_the_rest(tmp_path):
    assert gpu(tmp_path).returncode == 1
    summary = [
        line.split(" after")[0] for line in (tmp_path / "results/summary.txt").read_text().splitlines()
    ]
    assert summary == [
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


def test_parts_can_be_chosen(tmp_path):
    done = gpu(tmp_path, "tune", "check")
    assert done.returncode == 0 and done.stdout.index("== tune") < done.stdout.index("== check")
    assert "bench" not in done.stdout and "Unknown part 'benhc'" in gpu(tmp_path, "benhc").stderr
