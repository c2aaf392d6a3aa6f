"""Threads in lockstep: their registers, and which of them run each instruction."""

import math
import re

import numpy as np

from ptx_machine.memory import Memory
from ptx_machine.values import decode, encode


class Threads:
    """Some programs of a launch, with each register as an array over all their threads."""

    def __init__(self, programs: np.ndarray, grid: tuple, launch, parameters: dict, memory: Memory) -> None:
        self.launch, self.parameters, self.memory = launch, parameters, memory
        self.threads = 32 * launch.warps
        self.size = programs.size * self.threads
        index = np.arange(self.size, dtype=np.uint32)
        self.index, program = index.astype(np.int64), np.repeat(programs, self.threads).astype(np.uint32)
        self.stride = -(-launch.shared_bytes // 16) * 16
        self.shared = np.full(programs.size * self.stride, 0xFF, np.uint8)  # NaN until written
        self.registers = {
            "%tid.x": index % self.threads,
            "%laneid": index % 32,
            "%ntid.x": self.constant(self.threads),
        }
        for axis, name in enumerate("xyz"):
            self.registers[f"%ctaid.{name}"] = program // math.prod(grid[:axis]) % grid[axis]
            self.registers[f"%nctaid.{name}"] = self.constant(grid[axis])
        self.registers["global_smem"] = self.constant(0)
        self.committed, self.copies = np.zeros(self.size, np.int64), []

    def constant(self, value: int) -> np.ndarray:
        return np.broadcast_to(np.uint64(value % 2**64), self.size)

    def bits(self, operand: str) -> np.ndarray:
        if operand in self.registers:
            return self.registers[operand]
        if operand[0] == "!":
            return ~self.read(operand[1:], "pred")
        if operand[0] in "-0123456789":
            return self.constant(
                int(operand[2:], 16)
                if operand[:2] in ("0f", "0d", "0F", "0D")
                else int(operand.rstrip("U"), 0)
            )
        if operand[0] == "%" and not re.fullmatch(r"%[a-z]{1,2}\d+", operand):
            raise NotImplementedError(operand)
        return self.constant(-1)  # never written: NaN

    def read(self, operand: str, kind: str) -> np.ndarray:
        return decode(self.bits(operand), kind)

    def write(self, operand: str, values: np.ndarray, kind: str) -> None:
        bits = encode(values, kind)
        self.registers[operand] = (
            bits if self.everyone else np.where(self.active, bits, self.bits(operand).astype(bits.dtype))
        )

    def run(self, blocks: list, labels: dict, schedule: list) -> None:
        place = {block: rank for rank, block in enumerate(schedule)}
        at = np.zeros(self.size, np.int64)
        while (rank := int(at.min())) < len(schedule):
            here = at == rank
            count = int(here.sum())
            at[here] = place.get(schedule[rank] + 1, len(schedule))
            self.launch.visits[schedule[rank], len(blocks[schedule[rank]])] += count
            for i in blocks[schedule[rank]]:
                self.active = here if i.guard is None else here & self.read(i.guard, "pred")
                self.everyone = count == self.size and i.guard is None
                if i.name in ("bra", "ret"):
                    at[self.active] = place[labels[i.operands[0]]] if i.name == "bra" else len(schedule)
                elif self.everyone or self.active.any():
                    getattr(self, f"op_{i.name}", self.arithmetic)(i)
