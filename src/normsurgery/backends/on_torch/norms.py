"""Every norm from torch operators, on fp32 copies of a piece at a time.

torch's own norms will not do. On a CPU, its LayerNorm adds dW and dB up in 16 bits, and its channels-last
GroupNorm takes the variance from E[x²] − E[x]².
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from normsurgery.backends.allocation import Allocator
from normsurgery.backends.contract import GroupStages
from normsurgery.backends.moments import merge_moments
from normsurgery.backends.on_torch.pieces import Piece, as_lines, piece_size, pieces, widened
from normsurgery.backends.on_torch.storage import Normalised, keep, per_line
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec
from normsurgery.spec.activations import GATES, activate, gated, through_activation


class OnOperators(GroupStages):
    def __init__(self, spec: Spec, device: torch.device, piece: int | None = None) -> None:
        """`piece` is how many elements to add up at once, in place of the device's usual number."""
        self.spec, self.device, self.new, self._piece = spec, device, Allocator.on(spec, device), piece

    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        total = None if inputs.residual is None else inputs.x + inputs.residual
        x = inputs.x if total is None else total
        centre, m2 = self.moments(x, inputs.gate, inputs.add)
        mean = None if self.spec.kind == "rmsnorm" else centre
        rstd = (m2 / self.count + self.spec.eps).rsqrt_()
        source = Saved(x, None, mean, rstd, *parameters, inputs.gate, inputs.shift, inputs.add)
        y, saved = self.apply(source)
        return Outputs(y, total), saved

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        sums, gradients = self.sums(saved, arriving.y)
        new = Gradients(
            self.new.dx(), gate=None if self.spec.modulates else self.new.dgate(), add=self.new.dadd()
        )
        if self.spec.needs_sums:
            self._fill_input_gradients(saved, arriving, sums / self.count, new)
        return Gradients._make(summed if filled is None else filled for summed, filled in zip(gradients, new))

    def rebuild(self, saved: Saved) -> Tensor:
        return self._output(Reader(self.spec, saved, self.spec.keeps_input))

    def moments(
        self, x: Tensor, gate: Tensor | None = None, add: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """An RMSNorm's are taken about zero. A gate counts only if it comes before the norm."""
        spec, shape = self.spec, self.spec.geometry
        values, cuts = as_lines(x, shape), list(pieces(spec, self._piece or piece_size(x)))
        splits = {start: index for index, start in enumerate(dict.fromkeys(piece[2].start for piece in cuts))}
        count, mean, m2 = x.new_zeros(3, len(splits), shape.samples, shape.lines, dtype=torch.float32)
        for piece in cuts:
            part, centred = (splits[piece[2].start], *piece[:2]), widened(values[piece])
            if gate is not None and spec.gate_first:
                centred = gated(centred, gate.reshape(shape[:3])[piece], spec.gate_activation)
            if spec.kind != "rmsnorm":
                # Sums are taken about each line's first value, so that a large mean costs no digits.
                first = centred[..., :1].clone()
                shift = centred.sub_(first).mean(2, keepdim=True)
                centred -= shift
                mean[part] = (first + shift)[..., 0]
            count[part], m2[part] = centred.shape[2], centred.square_().sum(2)
        if add is not None:
            mean += add.view(shape[:2])
        by_statistic = (len(splits), spec.statistics, -1)
        return merge_moments(
            count.view(by_statistic), mean.view(by_statistic), m2.view(by_statistic), dims=(0, 2)
        )

    def apply(self, source: Saved) -> tuple[Tensor, Saved]:
        return self._output(Reader(self.spec, source, True)), self.kept_of(source)

    def kept_of(self, source: Saved) -> Saved:
        return (
            source
            if self.spec.keeps_input
            else keep(self.new, source, Reader(self.spec, source, True).affine)
        )

    def sums(self, saved: Saved, dy: Tensor) -> tuple[Tensor, Gradients]:
        reader = Reader(self.spec, saved, self.spec.keeps_input)
        return self.add_up(reader, lambda piece: reader.gradient(dy, piece))

    def add_up(
        self,
        reader: Reader,
        factors: Callable[[Piece], tuple[Tensor, Tensor]],
        of_parameter: Callable[[Tensor], Tensor] = lambda parameter: parameter,
    ) -> tuple[Tensor, Gradients]:
        """Return the results of `sums`, where `factors` gives the gradient before the activation and x̂.

        Each parameter is read through `of_parameter`.
        """
        weight = of_parameter(reader.weight)
        spec, saved, (samples, lines, _, _) = self.spec, reader.saved, self.spec.geometry
        by_line = saved.rstd.new_zeros(2, samples, lines)
        db, dw = saved.rstd.new_zeros(2, lines if spec.row_groups > 1 else samples, reader.parameters)
        for piece in reader.normalised.pieces():
            dz, normalised = factors(piece)
            for terms, line_sums, total in zip((dz, normalised.mul_(dz)), by_line, (db, dw)):
                if spec.kind == "groupnorm":
                    terms = terms.sum(2, keepdim=True)  # a line has one weight
                    total[piece[:2]] += terms[..., 0]
                elif spec.row_groups > 1:
                    total[piece[1]] += terms.sum(0)
                else:
                    total[piece[0]] += terms.sum(1)
                line_sums[piece[:2]] += terms.mul_(weight[piece[:2]]).sum(2)
        gradients, filled = Gradients(None, self.new.dw(), self.new.db()), []
        if spec.modulates:
            own_weight, own_bias, gain = map(of_parameter, reader.unfolded)
            gradients = gradients._replace(gate=self.new.dgate(), shift=self.new.dshift())
            filled = [(gradients.gate, dw * own_weight + db * own_bias), (gradients.shift, db)]
            dw, db = dw * gain, db * gain
        totals = [total if spec.has_parameter_sets else total.sum(0) for total in (dw, db)]
        for gradient, total in [*filled, *zip((gradients.weight, gradients.bias), totals)]:
            if gradient is not None:
                gradient.copy_(total.view(gradient.shape))
        return by_line.view(2, spec.statistics, -1).sum(2).T.contiguous(), gradients

    def input_gradient(self, saved: Saved, dy: Tensor, means: Tensor) -> Tensor:
        dx = self.new.like_input()
        self._fill_input_gradients(saved, Outputs(dy), means, Gradients(dx))
        return dx

    def _fill_input_gradients(self, saved: Saved, arriving: Outputs, means: Tensor, new: Gradients) -> None:
        reader, shape = Reader(self.spec, saved, self.spec.keeps_input), self.spec.geometry
        of_add = saved.rstd.new_zeros(shape[:2])
        for piece, dx, dgate in reader.input_gradients(arriving, means, new.gate is not None):
            if new.x is not None:
                as_lines(new.x, shape)[piece] = dx
            if new.gate is not None:
                as_lines(new.gate, shape)[piece] = dgate
            if new.add is not None:
                of_add[piece[:2]] += dx.sum(2)
        if new.add is not None:
            new.add.copy_(of_add.view_as(new.add))

    def _output(self, reader: Reader) -> Tensor:
        y = self.new.y()
        for piece in reader.normalised.pieces():
            as_lines(y, self.spec.geometry)[piece] = reader.output(reader.normalised[piece], piece)
        return y

    @property
    def count(self) -> int:
        """Return the number of elements in one row or group."""
        return math.prod(self.spec.shape) // self.spec.statistics


class Reader:
    """Reads pieces of x̂, and of what follows from it, in fp32."""

    def __init__(self, spec: Spec, saved: Saved, is_input: bool, piece: int | None = None) -> None:
        self.spec, self.saved, self.normalised = spec, saved, Normalised(spec, saved, is_input, piece)
        # These two have a value for every element.
        self.gate: Any = None if spec.modulates else saved.gate
        self.shift: Any = None if spec.modulates else saved.shift
        self.is_gated_after = self.gate is not None and not spec.gate_first
        self.parameters = spec.geometry.lines if spec.kind == "groupnorm" else spec.geometry.length
        weight, bias = self._in_sets(saved.weight, 1.0), self._in_sets(saved.bias, 0.0)
        weight = weight + 1 if spec.unit_offset else weight
        if spec.modulates:
            gain = GATES[str(spec.gate_activation)].function(self._in_sets(saved.gate, 0.0))
            self.unfolded = weight, bias, gain
            weight, bias = weight * gain, bias * gain + self._in_sets(saved.shift, 0.0)
        self.weight, self.bias = self._spread(weight), self._spread(bias)

    def affine(self, normalised: Tensor, piece: Piece) -> Tensor:
        return (normalised * self.weight[piece[:2]]).add_(self.bias[piece[:2]])

    def gradient(self, dy: Tensor, piece: Piece) -> tuple[Tensor, Tensor]:
        """Return the gradient before the activation, and x̂. Both may be overwritten."""
        dz, normalised = widened(as_lines(dy, self.spec.geometry)[piece]), self.normalised[piece]
        if self.spec.activation is not None:
            dz = through_activation(dz, self.affine(normalised, piece), self.spec)
        return self.gated(dz, piece) if self.is_gated_after else dz, normalised

    def output(self, normalised: Tensor, piece: Piece) -> Tensor:
        y = activate(self.affine(normalised, piece), self.spec)
        if self.is_gated_after:
            y = self.gated(y, piece)
        if self.shift is not None:
            y += self.normalised.of_rows(self.shift, piece)
        return y

    def input_gradients(
        self, arriving: Outputs, means: Tensor, of_gate_too: bool
    ) -> Iterator[tuple[Piece, Tensor, Any]]:
        """Yield each piece with the gradients of the input and of the gate, from the means of g and g·x̂."""
        spec, shape, dy = self.spec, self.spec.geometry, arriving.y
        shift, slope = (per_line(-mean, shape) for mean in means.T)
        for piece in self.normalised.pieces():
            dz, normalised = self.gradient(dy, piece)
            line, dgate = piece[:2], None
            dz.mul_(self.weight[line]).addcmul_(normalised, slope[line])
            if spec.kind != "rmsnorm":
                dz += shift[line]
            dz.mul_(self.normalised.rstd[line])
            if of_gate_too:
                # What the gate multiplied, and the gradient of that product.
                factor, of_product = self.normalised.values[piece], dz
                if self.is_gated_after:
                    factor, of_product = self.affine(normalised, piece), as_lines(dy, shape)[piece]
                dgate = self.through_gate(factor * of_product, piece)
            dx = self.gated(dz, piece) if spec.gate_first else dz
            yield (
                piece,
                dx if arriving.total is None else dx.add_(as_lines(arriving.total, shape)[piece]),
                dgate,
            )

    def gated(self, values: Tensor, piece: Piece) -> Tensor:
        return gated(values, self.normalised.of_rows(self.saved.gate, piece), self.spec.gate_activation)

    def through_gate(self, terms: Tensor, piece: Piece) -> Tensor:
        gate = GATES[str(self.spec.gate_activation)]
        return gate.gradient(terms, self.normalised.of_rows(self.saved.gate, piece))

    def _in_sets(self, parameter: Tensor | None, absent: float) -> Tensor:
        if parameter is None:
            return self.normalised.rstd.new_full((1, 1), absent)
        return parameter.float().reshape(-1, self.parameters)

    def _spread(self, values: Tensor) -> Tensor:
        """Return it as (samples, lines, 1), or (samples, rows, width) for rows, which pieces never cut."""
        if self.spec.kind == "groupnorm":
            values = values[:, :, None]
        else:
            values = values[None] if self.spec.row_groups > 1 else values[:, None]
        return values.expand(*self.spec.geometry[:2], -1)
