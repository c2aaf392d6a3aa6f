"""GroupNorm over one image that is split among processes. It runs on CPUs:

torchrun --nnodes 1 --nproc-per-node 4 --master-addr 127.0.0.1 examples/sharded.py
"""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from normsurgery import apply_low_precision_norm
from normsurgery.distributed import sharded_group_norm
from normsurgery.tools.memory import live_bytes

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # every rank makes the same image, to check its own part against
image = (torch.randn(1, 128, 256, 256) + torch.linspace(-5, 5, 256)[:, None]).bfloat16()
block = nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU())
norm = block[0]
nn.init.normal_(norm.weight)
expected = block(image.float()).detach()

# With plain tensors: each rank passes its own rows.
local = image.chunk(ranks, dim=2)[rank].contiguous().requires_grad_()
with (
    mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
    mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
):
    y, allocated = live_bytes(
        lambda: sharded_group_norm(local, 32, norm.weight, norm.bias, activation="silu")
    )
    y.float().square().mean().backward()
torch.testing.assert_close(y.float(), expected.chunk(ranks, dim=2)[rank], rtol=2**-7, atol=1e-4)

# With a DTensor: a swapped GroupNorm needs nothing more.
apply_low_precision_norm(block)
whole = block(distribute_tensor(image, init_device_mesh("cpu", (ranks,)), [Shard(2)]))
torch.testing.assert_close(whole.to_local(), y)

if rank == 0:
    print(f"{ranks} ranks agree with the unsharded norm.")
    print(f"Input, output and statistics on rank 0: {(local.nbytes + allocated) / 2**20:.2f} MiB")
    print(
        f"Forward: {gather.call_count} all-gather of {gather.call_args.args[1].nbytes} bytes from each rank"
    )
    print(f"Backward: {reduce.call_count} all-reduce of {reduce.call_args.args[0].nbytes} bytes")
dist.destroy_process_group()
