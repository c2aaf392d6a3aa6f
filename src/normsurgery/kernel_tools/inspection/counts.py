"""The launches of one forward and backward: their programs, bytes and machine code."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from normsurgery.backends.on_triton.launch import Launch, recording
from normsurgery.backends.plans import REGISTERS_PER_SM, ceil_div
from normsurgery.core.function import saved_by_norm
from normsurgery.files import Json
from normsurgery.kernel_tools.inspection import machine_code
from normsurgery.kernel_tools.inspection.driver import Target, compile_only
from normsurgery.kernel_tools.inspection.work import traffic
from normsurgery.kernel_tools.workloads import Consumer, Workload, kept_by, output_of, with_gradients
from normsurgery.surgery.recompute.release import recomputing
from normsurgery.tables import Table
from normsurgery.tools.memory import TorchLaunches


@dataclass(frozen=True)
class LaunchCount:
    phase: str  # "forward", "rebuild" or "backward"
    kernel: str
    programs: int
    warps: int
    bytes: int
    code: machine_code.MachineCode
    occupancy: int | None  # programs that fit on an SM at once; None for AMD
    planned_occupancy: int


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

    def to_dict(self) -> Json:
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
                n.occupancy or "",
            )
            for n in self.launches
        ]
        return (
            f"{self.workload}, compiled for {self.target} ({self.sms} SMs). Counted, not timed.\n\n"
            f"{Table([*header, 'programs/SM'], rows)}\n\n"
            f"bytes / floor: {self.bytes_over_floor:.3f}\n"
            f"launches: {self.count('forward')} forward, {self.count('backward')} backward, "
            f"{len(self.torch_operators)} by torch\n"
            f"kept for backward: {self.kept_bytes / 2**20:.2f} MiB"
        )


def inspect_workload(workload: Workload, target: str = "sm_90", **options: object) -> Inspection:
    # Meta tensors have no autocast. CPU tensors that nothing touches are nearly as free.
    tensors = workload.empty_tensors("meta" if workload.autocast is None else "cpu")
    phases: dict[str, list[Launch]] = {}
    rebuilds = options.get("recompute_output", False)
    with compile_only(target) as chosen:
        with recomputing():
            with TorchLaunches() as operators, recording() as phases["forward"]:
                result = workload.ours(tensors, backend="triton", **options)
            consumer = Consumer.apply(output_of(result)) if rebuilds else None
        with recording() as phases["rebuild"]:
            if consumer is not None:
                kept_by(consumer)
        node: Any = output_of(result).grad_fn
        while not hasattr(node, "saved_tensors"):  # a channels-last row norm returns a view
            node = node.next_functions[0][0]
        saved = saved_by_norm(node)
        kept = sum(t.nbytes for t in (saved.values, saved.scales, saved.mean, saved.rstd) if t is not None)
        with operators, recording() as phases["backward"]:
            with_gradients(result, tensors)
    launches = [_count(phase, launch, chosen) for phase, made in phases.items() for launch in made]
    return Inspection(
        str(workload), target, chosen.chip.sms, workload.floor_bytes(), kept, launches, operators.names
    )


def _count(phase: str, launch: Launch, target: Target) -> LaunchCount:
    code, tile, occupancy = machine_code.read(launch.result), launch.constants.tile, None
    if target.gpu.backend == "cuda":
        by_registers = REGISTERS_PER_SM // (8 * ceil_div(code.registers, 8) * 32 * tile.warps)
        # CUDA takes 1 KiB of shared memory for each program.
        by_shared = (target.chip.shared_bytes + 1024) // (code.shared_bytes + 1024)
        occupancy = min(by_registers, by_shared, target.warps // tile.warps, target.programs)
    moved = sum(traffic(launch).values())
    return LaunchCount(
        phase, launch.name, launch.programs, tile.warps, moved, code, occupancy, tile.occupancy
    )
