"""`python -m ptx_machine SCRIPT [ARGUMENTS]` runs a script with the machine as Triton's driver."""

import runpy
import sys
from collections import Counter

from helpers.quick_bf16 import QuickBf16
from ptx_machine import executing

del sys.argv[0]
with executing() as runs, QuickBf16():
    runpy.run_path(sys.argv[0], run_name="__main__")
print("launches on the PTX machine:", dict(Counter(run.name for run in runs)))
