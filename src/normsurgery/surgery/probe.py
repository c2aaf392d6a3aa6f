"""Checking a description against a module's own `forward`, on a copy with random parameters."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import members, outside_any_mode, outside_function_modes
from normsurgery.core.arguments import checked
from normsurgery.options import ComputeOptions, suggest
from normsurgery.spec import KINDS, Call, Inputs, Outputs, Parameters, operators
from normsurgery.surgery.classes import original_class
from normsurgery.surgery.registry import is_registered
from normsurgery.surgery.specs import (
    INSTANCE_NORMS,
    Describe,
    NormSpec,
    Probed,
    has_heads,
    row_shape,
    run_spec,
)
from normsurgery.surgery.watch import CASTS, TORCHS_NORMS, Operators, Watch

TOLERANCE = 2e-5  # of the largest value: some hundred fp32 roundings
# No input is smaller. An eps below its square is a guard against zeros, however a class writes it.
SMALLEST_SPREAD = 1e-3


def probe(module: nn.Module, describe: Describe) -> Probed | str:
    """What holds for the module, or how it differs from a written description."""
    problems = []
    with undisturbed():
        for shape in possible_shapes(module):
            try:
                return Trial(module, shape).compare(describe, is_registered(describe))
            except Exception as error:  # foreign code can raise anything
                problems.append(f"the probe raised {type(error).__name__}: {error}")
    return problems[0]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Inside, nothing that the caller has set applies, and all random state stays as it is."""
    with (
        outside_any_mode(),  # fake tensors would have no values to compare
        outside_function_modes(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def possible_shapes(module: nn.Module) -> tuple[tuple[int, ...] | None, ...]:
    """For its parameters. Sharding libraries keep those empty, or in pieces, between calls. Then any width will do."""
    shape = getattr(module, "normalized_shape", None) or getattr(module, "num_channels", None)
    if isinstance(shape, tuple | list):
        return None, tuple(shape)
    return None, (shape or 8 * getattr(module, "num_groups", 1),)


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


class Trial:
    """A copy of the module, with its parameters in that shape if one is given."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...] | None, watch: Watch | None = None) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.module: Any = _stand_in(module, self.generator, shape)
        self.watch = watch

    def inputs(self, spec: NormSpec, shape: tuple[int, ...], spread: float = 1.0) -> Inputs:
        x = (_random(shape, self.generator) + 0.5) * spread
        return Inputs(x, gate=None if spec.gate_activation is None else 2 * _random(shape, self.generator))

    def own(self, inputs: Inputs) -> Any:
        torch.default_generator.manual_seed(0)  # the same dropout on both sides
        given = [tensor for tensor in inputs if tensor is not None]
        return (
            self.module.forward(*given) if self.watch is None else self.watch.run(self.module.forward, *given)
        )

    def ours(self, spec: NormSpec, inputs: Inputs) -> Tensor:
        torch.default_generator.manual_seed(0)
        return run_spec(spec, inputs, Probed(), ComputeOptions(), _with_operators)

    def difference(
        self, spec: NormSpec, inputs: Inputs, training: bool = True, with_gradients: bool = True
    ) -> str:
        for part in self.module.modules():
            part.training = training
        leaves = [tensor.requires_grad_() for tensor in inputs if tensor is not None]
        leaves += [
            *self.module.parameters(),
            *(t for t in vars(self.module).values() if isinstance(t, Tensor)),
        ]
        own, ours = self.own(inputs), self.ours(spec, inputs)
        if not agree(own, ours):
            return "its output differs from a norm's on a probe"
        if with_gradients:
            dy, leaves = _random(own.shape, self.generator), [leaf for leaf in leaves if leaf.requires_grad]
            gradients = (torch.autograd.grad(y, leaves, dy, materialize_grads=True) for y in (own, ours))
            if not all(map(agree, *gradients)):
                return "its gradients differ from a norm's on a probe"
        return ""

    def compare(self, describe: Describe, keeps_casts: bool) -> Probed | str:
        """With `keeps_casts`, a class that casts around torch's own norm keeps its dtypes under autocast too."""
        spec = describe(self.module)
        if spec.weight is not None and spec.weight.numel() < 2:
            raise ValueError("a weight of fewer than two elements proves nothing.")
        if spec.kind not in KINDS:
            return f"NormSpec.kind cannot be {spec.kind!r}. {suggest(spec.kind, KINDS)}"
        if spec.kind == "groupnorm" and (spec.unit_offset or spec.channels_first):
            return "unit_offset and channels_first do not apply to a groupnorm"
        if spec.gate_activation is not None and (spec.kind == "groupnorm" or spec.channels_first):
            return "a gate needs a norm over the last dimensions"
        outcomes = dict[tuple, Any]()
        for shape in input_shapes(self.module, spec):
            try:
                outcomes[shape] = self.difference(
                    describe(self.module), self.inputs(spec, shape), True, False
                )
            except Exception as error:  # it need not take every rank
                outcomes[shape] = error
        shapes = [shape for shape, outcome in outcomes.items() if outcome == ""]
        if not shapes:
            problem = next((text for text in outcomes.values() if isinstance(text, str)), None)
            if problem is None:
                raise next(iter(outcomes.values()))
            return problem
        # Small input shows where eps is added; large input shows clamps.
        small = max(math.sqrt(spec.eps or 1e-7), SMALLEST_SPREAD if spec.eps else 0)
        for training, spread in ((True, 1.0), (False, small), (True, 1000.0)):
            if problem := self.difference(
                describe(self.module), self.inputs(spec, shapes[0], spread), training
            ):
                return problem
        zeros = self.inputs(spec, shapes[0], 0.0)
        if self.own(zeros).isfinite().all() and self.difference(describe(self.module), zeros, True, False):
            return "its output differs from a norm's on zeros"
        return self._habits(spec, self.inputs(spec, shapes[0]), tuple(sorted(map(len, shapes))), keeps_casts)

    def _habits(self, spec: NormSpec, inputs: Inputs, ranks: tuple[int, ...], keeps_casts: bool) -> Probed:
        """Its rules for dtype and layout."""
        with Operators() as calls:
            y = self.module.forward(*[tensor for tensor in inputs if tensor is not None])
        norms = [name for name in calls.operators if name in TORCHS_NORMS]
        is_elementwise = not norms and spec.kind == "layernorm"
        probed = Probed(ranks, False, spec.channels_first and y.is_contiguous(), is_elementwise)
        with self.in_dtype(torch.bfloat16), contextlib.suppress(RuntimeError):  # torch may refuse a mix
            if self.own(converted(inputs, torch.bfloat16)).dtype is not torch.bfloat16:
                return probed._replace(has_own_dtype=True)
        return probed._replace(
            has_own_dtype=keeps_casts and len(norms) == 1 and bool(CASTS & set(calls.operators))
        )

    @contextlib.contextmanager
    def in_dtype(self, dtype: torch.dtype) -> Iterator[None]:
        wide, self.module = self.module, _stand_in(self.module, self.generator, None, dtype)
        try:
            yield
        finally:
            self.module = wide


def converted(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return Inputs._make(tensor if tensor is None else tensor.detach().to(dtype) for tensor in inputs)


def _with_operators(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
    return Outputs(operators.composite(checked(call, inputs, parameters, options), inputs, parameters))


def agree(own: object, ours: Tensor, tolerance: float = TOLERANCE) -> bool:
    if not isinstance(own, Tensor) or (own.shape, own.dtype) != (ours.shape, ours.dtype):
        return False
    return bool((own - ours).abs().max() <= tolerance * ours.abs().max())


def input_shapes(module: Any, spec: NormSpec) -> list[tuple[int, ...]]:
    """One of each rank up to five, the commonest first."""
    row = row_shape(spec) or (8 * spec.num_groups,)
    if has_heads(spec):
        return [(*sizes, spec.num_groups, *row) for sizes in ((2, 3), (3,), (2, 1, 3))]
    if spec.kind == "groupnorm":
        usual = spec.num_groups if isinstance(module, INSTANCE_NORMS) else 4 * spec.num_groups
        row = (getattr(module, "num_channels", usual) if spec.weight is None else spec.weight.numel(),)
    if spec.kind == "groupnorm" or spec.channels_first:
        return [(2, *row, *rest) for rest in ((3, 5), (2, 3, 2), (7,), ())]
    leading = [(2, 3), (2, 3, 2), (3,), (), (2, 1, 3, 2)]
    return [(*sizes, *row) for sizes in leading]


def _random(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _stand_in(
    module: nn.Module, generator: torch.Generator, shape: tuple[int, ...] | None, dtype: Any = torch.float32
) -> nn.Module:
    """A CPU copy in the original class, without hooks. Ones and zeros would hide faults, so values are random."""

    def fresh(tensor: Tensor | None, whole: tuple[int, ...] | None = None) -> Tensor | None:
        if tensor is None:
            return None
        if tensor.is_floating_point():
            return _random(whole or tensor.shape, generator).to(dtype)
        return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().cpu().clone()

    copy: nn.Module = object.__new__(original_class(module))
    vars(copy).update({**vars(module), **vars(nn.Module())})
    vars(copy).pop("forward", None)
    for name, value in vars(module).items():
        if type(value) in (list, dict, set) and name not in _EVERY_MODULES:
            vars(copy)[name] = value.copy()
        elif isinstance(value, Tensor):  # FSDP1 holds weights as plain attributes
            vars(copy)[name] = fresh(value, shape).requires_grad_(value.is_floating_point())  # type: ignore[union-attr]
    for name, parameter in members(module, "parameters").items():
        value = fresh(parameter, shape)
        copy.register_parameter(
            name, None if value is None else nn.Parameter(value, value.is_floating_point())
        )
    for name, buffer in members(module, "buffers").items():
        copy.register_buffer(name, fresh(buffer))
    for name, child in members(module, "modules").items():
        copy.register_module(name, child if child is None else _stand_in(child, generator, shape, dtype))
    return copy
