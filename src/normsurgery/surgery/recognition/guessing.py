"""Finding the description of a norm by what it computes, whatever its class is called.

A copy of the module is compared with each description that its tensors allow. Here a description is a `NormSpec` that
has the names of the module's attributes in place of its weight, its bias and perhaps its eps.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery._compat import members
from normsurgery.spec import Inputs
from normsurgery.spec.activations import GATE_ACTIVATIONS
from normsurgery.surgery.classes import original_class
from normsurgery.surgery.recognition.description import (
    Describe,
    NormSpec,
    fixed_dims,
    has_heads,
    row_shape,
)
from normsurgery.surgery.recognition.operators import LARGEST_TENSOR
from normsurgery.surgery.recognition.probe import (
    ROUGHLY,
    Probe,
    Recognition,
    agree,
    copy_with,
    input_shapes,
    possible_shapes,
    raised,
    random_copy,
    reference,
    tensors_of,
)
from normsurgery.surgery.recognition.registry import forward_owner
from normsurgery.surgery.recognition.sandbox import Reads, Refusal, is_plain

NORMALISES = re.compile("norm|rms|sqrt|var|std|mean|pow|sum", re.IGNORECASE)
MOST_ELEMENTS = 1 << 17  # in all its tensors; a module with more is never run
# An eps that shows at none of these spreads is a guard against zeros, however a class writes it.
SPREADS = (1e-9, 1e-6, 1e8)


def may_be_norm(module: nn.Module) -> bool:
    cls = original_class(module)
    is_torchs = forward_owner(cls).__module__.partition(".")[0] in ("torch", "normsurgery")
    if is_torchs or any(child is not None for child in members(module, "modules").values()):
        return False
    is_small = sum(tensor.numel() for tensor in tensors_of(module).values()) <= MOST_ELEMENTS
    return is_small and any(map(NORMALISES.search, _mentioned(cls)))


def guess(module: nn.Module) -> Recognition:
    cls: Any = original_class(module)
    names, reads = _mentioned(cls), Reads()
    tensors = [name for name in tensors_of(module) if name in names]
    settings = {name: value for name in names if is_plain(value := inspect.getattr_static(module, name, {}))}
    parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    inputs = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    if len(tensors) > 2:
        return Recognition(obstacle="it has more tensors than a weight and a bias")
    outcome = Recognition(obstacle="it does not compute a LayerNorm, an RMSNorm or a GroupNorm")
    shapes = possible_shapes(module) if tensors else [None]
    for shape, has_gate in itertools.product(shapes, (True, False) if len(inputs) > 1 else (False,)):
        probe = Probe(random_copy(module, shape), True, has_gate, reads)
        found = _Search(probe, tensors, settings, has_gate, shape is not None).result()
        if found.describe is not None:
            return found
        outcome = found if found.kind and not outcome.kind else outcome
    outcome.reads = reads
    return outcome


def _mentioned(cls: type) -> list[str]:
    """Return the names in `forward` and in the functions that it names. They only suggest what to try."""
    names = ["forward"]
    files: list[dict[str, object]] = []
    for name in names:
        for holder in [*(vars(base) for base in cls.__mro__ if base not in nn.Module.__mro__), *files]:
            member = holder.get(name)
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
                code = function.__code__
                used = [
                    *code.co_names,
                    *(text for text in code.co_consts if isinstance(text, str) and text.isidentifier()),
                ]
                names += [each for each in dict.fromkeys(used) if each not in names]
                files += [function.__globals__] * all(file is not function.__globals__ for file in files)
    return names


def describing(named: Any) -> Describe:
    """Return the function that fills in the attributes which `named` names."""
    kind, eps, weight, bias, *rest = named

    def describe(module: nn.Module) -> NormSpec:
        return NormSpec(
            kind,
            getattr(module, eps) if isinstance(eps, str) else eps,
            None if weight is None else getattr(module, weight),
            None if bias is None else getattr(module, bias),
            *rest,
        )

    return describe


class _Search:
    def __init__(
        self, probe: Probe, tensors: list[str], settings: dict[str, Any], has_gate: bool, is_resized: bool
    ) -> None:
        self.probe, self.tensors, self.settings = probe, tensors, settings
        self.has_gate, self.is_resized, self.kind = has_gate, is_resized, ""

    def result(self) -> Recognition:
        try:
            outcome = self._among(range(3, 9))
            # With two dimensions, different norms compute the same. So those count only if nothing else fits at all.
            return outcome if outcome.kind else self._among(range(2, 3))
        except Refusal as refusal:
            return Recognition(self.kind or "unknown", str(refusal))

    def _among(self, ranks: range) -> Recognition:
        obstacle = ""
        for rough, inputs in self._rough_fits(ranks):
            self.kind, problems = rough.kind, []
            for named in self._with_each_eps(rough, inputs):
                try:
                    problem = self._problem(named, tuple(inputs.x.shape))
                except Exception as error:  # foreign code can raise anything
                    problem = raised(error)
                if self.probe.watch.problem:
                    return Recognition(self.kind, self.probe.watch.problem)
                if not problem:
                    if isinstance(named.eps, str):  # a change to it takes effect on the kernels
                        self.probe.follow(named.eps)
                    return Recognition(self.kind, "", self.probe, describing(named))
                problems.append(problem)
            # A wrong guess at eps gives another output, which says less than any other problem.
            obstacle = obstacle or min(problems, key=lambda problem: "output differs" in problem)
        return Recognition(self.kind, obstacle)

    def _spec(self, named: NormSpec) -> NormSpec:
        return describing(named)(self.probe.module)

    # Guessing

    def _geometries(self) -> Iterator[NormSpec]:
        """Yield each choice of the elements that share a statistic. Here any row norm is an RMSNorm."""
        sizes = [size for size in self.settings.values() if type(size) is int and 1 < size <= MOST_ELEMENTS]
        if self.tensors:
            shape = tuple(getattr(self.probe.module, self.tensors[0]).shape)
            rows: list[tuple[int, ...] | None] = [
                None if 1 not in shape else tuple(size for size in shape if size > 1)
            ]
            widths = [math.prod(shape)]
        else:
            given = [tuple(value) for value in self.settings.values() if isinstance(value, tuple | list)]
            rows, widths = [None, *given, *((size,) for size in sizes)], [8 * size for size in sizes] or [8]
        for row in rows:
            yield NormSpec("rmsnorm", 0.0, normalized_shape=row)
            if not self.has_gate and (row is None or len(row) == 1):
                yield NormSpec("rmsnorm", 0.0, normalized_shape=row, channels_first=True)
        if self.tensors and len(shape) == 2:
            yield NormSpec("rmsnorm", 0.0, num_groups=shape[0], normalized_shape=shape[1:])
        # A size may be the number of groups, or the width of one.
        divisions = [(size, width // size) for width in widths for size in sizes if width % size == 0]
        for groups in sorted({1, *itertools.chain(*divisions)}):
            if groups > 1 and self.tensors and len(shape) == 1:
                yield NormSpec("rmsnorm", 0.0, num_groups=groups)
            if not self.has_gate:
                yield NormSpec("groupnorm", 0.0, num_groups=groups)

    def _variants(self, geometry: NormSpec) -> Iterator[NormSpec]:
        is_grouped = geometry.kind == "groupnorm"
        kinds = ["groupnorm"] if is_grouped else ["rmsnorm", "layernorm"]
        offsets = [False, True] if self.tensors and not is_grouped else [False]
        gates = itertools.product(GATE_ACTIVATIONS, (False, True)) if self.has_gate else [(None, False)]
        for kind, order, offset, gate in itertools.product(
            kinds, itertools.permutations(self.tensors), offsets, gates
        ):
            roles: dict[str, Any] = dict(zip(("weight", "bias"), order))
            yield geometry._replace(
                kind=kind, unit_offset=offset, gate_activation=gate[0], gate_first=gate[1], **roles
            )

    def _rough_fits(self, ranks: range) -> Iterator[tuple[NormSpec, Inputs]]:
        """Yield each description that is close for some input, but for its eps and a factor."""
        for geometry in self._geometries():
            variants = list(self._variants(geometry))
            spec = self._spec(variants[0])
            for shape in input_shapes(self.probe.module, spec):
                if len(shape) not in ranks or math.prod(shape) > LARGEST_TENSOR:
                    continue
                try:
                    inputs = self.probe.inputs(spec, shape, 4.0)
                    own = self.probe.own(inputs)
                    fit = next((each for each in variants if self._factor(each, inputs, own)[1]), None)
                except Exception:  # it need not take this shape
                    continue
                if fit is not None:
                    yield fit, inputs
                    break

    @torch.no_grad()
    def _factor(self, named: NormSpec, inputs: Inputs, own: Tensor) -> tuple[float, bool]:
        """Return the constant that brings the description closest to `own`, and whether that is close."""
        spec = self._spec(named)
        ours = reference(spec, inputs)
        scaled = ours if spec.bias is None else reference(spec._replace(bias=None), inputs)
        excess = float(((own - ours).double() * scaled).sum() / scaled.double().square().sum())
        is_close = excess > -0.9999 and agree(own, ours + excess * scaled, ROUGHLY)
        return 1.0 if abs(excess) < 1e-5 or self.is_resized else float(f"{1 + excess:.7g}"), is_close

    def _with_each_eps(self, rough: NormSpec, inputs: Inputs) -> list[NormSpec]:
        own, spec, watch = self.probe.own(inputs), self._spec(rough), self.probe.watch
        width = math.prod(row_shape(spec) or (8,)) // (1 if has_heads(spec) else spec.num_groups) or 1
        small = sorted(value for value in watch.constants if 0 < value < 0.5)
        guesses: list[Any] = [name for name, value in self.probe.reads.attributes.items() if value in small]
        if "normalize" in watch.operators:  # which divides by a length of no less than its eps
            guesses += [value**2 / width for value in small]
        guesses += [
            *small,
            *(value / width for value in small),
            None if "rms_norm" in watch.operators else 0.0,
        ]
        choices = [rough._replace(eps=eps) for eps in guesses]
        return [named._replace(factor=self._factor(named, inputs, own)[0]) for named in choices]

    # Confirming

    def _problem(self, named: NormSpec, shape: tuple[int, ...]) -> str:
        """Return how it differs in a way that one real call could miss, or nothing."""
        probe, spec = self.probe, self._spec(named)
        if problem := probe.compare(describing(named), shape):
            return problem
        if extra := set(probe.reads.tensors) - {named.weight, named.bias}:
            return f"it reads self.{min(extra)}, which is neither its weight nor its bias"
        for spread in SPREADS:
            if probe.difference(spec, probe.inputs(spec, shape, spread), with_gradients=False):
                return f"its output differs from a norm's for {'large' if spread > 1 else 'small'} values"
        fixed = fixed_dims(spec, len(shape)) if row_shape(spec) or spec.kind == "groupnorm" else ()
        larger = tuple(
            size if dim in fixed else size + 2 * spec.num_groups if dim == len(shape) - 1 else size + 1
            for dim, size in enumerate(shape)
        )
        if math.prod(larger) <= LARGEST_TENSOR and probe.difference(spec, probe.inputs(spec, larger), False):
            return "what it does depends on the size of its input"
        if isinstance(named.eps, str):
            other = copy_with(probe.module, torch.clone)
            setattr(other, named.eps, 0.25)
            inputs = probe.inputs(spec, shape)
            if not agree(probe.own(inputs, other), reference(spec._replace(eps=0.25), inputs)):
                return f"self.{named.eps} is not its eps"
        return self._in_16_bits(spec, shape) or self._at_any_length(spec, shape)

    def _in_16_bits(self, spec: NormSpec, shape: tuple[int, ...]) -> str:
        """Many classes have a branch for each dtype, and this makes known what those read."""
        probe = self.probe
        for dtype in (torch.float16, torch.bfloat16):
            inputs = Inputs._make(t if t is None else t.to(dtype) for t in probe.inputs(spec, shape))
            # One that widens its input cannot have 16-bit weights on a CPU.
            with contextlib.suppress(RuntimeError):
                probe.own(inputs, copy_with(probe.module, functools.partial(torch.Tensor.to, dtype=dtype)))
                if probe.watch.constants != probe.constants:
                    return "it acts otherwise in 16 bits"
        return ""

    def _at_any_length(self, spec: NormSpec, shape: tuple[int, ...]) -> str:
        """The watch raises if the module computes or decides anything by a size that may change."""
        probe, fixed = self.probe, fixed_dims(spec, len(shape))
        inputs = probe.inputs(spec, tuple(size if dim in fixed else 1 for dim, size in enumerate(shape)))
        # Without a weight, a GroupNorm may get any number of channels.
        probe.watch.hidden_sizes = {1, shape[1]} if spec.kind == "groupnorm" and not self.tensors else {1}
        try:
            for training in (False, True):
                probe.module.training = training
                with contextlib.suppress(ValueError):  # torch's GroupNorm refuses a group of one value
                    if probe.own(inputs).shape != inputs.x.shape:
                        return "it drops a dimension of size 1"
        except (TypeError, AttributeError):
            return "what it does depends on the size of its input"
        finally:
            probe.watch.hidden_sizes = set()
        return ""
