"""The reader of machine code."""

from helpers import compiled_work


def test_the_reader_of_machine_code_finds_planted_faults(uninterpreted):
    code = uninterpreted(compiled_work.bad_kernel_report)
    assert code.spill_bytes and code.fp64_instructions and code.atomics
