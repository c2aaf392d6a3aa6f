"""The reader of machine code."""

from helpers import compiled_work
from normsurgery.kernel_tools.inspection import sass


def test_the_reader_of_machine_code_finds_planted_faults(uninterpreted):
    code = uninterpreted(compiled_work.bad_kernel_report)
    assert code.spill_bytes and code.fp64_instructions and code.atomics


def test_the_reader_of_machine_code_counts_loops_and_waits():
    lines = ["MOV R0, RZ", ".L_x_0:", "LDG.E.128 R4, [R2.64]", "LDG.E.128 R8, [R2.64]", "FADD R0, R7, R0"]
    lines += ["LDG.E.128 R12, [R2.64]", "@P0 BRA `(.L_x_0)", "EXIT", "MUFU.RCP R0, R0"]
    listing = "\n".join(line if line.endswith(":") else f"/*0000*/ {line} ;" for line in lines)
    assert sass.issue(sass.parse(listing)) == sass.Issue(once=2, each_trip=5, bytes_in_flight=32)
