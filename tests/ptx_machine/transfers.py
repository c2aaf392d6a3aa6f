"""Instructions that move data: to and from memory, and between threads."""

import numpy as np

from ptx_machine.memory import Fault
from ptx_machine.parsing import Instruction
from ptx_machine.threads import Threads
from ptx_machine.values import UNSIGNED, decode, width


class Transfers(Threads):
    def locate(
        self, operand: str, size: int, shared: bool, lanes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        base, _, offset = (part.strip() for part in operand[1:-1].partition("+"))
        addresses = self.read(base, "u32" if shared else "u64")[lanes].astype(np.uint64) + np.uint64(
            int(offset or "0", 0) % 2**64
        )
        if not shared:
            return self.memory.find(addresses, size)
        addresses = addresses.astype(np.uint32).astype(np.int64)
        if (addresses % size).any() or addresses.max() + size > self.stride:
            raise Fault("a shared access is misaligned or out of bounds")
        return self.shared, (lanes // self.threads * self.stride + addresses)[:, None] + np.arange(size)

    def op_ld(self, i: Instruction) -> None:
        kind, (targets, address, *_) = i.types[-1], i.operands
        if "param" in i.flags:
            return self.write(
                targets, self.constant(self.parameters[address.strip("[ ]")]), f"b{width(kind)}"
            )
        targets, lanes = targets if isinstance(targets, list) else [targets], np.flatnonzero(self.active)
        store, index = self.locate(
            address, len(targets) * width(kind) // 8, "shared" in "".join(i.flags), lanes
        )
        values = np.zeros((len(targets), self.size), UNSIGNED[width(kind)])
        values[:, lanes] = store[index].view(values.dtype).T
        for target, value in zip(targets, values):
            self.write(
                target, *((decode(value, kind), "s64") if kind[0] == "s" else (value, f"b{width(kind)}"))
            )

    def op_st(self, i: Instruction) -> None:
        kind, (address, sources, *_) = f"b{width(i.types[-1])}", i.operands
        sources, lanes = sources if isinstance(sources, list) else [sources], np.flatnonzero(self.active)
        values = np.stack([self.read(s, kind)[lanes] for s in sources], 1).view(np.uint8)
        store, index = self.locate(address, values.shape[1], "shared" in "".join(i.flags), lanes)
        store[index] = values

    def op_cp(self, i: Instruction) -> None:
        """A copy lands as late as it may: at the wait that covers its group."""
        if "commit_group" in i.flags:
            self.committed += self.active
        elif "wait_group" in i.flags or "wait_all" in i.flags:
            landed = self.committed - (int(i.operands[0], 0) if i.operands else -1)
            waiting = []
            for lanes, group, index, data in self.copies:
                due = self.active[lanes] & (group < landed[lanes])
                self.shared[index[due]] = data[due]
                waiting += [(lanes[~due], group[~due], index[~due], data[~due])] * (not due.all())
            self.copies = waiting
        elif "bulk" in i.flags or "mbarrier" in i.flags:
            raise NotImplementedError(i.opcode)
        else:
            size, lanes = int(i.operands[2], 0), np.flatnonzero(self.active)
            reads = self.read(i.operands[min(3, len(i.operands) - 1)], "u32")[lanes] > 0
            data = np.zeros((lanes.size, size), np.uint8)
            if reads.any():
                store, index = self.locate(i.operands[1], size, False, lanes[reads])
                data[reads] = store[index]
            self.copies.append(
                (lanes, self.committed[lanes], self.locate(i.operands[0], size, True, lanes)[1], data)
            )

    def matrix_bytes(self, i: Instruction, address: str, count: int) -> list[np.ndarray]:
        """For each 8 × 8 matrix, where each active thread's two elements lie in shared memory."""
        lanes = np.flatnonzero(self.active)
        named = lanes[lanes % 32 < 8 * count]
        rows = np.zeros(self.size, np.int64)
        rows[named] = self.locate(address, 16, True, named)[1][:, 0]
        row, column = (lanes % 32 // 4)[:, None], (lanes % 4 * 2)[:, None] + np.arange(2)
        row, column = (column, row) if "trans" in i.flags else (row, column)
        starts = (rows[(lanes // 32 * 32)[:, None] + 8 * n + row] + 2 * column for n in range(count))
        return [(start[:, :, None] + np.arange(2)).reshape(-1, 4) for start in starts]

    def op_ldmatrix(self, i: Instruction) -> None:
        for target, index in zip(i.operands[0], self.matrix_bytes(i, i.operands[1], len(i.operands[0]))):
            values = np.zeros(self.size, np.uint32)
            values[self.active] = self.shared[index].view(np.uint32)[:, 0]
            self.write(target, values, "b32")

    def op_stmatrix(self, i: Instruction) -> None:
        for source, index in zip(i.operands[1], self.matrix_bytes(i, i.operands[0], len(i.operands[1]))):
            self.shared[index] = self.read(source, "b32")[self.active].view(np.uint8).reshape(-1, 4)

    def together(self, threads: int) -> None:
        if not self.everyone and (self.active.reshape(-1, threads).sum(1) % threads).any():
            raise Fault("only some threads reach a barrier or a shuffle")

    def op_bar(self, i: Instruction) -> None:
        self.together(32 if "warp" in i.flags else self.threads)

    op_barrier = op_bar

    def op_shfl(self, i: Instruction) -> None:
        self.together(32)
        lane, other = self.index % 32, self.read(i.operands[2], "u32") & 31
        lane = {"bfly": lane ^ other, "idx": other, "up": np.where(lane < other, lane, lane - other)}[
            i.flags[1]
        ]
        self.write(i.operands[0], self.read(i.operands[1], "b32")[self.index // 32 * 32 + lane], "b32")

    def op_redux(self, i: Instruction) -> None:
        self.together(32)
        how = {
            "add": np.add,
            "min": np.minimum,
            "max": np.maximum,
            "or": np.bitwise_or,
            "and": np.bitwise_and,
        }[i.flags[1]]
        self.write(
            i.operands[0],
            how.reduce(self.read(i.operands[1], i.types[-1]).reshape(-1, 32), 1).repeat(32),
            i.types[-1],
        )

    def op_fence(self, i: Instruction) -> None:
        """Ordering and cache hints change no value here."""

    op_membar = op_createpolicy = op_griddepcontrol = op_prefetch = op_fence
