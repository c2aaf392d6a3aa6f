"""`check` and `inspect`."""

import json

import pytest

from helpers.launches import with_planted_fault
from helpers.processes import python
from normsurgery.backends.on_triton import group_kernels, merge_kernels, row_kernels, rows, split_kernels
from normsurgery.cli import main
from normsurgery.kernel_tools import check


@pytest.mark.long
@pytest.mark.slow
def test_check_passes_and_runs_every_kernel(capsys, kernels):
    assert main(["check"]) == 0
    assert "19 of 19 cases agree" in capsys.readouterr().out
    modules = (group_kernels, split_kernels, merge_kernels, row_kernels)
    assert set(kernels) == {
        n for m in modules for n in vars(m) if n.startswith(("group_", "row_", "merge_"))
    } - {"merge_lanes"}


def test_check_fails_on_a_planted_fault(capsys, monkeypatch, kernels):
    monkeypatch.setattr(check, "CASES", [check.Case(check.Workload("layernorm", (4, 64)), {}, {})])
    with with_planted_fault(rows.Rows, lambda dy: dy * 1.05):
        assert main(["check"]) == 1
    assert "dx is off by" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.slow
def test_inspect():
    script = (
        "from normsurgery.cli import main\n"
        "main('inspect layernorm 4096x320 --target sm_80 --save-format int8 --json'.split())\n"
        "main('inspect groupnorm 8x2560x8x8 --activation silu --layout channels-last'.split())\n"
        "print('status', main('inspect groupnorm 8x30x8x8'.split()), main('inspect rmsnorm 8x8 --target sm90'.split()))"
    )
    output = python("-c", script)
    counted, _ = json.JSONDecoder().raw_decode(output)
    assert counted["sms"] == 108 and counted["kept_bytes"] == 4096 * (320 * 8.5 / 8 + 4)
    assert counted["launches"][0]["occupancy"] >= 1
    assert "programs/SM" in output
    assert "Counted, not timed" in output and "launches: 1 forward, 2 backward, 0 by torch" in output
    assert (
        "status 2 2" in output
        and "30 channels are not divisible" in output
        and "Did you mean 'sm_90'" in output
    )
