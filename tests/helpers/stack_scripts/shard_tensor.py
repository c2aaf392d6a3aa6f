"""It runs under torchrun on two ranks, in processes that can import PhysicsNeMo."""

import copy

import torch
import torch.distributed as dist
from physicsnemo.domain_parallel import ShardTensor, register_custom_ops
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from helpers.launches import kernels_run
from helpers.models import randomised
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm
from normsurgery.distributed import sharded_group_norm

dist.init_process_group("gloo")
register_custom_ops()
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
stock = randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU())).cpu()
model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
whole, dy = (torch.randn(2, 2, 8, 13, 16) + torch.arange(13.0)[:, None]).bfloat16()
rows = [slice(0, 4), slice(4, 13)][dist.get_rank()]
local = whole[:, :, rows].contiguous().requires_grad_()


def with_kept_bytes(function):
    kept = {}

    def note(tensor):
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return function(), sum(kept.values())


x = ShardTensor.from_local(local, mesh, [Shard(2)])
with kernels_run() as launched:
    y, kept = with_kept_bytes(lambda: model(x))
    y.to_local().backward(dy[:, :, rows])
assert type(y) is ShardTensor and y.shape == whole.shape and y.placements == x.placements
assert {"group_apply", "group_input_gradient"} <= set(launched)
assert (
    kept == with_kept_bytes(lambda: sharded_group_norm(local, 2, *model.parameters(), activation="silu"))[1]
)

exact = stock(wide := whole.float().requires_grad_())
exact.backward(dy.float())
found = [y.to_local(), local.grad, *(p.grad for p in model.parameters())]
assert_same(found, [exact[:, :, rows], wide.grad[:, :, rows], *(p.grad for p in stock.parameters())], 0.01)
print(f"Rank {dist.get_rank()} keeps {kept / local.numel():.2f} bytes for each element.")
dist.destroy_process_group()
