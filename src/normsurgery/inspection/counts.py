"""The launches of one forward and backward: their programs, bytes and machine code."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from normsurgery.backends.on_triton.launch import Launch, recording
from normsurgery.core.recompute import recomputing
from normsurgery.inspection import machine_code
from normsurgery.inspection.driver import compile_only
from normsurgery.tables import Table
from normsurgery.workloads import Workload


@dataclass(frozen=True)
class LaunchCount:
    phase: str  # "forward", "rebuild" or "backward"
    kernel: str
    programs: int
    warps: int
    bytes: int
    code: machine_code.MachineCode


@dataclass(frozen=True)
class Inspection:
    workload: str
    target: str
    sms: int
    floor_bytes: int
    kept_bytes: int  # by the norm for backward, without its parameters
    launches: list[LaunchCount]
    torch_operators: list[str]  # those that launch work of their own

    @property
    def bytes_over_floor(self) -> float:
        return sum(launch.bytes for launch in self.launches) / self.floor_bytes

    def count(self, phase: str) -> int:
        return sum(launch.phase == phase for launch in self.launches)

    def to_dict(self) -> dict[str, Any]:
        launches = [{**vars(launch), "code": launch.code._asdict()} for launch in self.launches]
        return {**asdict(self), "launches": launches, "bytes_over_floor": self.bytes_over_floor}

    def __str__(self) -> str:
        header = "phase kernel programs warps MiB registers spill-B shared-B fp64 atomics access-bits".split()
        rows = [
            (
                n.phase,
                n.kernel,
                n.programs,
                n.warps,
                f"{n.bytes / 2**20:.2f}",
                *n.code[:5],
                n.code.access_bits or "",
            )
            for n in self.launches
        ]
        return (
            f"{self.workload}, compiled for {self.target} ({self.sms} SMs). Counted, not timed.\n\n"
            f"{Table(header, rows)}\n\n"
            f"bytes / floor: {self.bytes_over_floor:.3f}\n"
            f"launches: {self.count('forward')} forward, {self.count('backward')} backward, "
            f"{len(self.torch_operators)} by torch\n"
            f"kept for backward: {self.kept_bytes / 2**20:.2f} MiB"
        )


def inspect_workload(workload: Workload, target: str = "sm_90", **options: Any) -> Inspection:
    # Meta tensors have no autocast. CPU tensors that nothing touches are nearly as free.
    tensors = workload.empty_tensors("meta" if workload.autocast is None else "cpu")
    phases: dict[str, list[Launch]] = {}
    rebuilds = options.get("recompute_output", False)
    with compile_only(target) as chosen:
        with recomputing():
            with TorchLaunches() as operators, recording() as phases["forward"]:
                y = workload.ours(tensors, backend="triton", **options)
            consumer = y.sin() if rebuilds else None
        with recording() as phases["rebuild"]:
            if consumer is not None:
                consumer.grad_fn._saved_self  # type: ignore[union-attr]  # noqa: B018
        kept = sum(t.nbytes for t in y.grad_fn.saved_tensors[:4] if t is not None)  # type: ignore[union-attr]
        with operators, recording() as phases["backward"]:
            torch.autograd.grad(y, tensors.leaves(), tensors.dy)
    launches = [
        LaunchCount(
            phase,
            n.name,
            n.programs,
            n.constants.fields["warps"],
            sum(traffic(n).values()),
            machine_code.read(n.result),
        )
        for phase, made in phases.items()
        for n in made
    ]
    return Inspection(
        str(workload), target, chosen.chip.sms, workload.floor_bytes(), kept, launches, operators.names
    )


def traffic(launch: Launch) -> dict[str, int]:
    """Bytes through each pointer, assuming that no cache helps between launches.

    Activations and partial sums count on every access. Parameters and statistics, which many programs
    read, count once for each launch.
    """
    moved = {name: tensor.nbytes for name, tensor in launch.operands.items()}
    if launch.name == "merge_sums":
        reads = 2 * ("sums_ptr" in moved) + ("dw_ptr" in moved) + ("db_ptr" in moved)
        moved["parts_ptr"] = moved["parts_ptr"] // launch.constants.fields["terms"] * reads
    if launch.name == "row_backward" and "sums_ptr" in moved:
        moved["sums_ptr"] *= launch.constants.fields["column_tiles"]
    return moved


class TorchLaunches(TorchDispatchMode):
    """Notes the torch operators that would launch work: all but allocations and views."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not (operator.is_view or "empty" in operator.__name__):
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))
