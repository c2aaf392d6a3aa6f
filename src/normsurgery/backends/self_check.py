"""Comparing a stage's results with the torch backend's on the same tensors, a small piece at a time.

Each step starts from the kernel's own earlier results: the output, for one, from the statistics that it stored. So
rounding in one step cannot grow into a false alarm in the next. A sum can be small because its terms cancel while their
rounding errors do not, so each value is allowed an error in proportion to the size of its terms too.
"""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normsurgery import _compat
from normsurgery._version import __version__
from normsurgery.backends.on_torch.norms import OnOperators, Reader
from normsurgery.backends.on_torch.pieces import Piece, as_lines
from normsurgery.backends.on_torch.storage import Normalised, encoded, per_line
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec

OF_VALUE, OF_TERMS = 2.0**-10, 2.0**-14  # the errors allowed beyond the result's own rounding
OF_STATISTICS = 16  # times the usual size of terms, since a running mean is rounded at every step
# Beyond these, one side may flush to zero or overflow where the other does not.
SMALLEST, LARGEST = 2.0**-60, 2.0**50
# A piece needs some 60 bytes for each element. Either share keeps that under 3% of a step's peak.
PIECES, BYTES_IN_USE_PER_ELEMENT, SMALLEST_PIECE = 256, 2000, 4096
# These may rightly be about zero on every call, so a kernel can prove itself without them.
_MAY_VANISH = ("the mean", "dB", "dadd", "dshift")


class Verdict(NamedTuple):
    faults: str  # empty if the results agree
    is_conclusive: bool  # not so if the tensors would hide a fault, as a gradient of zeros or of NaN does


def compare(spec: Spec, device: torch.device, stage: str, arguments: tuple, result: object) -> Verdict:
    """`result` is what that stage of `contract.GroupStages` returned for the arguments."""
    with unseen():
        check = _Check(spec, device)
        getattr(check, stage)(*arguments, result)
        return check.differences.verdict()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """A selective checkpoint counts operators, and would miss these when it repeats the forward pass."""
    with _compat.outside_any_mode(), _compat.outside_function_modes(), torch.no_grad():
        yield


def stack(device: torch.device) -> str:
    """Return the versions and the device, for a bug report."""
    triton = importlib.import_module("triton").__version__
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return f"normsurgery {__version__}, torch {torch.__version__}, Triton {triton}, {name}"


class _Differences:
    """They stay on the device, so that the check waits for it only at the end."""

    def __init__(self) -> None:
        # For each result: its largest error and its largest right value, both over the error allowed.
        self._largest: dict[str, Tensor] = {}

    def add(self, name: str, found: Tensor, right: Tensor, terms: Tensor | float = 0.0) -> None:
        limits, size = torch.finfo(found.dtype), right.abs()
        floor = max(limits.tiny * limits.eps, SMALLEST)
        allowed = size * (limits.eps + OF_VALUE) + (terms * OF_TERMS + floor)
        # NaN fails both tests, so only a NaN that the kernel alone has counts as an error.
        is_comparable = (size < 0.99 * limits.max) & (size + terms < LARGEST)
        ratios = [(part / allowed).nan_to_num_(math.inf, math.inf) for part in ((found - right).abs_(), size)]
        largest = torch.stack([ratio.where(is_comparable, 0).max() for ratio in ratios])
        self._largest[name] = torch.maximum(largest, self._largest.get(name, largest))

    def verdict(self) -> Verdict:
        largest = dict(zip(self._largest, torch.stack([*self._largest.values()]).tolist()))
        faults = [
            f"{name} is off by {error:.3g} times the bound"
            for name, (error, _) in largest.items()
            if error > 1
        ]
        is_conclusive = all(size > 1 for name, (_, size) in largest.items() if name not in _MAY_VANISH)
        return Verdict(", ".join(faults), is_conclusive)


class _RoundingOnce(Reader):
    def affine(self, normalised: Tensor, piece: Piece) -> Tensor:
        """Round as the kernels' fused multiply-add does, or a ReLU's input could get the other sign."""
        return (normalised.double() * self.weight[piece[:2]] + self.bias[piece[:2]]).float()


class _Check:
    """It has a method for each stage, which takes the stage's arguments and then its result."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        in_use = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        self.piece = max(math.prod(spec.shape) // PIECES, in_use // BYTES_IN_USE_PER_ELEMENT, SMALLEST_PIECE)
        self.spec, self.shape, self.differences = spec, spec.geometry, _Differences()
        wide: Any = dict.fromkeys(("weight_dtype", "bias_dtype", "gate_dtype", "shift_dtype"), torch.float32)
        self.reference = OnOperators(spec._replace(**wide), device, self.piece)

    def forward(self, inputs: Inputs, parameters: Parameters, result: tuple[Outputs, Saved]) -> None:
        (y, total), saved = result
        source = saved._replace(values=inputs.x if total is None else total, scales=None, add=inputs.add)
        for piece in self._reader(source, True).normalised.pieces() if total is not None else ():
            right = self._cut(inputs.x, piece).float() + self._cut(inputs.residual, piece)
            self.differences.add("the residual sum", self._cut(total, piece), right)
        self._statistics(inputs._replace(x=source.values), saved.mean, saved.rstd.reciprocal())
        self.apply(source, (y, saved))

    def moments(self, x: Tensor, result: tuple[Tensor, Tensor]) -> None:
        self._statistics(Inputs(x), result[0], self._deviation(result[1]))

    def apply(self, source: Saved, result: tuple[Tensor, Saved]) -> None:
        reader = self._reader(source, True)
        self._output(reader, result[0])
        if not self.spec.keeps_input:
            self._kept(reader, Normalised(self.spec, result[1], False))

    def rebuild(self, saved: Saved, y: Tensor) -> None:
        self._output(self._reader(saved, self.spec.keeps_input), y)

    def backward(self, saved: Saved, arriving: Outputs, gradients: Gradients) -> None:
        reader = self._reader(saved, self.spec.keeps_input)
        sums, terms = self._parameter_gradients(reader, arriving.y, gradients)
        if self.spec.needs_sums:
            count = self.reference.count
            gradients = gradients._replace(gate=None) if self.spec.modulates else gradients
            self._input_gradients(reader, arriving, sums / count, terms / count, gradients)

    def sums(self, saved: Saved, dy: Tensor, result: tuple[Tensor, Gradients]) -> None:
        reader = self._reader(saved, self.spec.keeps_input)
        self.differences.add("a group's sum", result[0], *self._parameter_gradients(reader, dy, result[1]))

    def input_gradient(self, saved: Saved, dy: Tensor, means: Tensor, dx: Tensor) -> None:
        reader = self._reader(saved, self.spec.keeps_input)
        self._input_gradients(reader, Outputs(dy), means, means.abs(), Gradients(dx))

    def _statistics(self, inputs: Inputs, mean: Tensor | None, deviation: Tensor) -> None:
        right_mean, m2 = self.reference.moments(inputs.x, inputs.gate, inputs.add)
        right_deviation = self._deviation(m2)
        terms = OF_STATISTICS * (right_deviation + right_mean.abs())
        if inputs.add is not None:
            terms += OF_STATISTICS * inputs.add.view(len(terms), -1).abs().amax(1)
        self.differences.add("the standard deviation", deviation, right_deviation, terms)
        if mean is not None:
            self.differences.add("the mean", mean, right_mean, terms)

    def _output(self, reader: Reader, y: Tensor) -> None:
        for piece in reader.normalised.pieces():
            normalised = reader.normalised[piece]
            terms = self._size_before_gate(reader, normalised, piece) * self._gate_size(reader, piece)
            if reader.shift is not None:
                terms += reader.normalised.of_rows(reader.shift, piece).abs()
            self.differences.add("y", self._cut(y, piece), reader.output(normalised, piece), terms)

    def _kept(self, reader: Reader, kept: Normalised) -> None:
        for piece in reader.normalised.pieces():
            normalised = reader.normalised[piece]
            if kept.saved.scales is None:
                self.differences.add("what is kept", kept.values[piece], normalised)
                continue
            codes, _, scale = encoded(normalised, piece, kept, reader.affine)
            right = codes.float() * scale
            # At a tie either side may take the neighbouring code, and then one more to keep a ReLU's mask.
            step = scale + right.abs() * (torch.finfo(codes.dtype).eps if codes.is_floating_point() else 0)
            self.differences.add("what is kept", kept[piece], right, 2 * step / OF_TERMS)

    def _parameter_gradients(self, reader: Reader, dy: Tensor, found: Gradients) -> tuple[Tensor, Tensor]:
        """Compare the gradients that are sums. Return the two sums of each row or group, and their terms' size."""

        def sizes(piece: Piece) -> tuple[Tensor, Tensor]:
            of_dy = self._cut(dy, piece).float().abs() * self._gate_size(reader, piece)
            return of_dy, self._normalised_size(reader, reader.normalised[piece], piece)

        sums, right = self.reference.add_up(reader, lambda piece: reader.gradient(dy, piece))
        terms_of_sums, terms = self.reference.add_up(reader, sizes, _absolute)
        for name, *compared in zip(("dx", "dW", "dB", "dscale", "dadd", "dshift"), found, right, terms):
            if compared[1] is not None:
                self.differences.add(name, *compared)
        return sums, terms_of_sums

    def _input_gradients(
        self, reader: Reader, arriving: Outputs, means: Tensor, terms_of_means: Tensor, found: Gradients
    ) -> None:
        mean_terms, weight = per_line(terms_of_means.sum(1), self.shape), _absolute(reader.weight)
        of_add, terms_of_add = means.new_zeros(2, *self.shape[:2])
        for piece, dx, dgate in reader.input_gradients(arriving, means, found.gate is not None):
            line, normalised = piece[:2], reader.normalised[piece]
            of_dy = self._cut(arriving.y, piece).float().abs() * self._gate_size(reader, piece)
            terms = of_dy * weight[line] + self._normalised_size(reader, normalised, piece) * mean_terms[line]
            terms *= reader.normalised.rstd[line]
            if self.spec.gate_first:
                terms *= self._gate_size(reader, piece)
            if dgate is not None:
                if self.spec.gate_first:
                    gate_terms = terms * reader.normalised.values[piece].abs()
                else:
                    gate_terms = of_dy * self._size_before_gate(reader, normalised, piece)
                self.differences.add("dgate", self._cut(found.gate, piece), dgate, gate_terms)
            if found.x is not None:
                self.differences.add("dx", self._cut(found.x, piece), dx, terms)
            if found.add is not None:
                of_add[line] += dx.sum(2)
                terms_of_add[line] += terms.sum(2)
        if found.add is not None:
            self.differences.add("dadd", found.add.view_as(of_add), of_add, terms_of_add)

    def _normalised_size(self, reader: Reader, normalised: Tensor, piece: Piece) -> Tensor:
        """The size of the terms of x̂. Only with a gate before the norm do the two sides round it differently."""
        size, source = normalised.abs() + 1, reader.normalised
        if self.spec.gate_first and source.mean is not None:
            size += (source.mean[piece[:2]] * source.rstd[piece[:2]]).abs()
        return size

    def _size_before_gate(self, reader: Reader, normalised: Tensor, piece: Piece) -> Tensor:
        weight, bias = _absolute(reader.weight[piece[:2]]), _absolute(reader.bias[piece[:2]])
        return self._normalised_size(reader, normalised, piece) * weight + bias

    def _gate_size(self, reader: Reader, piece: Piece) -> Tensor | float:
        gate = reader.gate
        return 1.0 if gate is None else reader.normalised.of_rows(gate, piece).abs() + 1

    def _deviation(self, m2: Tensor) -> Tensor:
        return (m2 / self.reference.count + self.spec.eps).sqrt()

    def _reader(self, saved: Saved, is_input: bool) -> Reader:
        return _RoundingOnce(self.spec, saved, is_input, self.piece)

    def _cut(self, activation: Tensor, piece: Piece) -> Tensor:
        return as_lines(activation, self.shape)[piece]


def _absolute(parameter: Tensor) -> Tensor:
    """Its absolute values, still broadcast, since in full it may be as large as the activation."""
    compact = parameter[tuple(slice(None) if stride else slice(1) for stride in parameter.stride())]
    return compact.abs().expand(parameter.shape)
