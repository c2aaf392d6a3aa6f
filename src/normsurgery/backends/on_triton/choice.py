"""The Triton backend for a call, with the limits and the tuning of its GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton

from normsurgery.backends import settings
from normsurgery.backends.contract import KernelError
from normsurgery.backends.on_triton.constants import INTERPRETED
from normsurgery.backends.on_triton.groups import Groups
from normsurgery.backends.on_triton.program import Program
from normsurgery.backends.on_triton.rows import Rows
from normsurgery.backends.on_triton.tuned import tuning_for
from normsurgery.backends.plans import Chip
from normsurgery.spec import Spec

# The kernels would take a name that they do not know for no activation, or for fp8.
ACTIVATIONS = (None, "silu", "relu", "gelu", "gelu_tanh", "mish", "leaky_relu")
FORMATS = ("input", "half", "int8", "fp8")


def planner_for(spec: Spec, device: torch.device) -> Callable[[Spec, str], Program]:
    """Return a function that plans one stage of that call, or of the same call on another batch."""
    if device.type != "cuda" and not _has_stand_in(device):
        raise RuntimeError(
            f"backend='triton' needs a GPU tensor, but the input is on {device}. To interpret the kernels "
            "on CPU tensors, set TRITON_INTERPRET=1 before Triton is first imported."
        )
    if spec.activation not in ACTIVATIONS or spec.keep not in FORMATS:
        raise KernelError("there is no Triton kernel for this activation or format", str(spec))
    chip = chip_of(device)
    tuning = settings.current.tuning or tuning_for(spec, chip)
    planner = Groups if spec.kind == "groupnorm" else Rows
    return lambda call, stage: planner(call, device, chip, tuning).program(stage)


def chip_of(device: torch.device) -> Chip:
    return settings.current.chip or (_real_chip(device.index) if device.type == "cuda" else Chip())


@functools.cache
def _real_chip(index: int) -> Chip:
    properties: Any = torch.cuda.get_device_properties(index)
    prefetches = torch.version.hip is None and properties.major >= 8
    chip = Chip(properties.multi_processor_count, prefetches, properties.warp_size, properties.name)
    # Only prefetching needs more shared memory than every GPU has, and ROCm does not report this figure.
    return chip._replace(shared_bytes=properties.shared_memory_per_block_optin) if prefetches else chip


def _has_stand_in(device: torch.device) -> bool:
    """Return whether the interpreter, or a driver that stands in for a GPU, can take tensors from there."""
    if settings.current.compiles_only or (INTERPRETED and device.type == "cpu"):
        return True
    try:
        return device.type == "cpu" == triton.runtime.driver.active.get_active_torch_device().type
    except RuntimeError:  # there is no driver
        return False
