"""Lending a model to the audit, and getting it back as it was."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import members
from normsurgery.surgery.swap import skip_reasons

_HALVES = (torch.bfloat16, torch.float16)


class RandomState:
    """Of torch, Python and NumPy."""

    def __init__(self) -> None:
        self.numpy: Any = sys.modules.get("numpy")
        self.states = torch.get_rng_state(), random.getstate(), self.numpy and self.numpy.random.get_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        random.setstate(self.states[1])
        if self.numpy:
            self.numpy.random.set_state(self.states[2])
        for device, state in enumerate(self.cuda):
            torch.cuda.set_rng_state(state, device)


class Sandbox:
    """Parameters and buffers work on copies of their data, so the originals are never written."""

    def __init__(self, model: nn.Module) -> None:
        self.random = RandomState()
        self.modules = [
            (m, type(m), vars(m), dict(vars(m)), dict(members(m, "buffers")), skip_reasons.get(m))
            for m in model.modules()
        ]
        self.tensors: list[tuple[Tensor, Tensor, Tensor | None]] = [
            (t, t.data, t.grad if t.is_leaf else None) for t in (*model.parameters(), *model.buffers())
        ]

    @property
    def has_16_bit_tensors(self) -> bool:
        return any(data.dtype in _HALVES for _, data, _ in self.tensors)

    def begin_pass(self, in_fp32: bool) -> None:
        """Every pass starts from the same weights, buffers and random state, without dropout."""
        self.restore()
        for tensor, data, _ in self.tensors:
            widens = in_fp32 and data.dtype in _HALVES
            tensor.grad = None
            tensor.data = data.float() if widens else data.clone()
        # The same seed is not enough: on a GPU, dropout's mask depends on the dtype.
        for module, *_ in self.modules:
            for name, value in vars(module).items():
                is_rate = "drop" in name or (name == "p" and "drop" in type(module).__name__.lower())
                if is_rate and isinstance(value, float) and 0 < value < 1:
                    vars(module)[name] = 0.0

    def restore(self) -> None:
        for module, cls, holder, attributes, buffers, reason in self.modules:
            module.__class__, module.__dict__ = cls, holder
            for live, before in ((vars(module), attributes), (members(module, "buffers"), buffers)):
                live.clear()
                live.update(before)
            skip_reasons.pop(module, None)
            if reason is not None:
                skip_reasons[module] = reason
        for tensor, data, gradient in self.tensors:
            tensor.grad = None
            tensor.data = data
            tensor.grad = gradient
        self.random.restore()


@contextlib.contextmanager
def true_fp32() -> Iterator[None]:
    """TF32 has no more mantissa than fp16, so a reference must do without."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as undo:
        # Where torch has a newer set of switches too, reading an older one raises if the two disagree. Models
        # do read them, in `cudnn.flags`, so both sets change. The older one goes first, as it sets the newer.
        newer = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn) if hasattr(cudnn, "conv") else ()
        for switch in newer:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for switch in newer:
            switch.fp32_precision = "ieee"
        yield
