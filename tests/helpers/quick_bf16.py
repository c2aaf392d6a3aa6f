"""bf16 products at fp32's speed, for tests of whole models. As a script, it runs another script that way.

On a CPU without bf16 instructions, torch's own are many times slower. These too add up in fp32 and round once.
"""

import runpy
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward}


class QuickBf16(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket not in PRODUCTS or args[0].dtype != torch.bfloat16 or not args[0].is_cpu:
            return operator(*args, **(kwargs or {}))
        wide = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, wide)


if __name__ == "__main__":
    del sys.argv[0]
    with QuickBf16():
        runpy.run_path(sys.argv[0], run_name="__main__")
