"""Launch planning for the Triton kernels, as pure functions of shape, chip and tuning.

A `Tile` is compiled into a kernel, so it never depends on the batch, and on the image size only in coarse steps.
Everything else in a plan is a runtime argument.
"""

from __future__ import annotations

from typing import NamedTuple

REGISTERS_PER_SM, MOST_REGISTERS = 65536, 255
# Chunks wait in registers, and backward holds five values for each of their elements.
MOST_CHUNKS = 5
SUMMED_COLUMNS = (
    8  # of partial dW and dB, by one program: a sector of memory, so that the work reaches many SMs
)


class Chip(NamedTuple):
    sms: int = 132  # an H100, which is also what launches off a GPU are planned for
    prefetches: bool = True  # can copy from global to shared memory asynchronously
    lanes: int = 32  # threads in a warp
    name: str = ""  # of a real GPU, which finds its tuning file
    shared_bytes: int = 232448  # the most that one program may use, which is about all that an SM has


class Tuning(NamedTuple):
    """The choices that only timing can settle. `normsurgery tune` varies each."""

    resident_elements: int = 20480  # the largest padded group or forward row held in registers
    tile_elements: int = 1024  # in one chunk of rows or of a split group; twice that in the rows' backward
    thread_elements: int = 64  # that a thread of a split group loads before it waits for any
    programs_per_sm: int = 4  # the most that a looping kernel is planned with, in programs of four warps
    prefetch_tiles: int = 3  # how many trips the rows' backward loads ahead
    merge_launch_bytes: int = (
        32 << 20
    )  # from this size of a sample, a split GroupNorm may merge in launches of its own
    evicts: int = 1  # whether a split group's second pass tells L2 that it will not read again
    fills_waves: int = 1  # whether a split group gets more programs if its last wave would be far from full


# What is tried in place of each default. A tuning file may hold nothing else.
ALTERNATIVES = {
    "resident_elements": (5120, 10240),
    "tile_elements": (512, 2048),
    "thread_elements": (32, 128),
    "programs_per_sm": (2, 8),
    "prefetch_tiles": (0, 1, 2),
    "merge_launch_bytes": (0, 1 << 40),
    "evicts": (0,),
    "fills_waves": (0,),
}


class Tile(NamedTuple):
    """What a program holds at once: `chunks` blocks of [lines, positions]."""

    lines: int
    positions: int  # along a line
    vector: int  # elements per access, to which every contiguous run is aligned
    warps: int
    chunks: int = 1  # side by side along the lines, or one below the other in a group on chip
    snapped: bool = False  # see `geometry.vector_size`
    stages: int = 1  # one more than the trips that a loop loads ahead
    occupancy: int = 1  # programs that the plan counts on each SM holding

    @property
    def registers(self) -> int:
        """Return the most that a thread may use at that occupancy. Registers are handed out in eights."""
        return min(MOST_REGISTERS, REGISTERS_PER_SM // (32 * self.warps * self.occupancy) // 8 * 8)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def cut_into_chunks(size: int, smallest: int, most: int = MOST_CHUNKS) -> tuple[int, int]:
    """Return how many chunks of what power of two cover `size`, such as 5 of 64 for 320.

    Triton's blocks are powers of two, and lanes that are padding issue instructions like any other.
    """
    chunk = min(max(ceil_pow2(ceil_div(size, most)), smallest), ceil_pow2(size))
    return ceil_div(size, chunk), chunk


def warps_for(elements: int, per_thread: int, chip: Chip) -> int:
    return floor_pow2(min(elements // per_thread, 512) // chip.lanes)
