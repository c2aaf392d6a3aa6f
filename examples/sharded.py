"""Train a network of convolutions and GroupNorms on images whose rows are split among processes.

It needs `pip install nvidia-physicsnemo`, and runs on CPUs:

torchrun --nnodes 1 --nproc-per-node 3 --master-addr 127.0.0.1 examples/sharded.py
"""

import copy

import torch
import torch.distributed as dist
from physicsnemo.distributed import DistributedManager
from physicsnemo.domain_parallel import ShardTensor, register_custom_ops
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from normsurgery import apply_low_precision_norm, summary


def network():
    layers = [nn.Conv2d(3, 16, 3, padding=1)]
    for channels in (16, 3):
        layers += [nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, channels, 3, padding=1)]
    return nn.Sequential(*layers)


def train(model, noisy, clean):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = (model(noisy) - clean).square().mean()
        loss.backward()
        optimizer.step()
        losses.append((loss.full_tensor() if isinstance(loss, ShardTensor) else loss).item())
    return losses


def sharded(images):
    """Return this rank's rows. The shards are uneven unless the ranks divide the height."""
    rows = images.tensor_split(mesh.size(), dim=2)[mesh.get_local_rank()]
    return ShardTensor.from_local(rows.to(device).contiguous(), mesh, [Shard(2)])


DistributedManager.initialize()
register_custom_ops()  # PhysicsNeMo does this itself only where there is a GPU
device = DistributedManager().device
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
torch.backends.cudnn.allow_tf32 = False

torch.manual_seed(0)  # every rank makes the same images and weights
clean = torch.randn(2, 3, 50, 32) + torch.linspace(-2, 2, 50)[:, None]
noisy, stock = clean + 0.3 * torch.randn_like(clean), network().to(device)
model = apply_low_precision_norm(copy.deepcopy(stock))

losses = train(model, sharded(noisy), sharded(clean))
on_one_device = train(stock, noisy.to(device), clean.to(device))
torch.testing.assert_close(losses, on_one_device, rtol=1e-4, atol=0)
if dist.get_rank() == 0:
    print(summary(model))
    print(f"{mesh.size()} ranks agree with one device:", *(f"{loss:.4f}" for loss in losses))
DistributedManager.cleanup()
