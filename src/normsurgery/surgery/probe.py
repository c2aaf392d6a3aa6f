"""Checking a description against a module's own `forward`, on a copy with random parameters."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import members, outside_any_mode
from normsurgery.core.arguments import checked
from normsurgery.options import ComputeOptions, suggest
from normsurgery.spec import KINDS, Call, Inputs, Outputs, Parameters, operators
from normsurgery.surgery.adapters import (
    INSTANCE_NORMS,
    Describe,
    NormSpec,
    Probed,
    is_registered,
    row_shape,
    run_spec,
)
from normsurgery.surgery.classes import original_class

TOLERANCE = 2e-5  # of the largest value: some hundred fp32 roundings
# No input is smaller. An eps below its square is a guard against zeros, however a class writes it.
SMALLEST_SPREAD = 1e-3
_TORCHS_NORMS = {"group_norm", "layer_norm", "rms_norm", "instance_norm"}
_CASTS = {"float", "to", "type", "type_as"}
_PERMUTES = {
    "permute",
    "transpose",
    "movedim",
    "moveaxis",
    "swapaxes",
    "contiguous",
    "view",
    "reshape",
    "flatten",
}
_QUESTIONS = {"__get__", "dim", "size", "is_contiguous", "unsqueeze", "squeeze"}


def probe(module: nn.Module, description: Describe) -> Probed | str:
    """What holds for the module, or how it differs from its description. It and all random state stay as they are."""
    generator = torch.Generator().manual_seed(0)
    with (
        outside_any_mode(),  # fake tensors would have no values to compare
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        problems = []
        # Sharding libraries keep parameters empty, or in pieces, between calls. Then any width will do.
        for shape in (None, _whole_shape(module)):
            try:
                return _compare(_stand_in(module, generator, shape), description, generator)
            except Exception as error:  # foreign code can raise anything
                problems.append(f"the probe raised {type(error).__name__}: {error}")
        return problems[0]


def signature(module: nn.Module) -> Any:
    """Equal for modules that the probe cannot tell apart."""
    settings = [
        (name, value)
        for name, value in vars(module).items()
        if name not in _EVERY_MODULES and not name.startswith("low_precision")
    ]
    if not all(
        isinstance(value, int | float | str | torch.Size | None) or _is_sizes(value) for _, value in settings
    ):
        return module
    tensors = (*members(module, "parameters").items(), *members(module, "buffers").items())
    if any(t is not None and not t.is_floating_point() for _, t in tensors):
        return module
    shapes = [(name, t if t is None else t.shape) for name, t in tensors]
    children = [
        (name, child if child is None else signature(child))
        for name, child in members(module, "modules").items()
    ]
    return original_class(module), *settings, *shapes, *children


_EVERY_MODULES = set(vars(nn.Module()))


def _is_sizes(value: Any) -> bool:
    return type(value) is tuple and all(type(size) is int for size in value)


def _whole_shape(module: nn.Module) -> tuple[int, ...]:
    shape = getattr(module, "normalized_shape", None) or getattr(module, "num_channels", None)
    return (
        tuple(shape) if isinstance(shape, tuple | list) else (shape or 8 * getattr(module, "num_groups", 1),)
    )


def _compare(module: Any, description: Describe, generator: torch.Generator) -> Probed | str:
    spec = description(module)
    if spec.weight is not None and spec.weight.numel() < 2:
        raise ValueError("a weight of fewer than two elements proves nothing.")
    if spec.kind not in KINDS:
        return f"NormSpec.kind cannot be {spec.kind!r}. {suggest(spec.kind, KINDS)}"
    if spec.kind == "groupnorm" and (spec.unit_offset or spec.channels_first):
        return "unit_offset and channels_first do not apply to a groupnorm"

    def difference(x: Tensor, training: bool = True, with_gradients: bool = True) -> str:
        for part in module.modules():
            part.training = training
        inputs = [x.requires_grad_(), *(p for p in module.parameters())]
        inputs += [t for t in vars(module).values() if isinstance(t, Tensor) and t.requires_grad]
        torch.default_generator.manual_seed(0)  # the same dropout on both sides
        own = module.forward(x)
        torch.default_generator.manual_seed(0)
        ours = run_spec(description(module), x, Probed(), ComputeOptions(), _with_operators)
        if not _agree(own, ours):
            return "its output differs from the adapter's on a probe"
        if with_gradients:
            dy, inputs = _random(own.shape, generator), [t for t in inputs if t.requires_grad]
            gradients = (torch.autograd.grad(y, inputs, dy, materialize_grads=True) for y in (own, ours))
            if not all(map(_agree, *gradients)):
                return "its gradients differ from the adapter's on a probe"
        return ""

    shapes, outcomes = _input_shapes(module, spec), dict[int, Any]()
    for shape in shapes:
        try:
            outcomes[len(shape)] = difference(_random(shape, generator) + 0.5, with_gradients=False)
        except Exception as error:  # it need not take every rank
            outcomes[len(shape)] = error
    shapes = [shape for shape in shapes if outcomes[len(shape)] == ""]
    if not shapes:
        problem = next((text for text in outcomes.values() if isinstance(text, str)), None)
        if problem is None:
            raise next(iter(outcomes.values()))
        return problem
    # Small input shows where eps is added; large input shows clamps.
    small = max(math.sqrt(spec.eps or 1e-7), SMALLEST_SPREAD if spec.eps else 0)
    for training, spread in ((True, 1.0), (False, small), (True, 1000.0)):
        if problem := difference((_random(shapes[0], generator) + 0.5) * spread, training):
            return problem
    zeros = torch.zeros(shapes[0], dtype=torch.float32)
    if module.forward(zeros).isfinite().all() and difference(zeros, with_gradients=False):
        return "its output differs from the adapter's on zeros"
    return _habits(module, description, _random(shapes[0], generator), tuple(sorted(map(len, shapes))))


def _habits(module: Any, description: Describe, x: Tensor, ranks: tuple[int, ...]) -> Probed | str:
    """Its rules for dtype and layout."""
    is_guessed = description.__module__ == "normsurgery.integrations.torch"
    before = dict(vars(module))
    with _Calls() as calls:
        y = module.forward(x)
    norms = [name for name in calls.names if name in _TORCHS_NORMS]
    if is_guessed:
        others = set(calls.names) - _TORCHS_NORMS - _CASTS - _PERMUTES - _QUESTIONS
        has_effects = any(value is not before.get(name) for name, value in vars(module).items())
        if len(norms) != 1 or others or has_effects:
            return "it does more than cast or permute around torch's norm"
    probed = Probed(ranks, "", description(module).channels_first and y.is_contiguous())
    if len(norms) == 1 and _CASTS & set(calls.names) and (is_guessed or is_registered(description)):
        dtypes = {torch.bfloat16: "input", torch.float32: "float32"}
        return probed._replace(output=dtypes[module.forward(x.bfloat16()).dtype])
    # FSDP1 holds weights as plain attributes, which `Module.bfloat16` misses.
    for name, value in vars(module).items():
        if isinstance(value, Tensor) and value.is_floating_point():
            vars(module)[name] = value.bfloat16()
    if module.bfloat16().forward(x.bfloat16()).dtype != torch.bfloat16:
        return "it does not keep a 16-bit input's dtype"
    return probed


class _Calls(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def _with_operators(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    return Outputs(operators.composite(checked(call, inputs, parameters, options), inputs, parameters))


def _agree(own: object, ours: Tensor) -> bool:
    if not isinstance(own, Tensor) or (own.shape, own.dtype) != (ours.shape, ours.dtype):
        return False
    return bool((own - ours).abs().max() <= TOLERANCE * ours.abs().max())


def _input_shapes(module: Any, spec: NormSpec) -> list[tuple[int, ...]]:
    """One of each rank up to five, the commonest first."""
    row = row_shape(spec) or (8,)
    if spec.kind == "groupnorm":
        usual = spec.num_groups if isinstance(module, INSTANCE_NORMS) else 4 * spec.num_groups
        row = (getattr(module, "num_channels", usual) if spec.weight is None else spec.weight.numel(),)
    if spec.kind == "groupnorm" or spec.channels_first:
        return [(2, *row, *rest) for rest in ((3, 5), (2, 3, 2), (7,), ())]
    leading = [(2, 3, 2), (2, 3), (3,), (), (2, 1, 3, 2)]
    return [
        (*sizes, *row)
        for sizes in (
            leading if isinstance(module, nn.LayerNorm) else sorted(leading, key=lambda s: len(s) != 2)
        )
    ]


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
