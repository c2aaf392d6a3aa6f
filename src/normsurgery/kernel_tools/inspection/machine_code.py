"""Reading a compiled kernel: registers, spills, forbidden instructions, and the width of its accesses."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

from normsurgery.backends.on_triton import activation_io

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
def read(compiled: CompiledKernel) -> MachineCode:
    return _read_nvidia(compiled) if "cubin" in compiled.asm else _read_amd(compiled)


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    usage = _run("cuobjdump", "--dump-resource-usage", cubin)
    return _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)


def _read_nvidia(compiled: CompiledKernel) -> MachineCode:
    code = re.findall(
        r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*).*;", _run("nvdisasm", "-c", compiled.asm["cubin"])
    )
    return MachineCode(
        *registers_and_spills(compiled.asm["cubin"]),
        compiled.metadata.shared,
        sum(bool(re.match(r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64", op)) for op in code),
        sum(bool(re.match(r"ATOM|RED(G|\.)", op)) for op in code),
        sorted(set(_ptx_access_bits(compiled.asm["ptx"]))),
    )


def _ptx_access_bits(ptx: str) -> Iterator[int]:
    """Read them from the PTX, whose source locations are exact where those of the scheduled machine code are not."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    access = r"((?:ld|st)\.global\S*|cp\.async\.c[ag]\.shared\.global.*)"
    for instruction, file in _located(ptx, r"\.loc\s+(\d+)", access):
        if not _moves_activations(files[file]):
            continue
        if instruction.startswith("cp"):
            yield 8 * int(re.findall(r"\],\s*(\w+)", instruction)[-1], 0)
        else:
            yield _number(r"\.v(\d)", instruction, 1) * _number(r"\.[bfus](\d+)$", instruction)


def _read_amd(compiled: CompiledKernel) -> MachineCode:
    listing = compiled.asm["amdgcn"]
    code = list(_located(listing, r"\.loc\s.*;\s(\S+?):\d+", r"^\s+([a-z]\w+)"))
    accesses = (
        op for op, at in code if re.match("(global|buffer)_(load|store)", op) and _moves_activations(at)
    )
    return MachineCode(
        _number(r"\.vgpr_count:\s+(\d+)", listing),
        _number(r"\.private_segment_fixed_size:\s+(\d+)", listing),
        compiled.metadata.shared,
        sum("_f64" in op for op, _ in code),
        sum("atomic" in op for op, _ in code),
        sorted({next(bits for name, bits in _AMD_BITS.items() if name in op) for op in accesses}),
    )


def _located(listing: str, location: str, instruction: str) -> Iterator[tuple[str, str]]:
    """Each instruction, with the source file that it came from."""
    source = ""
    for line in listing.splitlines():
        if match := re.search(location, line):
            source = match.group(1)
        elif match := re.search(instruction, line):
            yield match.group(1), source


def _moves_activations(file: str) -> bool:
    return Path(file).name == Path(activation_io.__file__).name


def _number(pattern: str, text: str, default: int | None = None) -> int:
    match = re.search(pattern, text)
    if match is not None:
        return int(match.group(1))
    if default is None:
        raise RuntimeError(f"the compiler's report has no match for {pattern}")
    return default


def _run(tool: str, flag: str, cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(cubin)
        return subprocess.run(
            [_NVIDIA_TOOLS / tool, flag, binary], capture_output=True, text=True, check=True
        ).stdout
