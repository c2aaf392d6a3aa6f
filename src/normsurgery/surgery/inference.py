"""Recognising a norm by what it computes, whatever its class is called.

A copy of the module is compared with each description that its tensors allow. The one that fits then has to pass the
probe and a few more trials, all under a `Watch`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import math
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normsurgery._compat import members
from normsurgery.spec import Inputs
from normsurgery.spec.activations import GATE_ACTIVATIONS
from normsurgery.surgery.classes import original_class
from normsurgery.surgery.methods import functions_of, names_in
from normsurgery.surgery.probe import Trial, agree, converted, input_shapes, possible_shapes, undisturbed
from normsurgery.surgery.registry import forward_owner
from normsurgery.surgery.specs import Description, Probed, described, fixed_dims, has_heads, row_shape
from normsurgery.surgery.watch import LARGEST_TENSOR, Refusal, Watch

NORMALISES = re.compile("norm|rms|sqrt|var|std|mean|pow|sum", re.IGNORECASE)
MOST_ELEMENTS = 1 << 17  # in all its tensors; a module with more is never run
ROUGHLY = 0.03  # of the largest value, before eps is known and in 16 bits
_PLAIN = (int, float, str, torch.dtype, type(None))


class Inferred(NamedTuple):
    kind: str = ""  # empty if it does not even look like a norm
    description: Description | None = None
    probed: Probed = Probed()
    obstacle: str = ""


# For each class, by its code and by the attributes that this mentions. So equal modules are run once.
_known: weakref.WeakKeyDictionary[type, dict[str, Inferred]] = weakref.WeakKeyDictionary()


def infer(module: nn.Module) -> Inferred:
    """It is asked about every module of a model, so whatever one of those raises only means that it is not taken."""
    try:
        return _remembered(module)
    except Exception as error:
        return Inferred(obstacle=f"the probe raised {type(error).__name__}: {error}")


def _remembered(module: nn.Module) -> Inferred:
    cls = original_class(module)
    is_torchs = forward_owner(cls).__module__.partition(".")[0] in ("torch", "normsurgery")
    if is_torchs or any(child is not None for child in members(module, "modules").values()):
        return Inferred()
    functions = functions_of(cls)
    names = names_in(functions)
    tensors = _tensors_of(module)
    if not any(map(NORMALISES.search, names)) or sum(t.numel() for t in tensors.values()) > MOST_ELEMENTS:
        return Inferred()
    attributes = _attributes(module, names)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if name in names}
    settings = {name: value for name, value in attributes.items() if name not in tensors}
    # Copies, since a list that the module shared with its description could change unnoticed.
    settings |= {name: copy.deepcopy(value) for name, value in settings.items() if _is_plain(value)}
    plain = {name: value if _is_plain(value) else type(value).__name__ for name, value in settings.items()}
    key = repr(([hash(code) for _, _, _, code, _ in functions], shapes, plain))
    known = _known.setdefault(cls, {})
    if key not in known:
        with undisturbed():
            known[key] = _inferred(module, list(shapes), settings, names)
    return known[key]


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    held = {**vars(module), **members(module, "parameters"), **members(module, "buffers")}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def _attributes(module: nn.Module, names: set[str]) -> dict[str, Any]:
    """Those of the names that the module has, other than methods and what every module has. No property runs."""
    held = {**members(module, "parameters"), **members(module, "buffers")}
    attributes = {}
    for name in sorted(names - set(dir(nn.Module)) - set(vars(nn.Module()))):
        with contextlib.suppress(AttributeError):
            value = held[name] if name in held else inspect.getattr_static(module, name)
            if name in vars(module) or not inspect.isroutine(value):
                attributes[name] = value
    return attributes


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, tuple | list) and all(map(_is_plain, value)))


def _inferred(module: nn.Module, tensors: list[str], settings: dict[str, Any], names: set[str]) -> Inferred:
    parameters = list(inspect.signature(original_class(module).forward).parameters.values())[1:]  # type: ignore[attr-defined]
    inputs = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    outcome = Inferred(obstacle="it does not compute a LayerNorm, an RMSNorm or a GroupNorm")
    if odd := [name for name, value in settings.items() if not _is_plain(value)]:
        return Inferred(obstacle=f"it reads self.{odd[0]}, where a change could not be noticed")
    if len(tensors) > 2:
        return Inferred(obstacle="it has more tensors than a weight and a bias")
    shapes = possible_shapes(module) if tensors else [None]
    for shape, has_gate in itertools.product(shapes, (True, False) if len(inputs) > 1 else (False,)):
        search = _Search(
            Trial(module, shape, Watch(has_gate)), tensors, settings, has_gate, shape is not None
        )
        try:
            result = search.result()
        except Refusal as refusal:
            result = Inferred(search.kind or "unknown", obstacle=str(refusal))
        unnoticed = _attributes(module, search.watch.names - names)
        if result.description is not None and unnoticed:
            return Inferred(result.kind, obstacle=f"a helper reads self.{min(unnoticed)}")
        if result.description is not None:
            return result
        outcome = result if result.kind and not outcome.kind else outcome
    return outcome


class _Search:
    def __init__(
        self, trial: Trial, tensors: list[str], settings: dict[str, Any], has_gate: bool, is_resized: bool
    ) -> None:
        self.trial, self.tensors, self.settings = trial, tensors, settings
        self.has_gate, self.is_resized, self.kind = has_gate, is_resized, ""
        self.watch: Any = trial.watch

    def result(self) -> Inferred:
        outcome = self._among(range(3, 9))
        # With two dimensions, different norms compute the same. So those count only if nothing else fits at all.
        return outcome if outcome.kind else self._among(range(2, 3))

    def _among(self, ranks: range) -> Inferred:
        obstacle = ""
        for rough, inputs in self._rough_fits(ranks):
            self.kind, problems = rough.kind, []
            for description in self._with_each_eps(rough, inputs):
                try:
                    outcome = self._confirmed(description, inputs.x.shape)
                except Exception as error:  # foreign code can raise anything
                    outcome = f"the probe raised {type(error).__name__}: {error}"
                if self.watch.problem:
                    return Inferred(self.kind, obstacle=self.watch.problem)
                if not isinstance(outcome, str):
                    return Inferred(self.kind, description, outcome)
                problems.append(outcome)
            # A wrong guess at eps gives another output, which says less than any other problem.
            obstacle = obstacle or min(problems, key=lambda problem: "output differs" in problem)
        return Inferred(self.kind, obstacle=obstacle)

    # Guessing

    def _geometries(self) -> Iterator[Description]:
        """Which elements may share a statistic. Here any row norm is an RMSNorm."""
        sizes = [size for size in self.settings.values() if type(size) is int and 1 < size <= MOST_ELEMENTS]
        if self.tensors:
            shape = tuple(getattr(self.trial.module, self.tensors[0]).shape)
            rows: list[Any] = [None if 1 not in shape else tuple(size for size in shape if size > 1)]
            widths = [math.prod(shape)]
        else:
            given = [tuple(value) for value in self.settings.values() if isinstance(value, tuple | list)]
            rows, widths = [None, *given, *((size,) for size in sizes)], [8 * size for size in sizes] or [8]
        for row in rows:
            yield Description("rmsnorm", normalized_shape=row)
            if not self.has_gate and (row is None or len(row) == 1):
                yield Description("rmsnorm", normalized_shape=row, channels_first=True)
        if self.tensors and len(shape) == 2:
            yield Description("rmsnorm", num_groups=shape[0], normalized_shape=shape[1:])
        # A size may be the number of groups, or the width of one.
        divisions = [(size, width // size) for width in widths for size in sizes if width % size == 0]
        counts = set(itertools.chain(*divisions))
        for groups in sorted(counts | {1}):
            if groups > 1 and self.tensors and len(shape) == 1:
                yield Description("rmsnorm", num_groups=groups)
            if not self.has_gate:
                yield Description("groupnorm", num_groups=groups)

    def _variants(self, geometry: Description) -> Iterator[Description]:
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

    def _rough_fits(self, ranks: range) -> Iterator[tuple[Description, Inputs]]:
        """Each description that is close for some input, but for its eps and a factor."""
        for geometry in self._geometries():
            variants = list(self._variants(geometry))
            spec = described(variants[0], self.trial.module)
            shapes = input_shapes(self.trial.module, spec)
            for shape in [
                each for each in shapes if len(each) in ranks and math.prod(each) <= LARGEST_TENSOR
            ]:
                try:
                    inputs = self.trial.inputs(spec, shape, 4.0)
                    own = self.trial.own(inputs)
                    fit = next((each for each in variants if self._factor(each, inputs, own)[1]), None)
                except Exception:  # it need not take this shape
                    continue
                if fit is not None:
                    yield fit, inputs
                    break

    def _factor(self, description: Description, inputs: Inputs, own: Any) -> tuple[float, bool]:
        """The constant that brings the description closest to `own`, and whether that is close."""
        with torch.no_grad():
            spec = described(description, self.trial.module)
            ours = self.trial.ours(spec, inputs)
            scaled = ours if spec.bias is None else self.trial.ours(spec._replace(bias=None), inputs)
            excess = float(((own - ours).double() * scaled).sum() / scaled.double().square().sum())
            is_close = excess > -0.9999 and agree(own, ours + excess * scaled, ROUGHLY)
        return 1.0 if abs(excess) < 1e-5 or self.is_resized else float(f"{1 + excess:.7g}"), is_close

    def _with_each_eps(self, rough: Description, inputs: Inputs) -> list[Description]:
        own, spec = self.trial.own(inputs), described(rough, self.trial.module)
        width = math.prod(row_shape(spec) or (8,)) // (1 if has_heads(spec) else spec.num_groups) or 1
        small = sorted(value for value in self.watch.constants if 0 < value < 0.5)
        guesses: list[Any] = [name for name, value in self.settings.items() if value in small]
        if "normalize" in self.watch.operators:  # which divides by a length of no less than its eps
            guesses += [value**2 / width for value in small]
        guesses += [
            *small,
            *(value / width for value in small),
            None if "rms_norm" in self.watch.operators else 0.0,
        ]
        descriptions = []
        for eps in guesses:
            settings = tuple(item for item in self.settings.items() if item[0] != eps)
            description = rough._replace(eps=eps, settings=settings)
            descriptions.append(description._replace(factor=self._factor(description, inputs, own)[0]))
        return descriptions

    # Confirming

    def _confirmed(self, description: Description, shape: torch.Size) -> Probed | str:
        trial, describe = self.trial, functools.partial(described, description)
        probed = trial.compare(describe, keeps_casts=True)
        if isinstance(probed, str):
            return probed
        if problem := self._other_conditions(description, tuple(shape)):
            return problem
        spec = describe(trial.module)
        for each in input_shapes(trial.module, spec):
            if len(each) in probed.ranks and (problem := self._at_any_length(spec, each)):
                return problem
        if self.has_gate:
            plain = description._replace(gate_activation=None, gate_first=False)
            with contextlib.suppress(Exception):
                is_same = trial.compare(functools.partial(described, plain), keeps_casts=True) == probed
                return probed._replace(may_lack_gate=is_same)
        return probed

    def _other_conditions(self, description: Description, shape: tuple[int, ...]) -> str:
        """How it differs in what the probe does not vary, or nothing."""
        trial, spec = self.trial, described(description, self.trial.module)
        if trial.difference(spec, trial.inputs(spec, shape, 1e8), with_gradients=False):
            return "it acts otherwise for large values"
        if not row_shape(spec) and spec.kind != "groupnorm":
            wider = tuple(3 * size for size in shape)
            if trial.difference(spec, trial.inputs(spec, wider)):
                return "it acts otherwise at another width"
        if isinstance(description.eps, str) and not self._follows_eps(description, shape):
            return f"self.{description.eps} is not its eps"
        inputs = trial.inputs(spec, shape)
        with torch.no_grad():
            if not agree(trial.own(inputs), trial.ours(spec, inputs)):
                return "it acts otherwise without gradients"
        constants = self.watch.constants
        with contextlib.suppress(RuntimeError):  # a class that takes views of its input cannot have this one
            permuted = inputs._replace(x=inputs.x.transpose(0, -1).contiguous().transpose(0, -1))
            if trial.difference(spec, permuted):
                return "it acts otherwise on another layout"
        for dtype, autocasts in ((torch.float16, False), (torch.bfloat16, False), (torch.bfloat16, True)):
            # One that widens its input cannot have 16-bit weights on a CPU.
            with (
                trial.in_dtype(dtype),
                torch.autocast("cpu", dtype, autocasts),
                contextlib.suppress(RuntimeError),
            ):
                narrow = converted(inputs, dtype)
                own, ours = trial.own(narrow), trial.ours(described(description, trial.module), narrow)
                if self.watch.constants != constants or not agree(own.float(), ours.float(), ROUGHLY):
                    return "it acts otherwise in 16 bits"
        return ""

    def _follows_eps(self, description: Description, shape: tuple[int, ...]) -> bool:
        module, name = self.trial.module, str(description.eps)
        setattr(module, name, 0.25)
        try:
            spec = described(description, module)
            return not self.trial.difference(spec, self.trial.inputs(spec, shape), with_gradients=False)
        finally:
            setattr(module, name, self.settings[name])

    def _at_any_length(self, spec: Any, shape: tuple[int, ...]) -> str:
        """A `Watch` raises if the module computes or decides anything by a size that may change."""
        kept = fixed_dims(spec, len(shape))
        inputs = self.trial.inputs(spec, tuple(size if dim in kept else 1 for dim, size in enumerate(shape)))
        # Without a weight, a GroupNorm may get any number of channels.
        self.watch.hidden_sizes = {1, shape[1]} if spec.kind == "groupnorm" and not self.tensors else {1}
        try:
            for training in (False, True):
                self.trial.module.training = training
                with contextlib.suppress(ValueError):  # torch's GroupNorm refuses a group of one value
                    if self.trial.own(inputs).shape != inputs.x.shape:
                        return "it drops a dimension of size 1"
        except (TypeError, AttributeError):
            return "what it does depends on the size of its input"
        finally:
            self.watch.hidden_sizes = set()
        return ""
