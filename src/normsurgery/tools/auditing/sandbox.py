"""Lending a model to the audit, and getting it back as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import tree_map
from normsurgery.tools.baselines import widened
from normsurgery.tools.snapshot import Snapshot

_HALVES = (torch.bfloat16, torch.float16)


class Sandbox(Snapshot):
    """The model's tensors work on copies of their data, so the originals are never written."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        weights = (*model.parameters(), *model.buffers())
        self.tensors: list[tuple[Tensor, Tensor, Tensor | None]] = [
            (t, t.data, t.grad if t.is_leaf else None) for t in weights
        ]
        # Any other may share its memory with a view or belong to a graph, so its values are written back instead.
        others = set(self.held_tensors) - set(weights)
        self.values = [(t, t.detach().clone()) for t in others if t.layout == torch.strided and not t.is_meta]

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
        super().restore()
        for tensor, values in self.values:
            if tensor.shape == values.shape and not tensor.allclose(values, 0, 0, equal_nan=True):
                tensor.data.copy_(values)
        for tensor, data, gradient in self.tensors:
            tensor.grad = None
            tensor.data = data
            tensor.grad = gradient


class NothingRounded(torch.overrides.TorchFunctionMode):
    """Inside, the model's own casts to 16 bits do nothing, and 16-bit inputs are widened."""

    def __torch_function__(
        self, function: Callable, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name = getattr(function, "__name__", "")
        if hasattr(
            function, "overloadpacket"
        ):  # autograd's own operators, which a dispatch mode is handing on
            return function(*args, **(kwargs or {}))
        if name in ("half", "bfloat16") or (
            name in ("to", "type") and any(arg is half for arg in args for half in _HALVES)
        ):
            return args[0].to(torch.float32, copy=True)
        # A tensor that is asked about, or changed, has to be the very one.
        kept = int(name.endswith("_") and "matmul" not in name)
        return function(*args[:kept], *tree_map(widened, args[kept:]), **tree_map(widened, kwargs or {}))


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
