"""Checking a description against a module's own `forward`, on a copy with random parameters."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from normsurgery._compat import members
from normsurgery.core import operators
from normsurgery.core.arguments import checked
from normsurgery.options import ComputeOptions, suggest
from normsurgery.spec import KINDS, Call, Operands
from normsurgery.surgery.adapters import Describe, NormSpec, row_shape, run_spec
from normsurgery.surgery.classes import original_class

TOLERANCE = 2e-5  # of the largest value: some hundred fp32 roundings


def mismatch(module: nn.Module, description: Describe) -> str | None:
    """How the module differs from its description, if it does. Neither it nor any random state changes."""
    generator = torch.Generator().manual_seed(0)
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        problems = []
        # Sharding libraries keep parameters empty, or in pieces, between calls. Then any width will do.
        for shape in (None, _whole_shape(module)):
            try:
                return _compare(_stand_in(module, generator, shape), description, generator)
            except Exception as error:  # foreign code can raise anything
                problems.append(f"the probe raised {type(error).__name__}: {error}")
        return problems[0]


def _whole_shape(module: nn.Module) -> tuple[int, ...]:
    shape = getattr(module, "normalized_shape", None) or getattr(module, "num_channels", None)
    return (
        tuple(shape) if isinstance(shape, tuple | list) else (shape or 8 * getattr(module, "num_groups", 1),)
    )


def _compare(module: nn.Module, description: Describe, generator: torch.Generator) -> str | None:
    spec = description(module)
    if spec.weight is not None and spec.weight.numel() < 2:
        raise ValueError("a weight of fewer than two elements proves nothing.")
    if spec.kind not in KINDS:
        return f"NormSpec.kind cannot be {spec.kind!r}. {suggest(spec.kind, KINDS)}"
    if spec.kind == "groupnorm" and (spec.unit_offset or spec.channels_first):
        return "unit_offset and channels_first do not apply to a groupnorm"
    # Small input shows where eps is added; large input shows clamps.
    for training, spread in ((True, 1.0), (False, math.sqrt(spec.eps or 1e-7)), (True, 1000.0)):
        for part in module.modules():
            part.training = training
        x = (_random(_input_shape(module, spec), generator) + 0.5).mul(spread).requires_grad_()
        inputs = [x, *(t for t in (spec.weight, spec.bias) if t is not None and t.requires_grad)]
        torch.default_generator.manual_seed(0)  # the same dropout on both sides
        own = module.forward(x)
        torch.default_generator.manual_seed(0)
        ours = run_spec(description(module), x, ComputeOptions(), _with_operators)
        if not _agree(own, ours):
            return "its output differs from the adapter's on a probe"
        dy = _random(own.shape, generator)
        if not all(map(_agree, torch.autograd.grad(own, inputs, dy), torch.autograd.grad(ours, inputs, dy))):
            return "its gradients differ from the adapter's on a probe"
    if module.bfloat16().forward(x.detach().bfloat16()).dtype != torch.bfloat16:
        return "it does not keep a 16-bit input's dtype"
    return None


def _with_operators(call: Call, operands: Operands, options: ComputeOptions) -> Tensor:
    return operators.composite(checked(call, operands, options), operands)


def _agree(own: object, ours: Tensor) -> bool:
    if not isinstance(own, Tensor) or (own.shape, own.dtype) != (ours.shape, ours.dtype):
        return False
    return bool((own - ours).abs().max() <= TOLERANCE * ours.abs().max())


def _input_shape(module: nn.Module, spec: NormSpec) -> tuple[int, ...]:
    if spec.kind == "groupnorm":
        channels = (
            getattr(module, "num_channels", 4 * spec.num_groups) if spec.weight is None else len(spec.weight)
        )
        return (2, channels, 3, 5)
    row = row_shape(spec) or (8,)
    if spec.channels_first:
        return (2, *row, 3, 5)
    return (2, 3, 2, *row) if isinstance(module, nn.LayerNorm) else (2, 3, *row)


def _random(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _stand_in(module: nn.Module, generator: torch.Generator, shape: tuple[int, ...] | None) -> nn.Module:
    """A CPU copy in the original class, without hooks. Ones and zeros would hide faults, so values are random."""

    def fresh(tensor: Tensor | None, whole: tuple[int, ...] | None = None) -> Tensor | None:
        if tensor is None:
            return None
        if tensor.is_floating_point():
            return _random(whole or tensor.shape, generator)
        return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().cpu().clone()

    copy: nn.Module = object.__new__(original_class(module))
    vars(copy).update({**vars(module), **vars(nn.Module())})
    vars(copy).pop("forward", None)
    for name, value in vars(module).items():
        if isinstance(value, Tensor):  # FSDP1 holds weights as plain attributes
            vars(copy)[name] = fresh(value, shape).requires_grad_(value.is_floating_point())  # type: ignore[union-attr]
    for name, parameter in members(module, "parameters").items():
        value = fresh(parameter, shape)
        copy.register_parameter(
            name, None if value is None else nn.Parameter(value, value.is_floating_point())
        )
    for name, buffer in members(module, "buffers").items():
        copy.register_buffer(name, fresh(buffer))
    for name, child in members(module, "modules").items():
        copy.register_module(name, child if child is None else _stand_in(child, generator, shape))
    return copy
