"""Comparing a description with a module's own `forward`, on a copy with random parameters."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery import pickles
from normsurgery._compat import members, outside_any_mode, outside_function_modes
from normsurgery.core.arguments import checked
from normsurgery.notices import silenced
from normsurgery.options import ComputeOptions, suggest
from normsurgery.spec import KINDS, Call, Inputs, Outputs, Parameters, operators
from normsurgery.surgery.classes import original_class
from normsurgery.surgery.recognition.description import (
    INSTANCE_NORMS,
    Describe,
    NormSpec,
    has_heads,
    prepare,
    row_shape,
    run_spec,
)
from normsurgery.surgery.recognition.operators import OperatorChecker
from normsurgery.surgery.recognition.registry import is_registered
from normsurgery.surgery.recognition.sandbox import Reads, Refusal, Sandbox

TOLERANCE = 2e-5  # of the largest value: some hundred fp32 roundings
ROUGHLY = 0.03  # of the largest value, before eps is known and in 16 bits
_EVERY_MODULES = set(vars(nn.Module()))


class Recognition:
    """What a module was found to be. A norm of any class but torch's three also has `describe`, and holds this."""

    def __init__(
        self, kind: str = "", obstacle: str = "", probe: Probe | None = None, describe: Describe | None = None
    ) -> None:
        self.kind, self.obstacle = kind, obstacle  # the kind is empty if it does not even look like a norm
        self.describe: Describe | None = describe
        self.reads = Reads() if probe is None else probe.reads
        self.signature: tuple = ()  # with the reads, it tells for which other modules this holds
        # In a function, because that is what Dynamo can hand to a call that it makes while it traces.
        self.get_probe: Callable[[], object] = lambda: probe
        # Whether it casts around one of torch's norms, and so keeps its dtype with `output_dtype="autocast"` too.
        self.has_own_dtype = probe is not None and probe.has_own_dtype

    def __deepcopy__(self, memo: dict) -> Recognition:
        return self

    def __reduce__(self) -> tuple:
        return pickles.reduced("nothing")


def check_written(module: nn.Module, describe: Describe) -> Recognition:
    problems = []
    for shape in possible_shapes(module):
        probe = Probe(random_copy(module, shape, describe(module).then), is_strict=False)
        try:
            problem = probe.compare(describe)
        except Refusal as refusal:
            problem = str(refusal)
        except Exception as error:  # foreign code can raise anything
            problems.append(error)
            continue
        described = Reads()
        kind = describe(Sandbox(probe.module, described, False).self_).kind
        for name in () if problem else described.attributes:
            probe.follow(name)
        probe.reads.tensors, probe.has_own_dtype = [], probe.has_own_dtype and is_registered(describe)
        return Recognition(kind, problem, probe, None if problem else describe)
    raise problems[0]


def raised(error: Exception) -> str:
    return f"the probe raised {type(error).__name__}: {error}"


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Inside, nothing that the caller has set applies."""
    with (
        outside_any_mode(),  # fake tensors would have no values to compare
        outside_function_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        silenced(),
    ):
        yield


def possible_shapes(module: nn.Module) -> tuple[tuple[int, ...] | None, ...]:
    """Return the shapes to try for its parameters.

    If a sharding library keeps those empty or in pieces, any width will do.
    """
    shape = getattr(module, "normalized_shape", None) or getattr(module, "num_channels", None)
    if isinstance(shape, tuple | list):
        return None, tuple(shape)
    return None, (shape or 8 * getattr(module, "num_groups", 1),)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """FSDP1 holds weights as plain attributes."""
    held = {**vars(module), **members(module, "parameters"), **members(module, "buffers")}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def tensor_shapes(module: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, tensor.shape) for part in module.modules() for name, tensor in tensors_of(part).items()]


class Probe:
    """It runs a copy of a module in a sandbox and under a watch, and keeps what those have seen."""

    def __init__(
        self, module: nn.Module, is_strict: bool, has_gate: bool = False, reads: Reads | None = None
    ) -> None:
        self.module, self.reads = module, reads or Reads()
        self.watch, self.is_strict, self.has_own_dtype = (
            OperatorChecker(has_gate, is_strict),
            is_strict,
            False,
        )
        self.constants: set[float] = set()  # that the class computes with, once `compare` has passed
        self.followed: set[str] = set()
        self.generator = torch.Generator().manual_seed(0)

    def follow(self, name: str) -> None:
        """The description reads this attribute on every call, so a change to it need not be looked for."""
        self.reads.attributes.pop(name, None)
        self.followed.add(name)

    def inputs(self, spec: NormSpec, shape: tuple[int, ...], spread: float = 1.0) -> Inputs:
        x = (_random(shape, self.generator) + 0.5) * spread
        return Inputs(x, gate=None if spec.gate_activation is None else 2 * _random(shape, self.generator))

    def own(self, inputs: Inputs, module: nn.Module | None = None) -> Any:
        """Run the class's `forward` on the probe's copy, or on another one."""
        sandbox = Sandbox(module or self.module, self.reads, self.is_strict)
        return self.watch.run(sandbox.forward, *[tensor for tensor in inputs if tensor is not None])

    def difference(self, spec: NormSpec, inputs: Inputs, with_gradients: bool = True) -> str:
        leaves = [tensor.requires_grad_() for tensor in inputs if tensor is not None]
        leaves += [t for part in self.module.modules() for t in tensors_of(part).values() if t.requires_grad]
        own, ours = self.own(inputs), reference(spec, inputs)
        if not agree(own, ours):
            return "its output differs from a norm's on a probe"
        if with_gradients:
            dy = _random(own.shape, self.generator)
            gradients = (torch.autograd.grad(y, leaves, dy, materialize_grads=True) for y in (own, ours))
            if not all(map(agree, *gradients)):
                return "its gradients differ from a norm's on a probe"
        return ""

    def compare(self, describe: Describe, shape: tuple[int, ...] | None = None) -> str:
        """Return how the module differs from the description at that shape, or else at the first that it takes."""
        spec = describe(self.module)
        if spec.weight is not None and spec.weight.numel() < 2:
            raise ValueError("a weight of fewer than two elements proves nothing.")
        if spec.kind not in KINDS:
            return f"NormSpec.kind cannot be {spec.kind!r}. {suggest(spec.kind, KINDS)}"
        if spec.kind == "groupnorm" and (spec.unit_offset or spec.channels_first):
            return "unit_offset and channels_first do not apply to a groupnorm"
        if spec.gate_activation is not None and (spec.kind == "groupnorm" or spec.channels_first):
            return "a gate needs a norm over the last dimensions"
        shape = shape or self._shape_that_fits(spec)
        # Small input shows where eps is added, and large input shows clamps.
        small = max(math.sqrt(spec.eps or 1e-7), 1e-3 if spec.eps else 0)
        for training, spread in ((False, small), (True, 1000.0), (True, 1.0)):
            self.module.train(training)
            if problem := self.difference(spec, self.inputs(spec, shape, spread)):
                return problem
        self.constants, self.has_own_dtype = self.watch.constants, self.watch.casts_around_torchs_norm()
        zeros = self.inputs(spec, shape, 0.0)
        if self.own(zeros).isfinite().all() and self.difference(spec, zeros, with_gradients=False):
            return "its output differs from a norm's on zeros"
        return ""

    def _shape_that_fits(self, spec: NormSpec) -> tuple[int, ...]:
        """It need not take every rank. If it matches at none, this is the first that it runs at."""
        shapes, runs = input_shapes(self.module, spec), []
        for shape in shapes:
            with contextlib.suppress(Exception):
                if not self.difference(spec, self.inputs(spec, shape), with_gradients=False):
                    return shape
                runs.append(shape)
        return (runs or shapes)[0]


def reference(spec: NormSpec, inputs: Inputs) -> Tensor:
    """Compute the description with torch's operators, in fp32 or wider."""

    def run(call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions) -> Outputs:
        described = checked(call._replace(out_dtype=torch.float32), inputs, parameters, options)
        return Outputs(operators.composite(described, inputs, parameters))

    return run_spec(spec, inputs, prepare(spec, inputs.x, None), None, ComputeOptions(), run)


def agree(own: object, ours: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Elements that are finite on neither side are left out."""
    if not isinstance(own, Tensor) or own.shape != ours.shape or not own.is_floating_point():
        return False
    error, size = (
        (part.abs().where(ours.isfinite() | own.isfinite(), 0)).max() for part in (own - ours, ours)
    )
    return bool(error <= tolerance * size)


def input_shapes(module: nn.Module, spec: NormSpec) -> list[tuple[int, ...]]:
    """Return one of each rank up to five, the commonest first."""
    row = row_shape(spec) or (8 * spec.num_groups,)
    if has_heads(spec):
        return [(*sizes, spec.num_groups, *row) for sizes in ((2, 3), (3,), (2, 2, 3), ())]
    if spec.kind == "groupnorm":
        usual = spec.num_groups if isinstance(module, INSTANCE_NORMS) else 4 * spec.num_groups
        row = (getattr(module, "num_channels", usual) if spec.weight is None else spec.weight.numel(),)
    if spec.kind == "groupnorm" or spec.channels_first:
        return [(2, *row, *rest) for rest in ((3, 5), (2, 3, 2), (7,), ())]
    return [(*sizes, *row) for sizes in ((2, 3), (2, 3, 2), (3,), (), (2, 2, 3, 2), (2, 2, 3, 2, 2))]


def _random(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def random_copy(module: nn.Module, shape: tuple[int, ...] | None, then: tuple = ()) -> nn.Module:
    """Return a CPU copy, with tensors of that shape if one is given. Ones and zeros would hide faults."""
    generator = torch.Generator().manual_seed(0)

    def fresh(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return _random(shape or tensor.shape, generator).requires_grad_()
        return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().cpu().clone()

    return copy_with(module, fresh, then)


def copy_with(module: nn.Module, convert: Callable[[Tensor], Tensor], then: tuple = ()) -> nn.Module:
    """Return a copy in the original class, with converted tensors and without hooks.

    A module that follows the norm may draw random numbers or have state, so a marker takes its place.
    """
    if any(module is each for each in then):
        return _Marker(next(index for index, each in enumerate(then) if each is module))
    copy: nn.Module = object.__new__(original_class(module))
    own = {name: value for name, value in vars(module).items() if name != "forward"}
    vars(copy).update(own, **{name: value for name, value in vars(nn.Module()).items() if name != "training"})
    for name, value in own.items():
        if type(value) in (list, dict, set) and name not in _EVERY_MODULES:
            vars(copy)[name] = value.copy()
    # Not through `register_parameter`, which libraries patch to move each parameter to the meta device.
    for kind in ("parameters", "buffers"):
        vars(copy).update(members(module, kind))
    vars(copy).update({name: convert(tensor) for name, tensor in tensors_of(module).items()})
    for name, child in members(module, "modules").items():
        members(copy, "modules")[name] = child if child is None else copy_with(child, convert, then)
    return copy


class _Marker(nn.Module):
    """No two of these commute, so their order shows."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.forward = functools.partial(lambda gain, y: y * gain + 1, index + 2)
