"""What the tests of Composer's automatic microbatching run on each rank."""

import os
import types
from unittest import mock

import torch
import torch.distributed as dist
from composer import Event
from composer.devices import DeviceCPU, DeviceGPU
from composer.distributed.shared_utils import add_fsdp_oom_hooks
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from helpers.models import DEVICE, autocast
from normsurgery import LowPrecisionNorm
from normsurgery.tools.memory import live_bytes


class Unit(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(32, 32, 1), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 32, 1))


def prepared(has_hooks, **options):
    """Go through the Trainer's steps by hand, since it refuses FSDP on a CPU."""
    # Composer reads these, and skips its collectives without them.
    os.environ.update(WORLD_SIZE=str(dist.get_world_size()), RANK=str(dist.get_rank()))
    algorithm, model = LowPrecisionNorm(**options), nn.Sequential(Unit(), Unit(), Unit()).to(DEVICE)
    state = types.SimpleNamespace(model=model, automicrobatch_fsdp_hook_handles=[])
    algorithm.apply(Event.INIT, state, mock.Mock())
    policy = ModuleWrapPolicy([Unit])
    state.model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device(DEVICE))
    if has_hooks:
        device = DeviceCPU() if DEVICE == "cpu" else DeviceGPU(torch.cuda.current_device())
        state.automicrobatch_fsdp_hook_handles = add_fsdp_oom_hooks(state.model, device)

    def forward(x):
        if algorithm.match(Event.BEFORE_FORWARD, state):
            algorithm.apply(Event.BEFORE_FORWARD, state, mock.Mock())
        with autocast():
            return state.model(x).float().sum()

    return state, forward, torch.randn(16, 32, 16, 16, device=DEVICE)


def kept_bytes(has_hooks, **options):
    _, forward, x = prepared(has_hooks, **options)
    forward(x).backward()
    loss, kept = live_bytes(lambda: forward(x))
    loss.backward()
    return kept


def error_after_the_other_runs_out(unit):
    """Rank 0 runs out of memory in the last operator of that unit's backward pass. Return each rank's error."""
    state, forward, x = prepared(True)

    def run_out(gradient):
        raise RuntimeError("out of memory here")

    def plant(module, args, output):
        output.grad_fn.register_hook(lambda *gradients: run_out(gradients))

    if dist.get_rank() == 0:
        state.model.module[unit].module[0].register_forward_hook(plant)
    message = ""
    try:
        forward(x).backward()
    except RuntimeError as error:
        message = str(error)
    # This is the Trainer's part of the exchange.
    has_finished = False
    while not has_finished:
        ran_out, finished = (torch.tensor([1], dtype=torch.uint8, device=DEVICE) for _ in range(2))
        dist.all_reduce(ran_out, dist.ReduceOp.MAX)
        dist.all_reduce(finished, dist.ReduceOp.MIN)
        has_finished = bool(finished)
    return message
