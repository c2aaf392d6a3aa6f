"""The launches of one forward and backward: their programs, bytes and machine code."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

from normsurgery.backends.on_triton.launch import Launch, recording
from normsurgery.backends.plans import REGISTERS_PER_SM, ceil_div
from normsurgery.core.function import saved_by_norm
from normsurgery.files import Json
from normsurgery.kernel_tools.inspection import machine_code
from normsurgery.kernel_tools.inspection.driver import Target, compile_only
from normsurgery.kernel_tools.inspection.work import traffic, trips
from normsurgery.kernel_tools.workloads import Consumer, Workload, kept_by, output_of, with_gradients
from normsurgery.surgery.recompute.release import recomputing
from normsurgery.tables import Table
from normsurgery.tools.memory import TorchLaunches

_READ_ACTIVATIONS = {"x_ptr", "values_ptr", "dy_ptr", "residual_ptr", "onto_ptr", "gate_ptr", "shift_ptr"}


@dataclass(frozen=True)
class LaunchCount:
    phase: str  # "forward", "rebuild" or "backward"
    kernel: str
    programs: int
    warps: int
    bytes: int
    code: machine_code.MachineCode
    # These are None for AMD, whose machine code is not counted.
    instructions: int | None  # over all threads, those that hold only padding included
    occupancy: int | None  # programs that fit on an SM at once
    planned_occupancy: int
    bytes_in_flight: int | None  # on an average SM, once all its programs have asked for their loads


@dataclass(frozen=True)
class Inspection:
    workload: str
    target: str
    sms: int
    floor_bytes: int
    kept_bytes: int  # by the norm for backward, without its parameters
    launches: list[LaunchCount]
    torch_operators: list[str]  # those that launch work of their own
    elements: int

    @property
    def bytes_over_floor(self) -> float:
        return sum(launch.bytes for launch in self.launches) / self.floor_bytes

    @property
    def instructions_per_element(self) -> float | None:
        counts = [launch.instructions for launch in self.launches if launch.instructions is not None]
        return sum(counts) / self.elements if counts else None

    def count(self, phase: str) -> int:
        return sum(launch.phase == phase for launch in self.launches)

    def to_dict(self) -> Json:
        launches = [{**vars(launch), "code": launch.code.to_dict()} for launch in self.launches]
        totals = {name: getattr(self, name) for name in ("bytes_over_floor", "instructions_per_element")}
        return {**asdict(self), "launches": launches, **totals}

    def __str__(self) -> str:
        header = "phase kernel programs warps MiB registers spill-B shared-B fp64 atomics access-bits".split()
        header += ["instructions/element", "programs/SM", "KiB-in-flight/SM"]
        total = self.instructions_per_element
        rows = [
            (
                n.phase,
                n.kernel,
                n.programs,
                n.warps,
                f"{n.bytes / 2**20:.2f}",
                *n.code[:5],
                n.code.access_bits or "",
                "" if n.instructions is None else f"{n.instructions / self.elements:.1f}",
                n.occupancy or "",
                f"{n.bytes_in_flight / 1024:.0f}" if n.bytes_in_flight else "",
            )
            for n in self.launches
        ]
        return (
            f"{self.workload}, compiled for {self.target} ({self.sms} SMs). Counted, not timed.\n\n"
            f"{Table(header, rows)}\n\n"
            f"bytes / floor: {self.bytes_over_floor:.3f}\n"
            f"instructions / element: {'not counted for AMD' if total is None else f'{total:.1f}'}\n"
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
    floor, elements = workload.floor_bytes(), math.prod(workload.shape)
    return Inspection(
        str(workload), target, chosen.chip.sms, floor, kept, launches, operators.names, elements
    )


def _count(phase: str, launch: Launch, target: Target) -> LaunchCount:
    code, tile = machine_code.read(launch.result), launch.constants.tile
    instructions = occupancy = in_flight = None
    if code.issue is not None:
        threads = 32 * tile.warps
        instructions = threads * (launch.programs * code.issue.once + trips(launch) * code.issue.each_trip)
        by_registers = REGISTERS_PER_SM // (8 * ceil_div(code.registers, 8) * threads)
        # CUDA takes 1 KiB of shared memory for each program.
        by_shared = (target.chip.shared_bytes + 1024) // (code.shared_bytes + 1024)
        occupancy = min(by_registers, by_shared, target.warps // tile.warps, target.programs)
        # Loads of parameters look the same in machine code, so no more count than the tiles hold.
        itemsizes = sum(launch.operands[name].itemsize for name in launch.operands.keys() & _READ_ACTIVATIONS)
        tiles = max(tile.stages - 1, 1) * tile.chunks * tile.lines * tile.positions * itemsizes
        loading = min(threads * code.issue.bytes_in_flight, tiles)
        in_flight = round(min(occupancy, launch.programs / target.chip.sms) * loading)
    moved = sum(traffic(launch).values())
    return LaunchCount(
        phase,
        launch.name,
        launch.programs,
        tile.warps,
        moved,
        code,
        instructions,
        occupancy,
        tile.occupancy,
        in_flight,
    )
