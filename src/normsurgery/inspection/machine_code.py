"""Reading a compiled kernel: registers, spills, forbidden instructions, and the width of its accesses."""

from __future__ import annotations

import functools
import inspect
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton

from normsurgery.backends.on_triton import tiles

_NVIDIA_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_AMD_BITS = {"dwordx4": 128, "dwordx3": 96, "dwordx2": 64, "dword": 32, "short": 16, "byte": 8}


class MachineCode(NamedTuple):
    registers: int
    spill_bytes: int  # for each thread
    shared_bytes: int
    fp64_instructions: int
    atomics: int
    access_bits: list[int]  # the distinct widths of the loads and stores of activations and 8-bit codes


@functools.cache
def read(compiled: Any) -> MachineCode:
    return _read_nvidia(compiled) if "cubin" in compiled.asm else _read_amd(compiled)


def _read_nvidia(compiled: Any) -> MachineCode:
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        usage, listing = _run("cuobjdump", "--dump-resource-usage", binary), _run("nvdisasm", "-c", "-g", binary)
    code = list(_located(listing, r'//## File "(.*?)", line (\d+)', r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)"))
    accesses = (op for op, at in code if re.match("LDG|STG", op) and op != "LDGDEPBAR" and _is_tile_access(*at))
    return MachineCode(
        _number(r"REG:(\d+)", usage),
        _number(r"STACK:(\d+)", usage),
        compiled.metadata.shared,
        sum(bool(re.match(r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64", op)) for op, _ in code),
        sum(bool(re.match(r"ATOM|RED(G|\.)", op)) for op, _ in code),
        sorted({_number(r"\.[US]?(8|16|64|128|256)\b", op, 32) for op in accesses}),
    )


def _read_amd(compiled: Any) -> MachineCode:
    listing = compiled.asm["amdgcn"]
    code = list(_located(listing, r"\.loc\s.*;\s(\S+?):(\d+)", r"^\s+([a-z]\w+)"))
    accesses = (op for op, at in code if re.match("(global|buffer)_(load|store)", op) and _is_tile_access(*at))
    return MachineCode(
        _number(r"\.vgpr_count:\s+(\d+)", listing),
        _number(r"\.private_segment_fixed_size:\s+(\d+)", listing),
        compiled.metadata.shared,
        sum("_f64" in op for op, _ in code),
        sum("atomic" in op for op, _ in code),
        sorted({next(bits for name, bits in _AMD_BITS.items() if name in op) for op in accesses}),
    )


def _located(listing: str, location: str, instruction: str) -> Iterator[tuple[str, tuple[str, int]]]:
    """Each opcode, with the source file and line that it came from."""
    source = ("", 0)
    for line in listing.splitlines():
        if found := re.search(location, line):
            source = (found.group(1), int(found.group(2)))
        elif found := re.search(instruction, line):
            yield found.group(1), source


@functools.cache
def _is_tile_access(file: str, line: int) -> bool:
    sources = (inspect.getsourcelines(helper.fn) for helper in (tiles.load_tile, tiles.store_tile))
    return Path(file).name == "tiles.py" and any(first <= line < first + len(lines) for lines, first in sources)


def _number(pattern: str, text: str, default: int | None = None) -> int:
    found = re.search(pattern, text)
    if found is not None:
        return int(found.group(1))
    if default is None:
        raise RuntimeError(f"the compiler's report has no match for {pattern}")
    return default


def _run(tool: str, *arguments: str | Path) -> str:
    return subprocess.run([_NVIDIA_TOOLS / tool, *arguments], capture_output=True, text=True, check=True).stdout
