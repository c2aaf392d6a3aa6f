"""A Triton driver whose launches run on the machine."""

import contextlib
import operator
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from triton.runtime.cache import get_cache_manager

from normsurgery.kernel_tools.inspection import driver
from ptx_machine.arithmetic import Arithmetic
from ptx_machine.memory import Memory
from ptx_machine.parsing import parse
from ptx_machine.transfers import Transfers
from ptx_machine.values import encode

THREADS_AT_ONCE = 1 << 15
_runs = []


@dataclass
class Run:
    name: str
    programs: int
    warps: int
    shared_bytes: int
    visits: Counter = field(default_factory=Counter)  # by threads, to each (basic block, its length)

    @property
    def trips(self) -> float:
        """Of all programs, through the block that issued most instructions."""
        return self.visits[max(self.visits, key=lambda block: self.visits[block] * block[1])] / (
            32 * self.warps
        )


@contextlib.contextmanager
def executing(target="sm_90"):
    """Inside, Triton compiles for `target` and runs on CPU tensors. Yields a list that gets each `Run`."""
    _runs.clear()
    with driver.standing_in(_Driver(driver.TARGETS[target])):
        yield _runs


class _Machine(Arithmetic, Transfers):
    pass


class _Driver(driver.Driver):
    def launcher_cls(self, source, metadata):
        ptx = Path(get_cache_manager(metadata.hash).get_file(f"{source.name[:150]}.ptx")).read_text()

        def launch(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *values):
            driver.check_operands(source, values)
            _runs.append(Run(metadata.name, x * y * z, metadata.num_warps, metadata.shared))
            _execute(ptx, _runs[-1], (x, y, z), _flatten(list(source.signature.values()), values))

        return launch


def _execute(ptx, run, grid, arguments):
    names, *program = parse(ptx)
    parameters = dict(zip(names, [_parameter(*argument) for argument in arguments] + [0, 0]))  # no scratch
    memory = Memory([value for _, value in arguments if torch.is_tensor(value)])
    programs, step = np.arange(run.programs), THREADS_AT_ONCE // (32 * run.warps)
    with np.errstate(all="ignore"):
        for first in range(0, run.programs, step):
            _Machine(programs[first : first + step], grid, run, parameters, memory).run(*program)


def _flatten(kinds, values) -> list[tuple[str, object]]:
    if len(kinds) != len(values):
        raise TypeError(f"the launcher takes {len(kinds)} arguments, not {len(values)}")
    pairs = (_flatten(k, v) if isinstance(k, tuple) else [(k, v)] for k, v in zip(kinds, values))
    return [pair for some in pairs for pair in some if pair[0] != "constexpr"]


def _parameter(kind: str, value) -> int:
    if kind[0] == "*":
        return value.data_ptr() if torch.is_tensor(value) else value or 0
    return (
        int(encode(np.array([value]), kind.replace("fp", "f"))[0]) if "f" in kind else operator.index(value)
    )
