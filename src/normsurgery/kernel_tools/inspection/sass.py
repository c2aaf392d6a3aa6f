"""Reading NVIDIA machine code: how many instructions a thread issues, and how much it loads at once."""

from __future__ import annotations

import re
from typing import NamedTuple


class Instruction(NamedTuple):
    opcode: str
    operands: str


class Listing(NamedTuple):
    instructions: list[Instruction]
    end: int  # just past the last exit; slow paths, such as that of a division, lie beyond
    main_loop: range  # the longest one, or an empty range


class Issue(NamedTuple):
    """For one thread. Both sides of a branch count, and a loop other than the longest counts once."""

    once: int  # instructions
    each_trip: int
    bytes_in_flight: int


def parse(text: str) -> Listing:
    """Parse the output of `nvdisasm -c`."""
    instructions: list[Instruction] = []
    labels, loops = {}, []
    for line in text.splitlines():
        if label := re.match(r"\s*(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif match := re.search(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)(.*);", line):
            instructions.append(Instruction(match[1], match[2]))
            target = re.search(r"\.L_x_\d+", match[2])
            if match[1].startswith("BRA") and target and target[0] in labels:
                loops.append(range(labels[target[0]], len(instructions)))
    end = max(index for index, instruction in enumerate(instructions) if instruction.opcode == "EXIT") + 1
    return Listing(
        instructions, end, max((loop for loop in loops if loop.stop <= end), key=len, default=range(0))
    )


def issue(listing: Listing) -> Issue:
    return Issue(listing.end - len(listing.main_loop), len(listing.main_loop), _bytes_in_flight(listing))


def _bytes_in_flight(listing: Listing) -> int:
    """Return the most that one thread has asked for in 128-bit loads and not yet waited for.

    ptxas may move a load down to its first use, so this can be less than the source suggests.
    """
    code = listing.instructions[: listing.end]
    if listing.main_loop and not any(opcode.startswith("LDGSTS") for opcode, _ in code):
        code = code[listing.main_loop.start : listing.main_loop.stop]
    pending: list[set[int]] = []  # the registers that each load will fill
    most = 0
    for opcode, operands in code:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if opcode.startswith("LDG") and ".128" in opcode:
            pending.append(
                set() if opcode.startswith("LDGSTS") else set(range(registers[0], registers[0] + 4))
            )
            most = max(most, len(pending))
        elif opcode.startswith("DEPBAR"):  # waits for copies into shared memory
            pending = [load for load in pending if load]
        else:
            pending = [load for load in pending if load.isdisjoint(registers)]
    return 16 * most
