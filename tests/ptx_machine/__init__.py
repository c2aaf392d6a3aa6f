"""Runs the PTX that Triton compiles for an NVIDIA GPU on CPU tensors, with NumPy.

Triton's interpreter runs a kernel's Python. This runs what the compiler made of it: vector accesses, thread
layouts, shuffles, shared memory and asynchronous copies. It raises `Fault` on an access that is out of bounds
or misaligned, and on a barrier that only some threads reach. It refuses a tensor that the kernel was not compiled
for. TRITON_INTERPRET must not be 1.

Threads run in lockstep, so it shows neither races nor time. Approximate instructions are exact here. An
instruction that it does not know, such as an atomic or a matrix product, raises `NotImplementedError`.
"""

from ptx_machine.driver import executing
from ptx_machine.memory import Fault

__all__ = ["Fault", "executing"]
