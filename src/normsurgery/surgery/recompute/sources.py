"""What one call of a norm keeps, from which its output can be rebuilt. With 8-bit storage, so can its input."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normsurgery import backends
from normsurgery._compat import NODE_KINDS, FakeTensor, saved_attribute, version_of
from normsurgery.backends import settings
from normsurgery.backends.on_fake import OnFake
from normsurgery.core.function import rebuilt, saved_by_norm
from normsurgery.core.placeholders import version_counter
from normsurgery.spec import Inputs, Parameters, Saved, layouts, operators
from normsurgery.spec.formats import EIGHT_BIT

# Keys in the metadata of autograd nodes. A node whose result may be rebuildable has the first, with a `Source` if
# it is a norm's own. The node that made a norm's input has the second too.
SOURCE_KEY, _INPUT = "normsurgery derived", "normsurgery input"
_HAS_DISTRIBUTED = torch.distributed.is_available()


class Replay(NamedTuple):
    """A way to make a tensor again."""

    make: Callable[[], Tensor]
    version: int  # that the result has, unless something has changed it in place
    kept_by: tuple[Kept, ...]  # the norms that it starts from
    path: tuple[str, ...]  # "output" or "input" for each of those, and the kind of each step
    copied: int = 0  # bytes, in pieces that cannot be rebuilt

    @property
    def is_exact(self) -> bool:
        return all(kept.source.spec.keeps_input for kept in self.kept_by)

    def then(self, kind: str, step: Callable[[Tensor], Tensor], is_view: bool) -> Replay:
        make, version = self.make, self.version if is_view else 0
        return Replay(lambda: step(make()), version, self.kept_by, (*self.path, kind), self.copied)


class History:
    """What earlier steps have shown about one call of a norm. See `checks`."""

    def __init__(self) -> None:
        self.verdicts: dict[tuple, bool] = {}
        self.errors: dict[str, Tensor] = {}  # the largest that its storage gave the "output" and the "input"


class Source:
    """The norm's autograd node holds it. It holds nothing large, since a graph may outlive its backward pass."""

    def __init__(self, y: Tensor, inputs: Inputs, parameters: Parameters, turn: int) -> None:
        """`turn` counts this norm's calls in the forward pass."""
        node: Any = y.grad_fn
        node.metadata[SOURCE_KEY], x, spec = self, inputs.x, node.backend.spec
        self.backend, self.options, self.spec, self.device = node.backend, node.options, spec, y.device
        # Copies where FSDP may have freed the parameters by the time that a later layer's backward runs.
        is_sharded = _HAS_DISTRIBUTED and torch.distributed.is_initialized()
        self.weight, self.bias = _alias(parameters.weight, is_sharded), _alias(parameters.bias, is_sharded)
        self.add = _alias(inputs.add, is_sharded) if spec.keeps_input else None
        self.version, self._watched = version_of(y), version_counter(y)
        self.storage, self._node = weakref.ref(y.untyped_storage()), weakref.ref(node)
        self._kept: weakref.ref[Kept] | None = None
        is_alone = (
            inputs.residual is None and inputs.add is None and (inputs.gate is None or self.spec.modulates)
        )
        offers_input = self.spec.keep in EIGHT_BIT and is_alone and x.grad_fn is not None
        if offers_input:
            self.mean, self.input_version, self._watched_input = node.mean, version_of(x), version_counter(x)
            self._offer_input(node.next_functions[0], None)
        rebuilds, key = self.options.record.rebuilds, (turn, self.spec.keep, self.spec.out_dtype)
        self.history = rebuilds.get(key) or rebuilds.setdefault(key, History())
        # Where the input itself is kept, a rebuild is exact.
        self.is_measured = self.spec.keeps_input
        if not (self.is_measured or self.history.errors) and can_compare(y):
            self._measure(y, x if offers_input else None)

    def _measure(self, y: Tensor, x: Tensor | None) -> None:
        """The results stay on the device until a check needs them."""
        kept: Any = self.kept()
        with torch.no_grad():
            self.history.errors["output"] = kept.output().sub_(y).abs_().max()
            if x is not None:
                self.history.errors["input"] = kept.input().sub_(x).abs_().max()
        self.is_measured = True

    @property
    def is_output_unchanged(self) -> bool:
        return version_of(self._watched) == self.version

    @property
    def is_input_unchanged(self) -> bool:
        return version_of(self._watched_input) == self.input_version

    def kept(self) -> Kept | None:
        kept = None if self._kept is None else self._kept()
        if kept is None and (node := self._node()) is not None:
            try:
                kept = Kept(self, saved_by_norm(node))
            except RuntimeError:  # backward has freed them, or the norm's input has changed in place
                return None
            self._kept = weakref.ref(kept)
        return kept

    def _offer_input(self, edge: tuple[Any, int], dims: object) -> None:
        """The norm's input, permuted by `dims`, is what comes along that edge of the graph."""
        node, index = edge
        node.metadata[_INPUT, index] = weakref.ref(self), dims
        node.metadata.setdefault(SOURCE_KEY, None)
        kind = NODE_KINDS.get(type(node))
        if kind == "Clone" and node.next_functions[0][0] is not None:
            self._offer_input(node.next_functions[0], dims)
        elif kind == "Permute" and dims is None and node.next_functions[0][0] is not None:
            order = [dim % len(self.spec.shape) for dim in saved_attribute(node, "dims")]
            self._offer_input(node.next_functions[0], [order.index(dim) for dim in range(len(order))])


def has_values(tensor: Tensor) -> bool:
    return settings.checks_results() and not (isinstance(tensor, FakeTensor) or tensor.is_meta)


def can_compare(tensor: Tensor) -> bool:
    return has_values(tensor) and not settings.is_capturing(tensor.device)


def source_of_input(node: Any, index: int) -> tuple[Source | None, Any]:
    """A norm that keeps that output of `node` in 8 bits, and the permutation that gives it from the norm's input."""
    reference, dims = node.metadata.get((_INPUT, index), (lambda: None, None))
    return reference(), dims


def _alias(tensor: Tensor | None, is_copied: bool = False) -> Any:
    """It keeps these values even if the model gives the tensor other `.data`."""
    if tensor is None:
        return None
    return tensor.detach().clone() if is_copied else tensor.detach()


class Kept:
    """What the norm keeps for backward. Each replaced tensor holds it, so it outlives the norm's own backward."""

    def __init__(self, source: Source, saved: Saved) -> None:
        self.source = source
        values, gate, shift = _alias(saved.values), _alias(saved.gate), _alias(saved.shift)
        self.saved = Saved(
            values, saved.scales, saved.mean, saved.rstd, source.weight, source.bias, gate, shift, source.add
        )
        shared_with_model = values, source.weight, source.bias, gate, shift, source.add
        self._changeable = [tensor for tensor in shared_with_model if tensor is not None]
        self._versions = list(map(version_of, self._changeable))
        self.consumers = self.served = 0
        self._output: Tensor | None = None

    def output(self) -> Tensor:
        source = self.source
        if self._output is not None:
            return self._output
        if list(map(version_of, self._changeable)) != self._versions:
            raise RuntimeError(
                f"the input or a parameter of a low-precision {source.spec.kind}, which is needed to rebuild its "
                "output, has been modified by an inplace operation. Write `h = h + ...` for `h += ...`, step the "
                "optimizer after backward, or exclude this norm."
            )
        return rebuilt(source.backend, self.saved)

    def shared_output(self) -> Tensor:
        """Rebuild the output once for all the `consumers` in a backward pass."""
        output, self.served = self.output(), self.served + 1
        self._output = output if self.served % self.consumers else None
        return output

    def input(self) -> Tensor:
        """Return x̂ / rstd + mean."""
        spec, mean = self.source.spec, self.source.mean
        absent: Any = dict.fromkeys(
            ("activation", "weight_dtype", "bias_dtype", "gate_activation", "gate_dtype", "shift_dtype")
        )
        plain = spec._replace(
            **absent,
            unit_offset=False,
            modulates=False,
            per_sample=spec.per_sample or spec.modulates,
            out_dtype=spec.in_dtype,
        )
        codes = Saved(*layouts.dense_saved(spec, self.saved)[:4])
        if isinstance(codes.values, FakeTensor):
            x = OnFake(plain, codes.values).rebuild(codes)
        else:
            x = backends.choose(self.source.options.backend, plain, self.source.device).rebuild(codes)
        grouped, dims = operators.by_statistic(spec, x)
        shape = [
            1 if dim in dims or dim - grouped.dim() in dims else size
            for dim, size in enumerate(grouped.shape)
        ]
        spread = self.saved.rstd.reciprocal().view(shape)
        if mean is None:
            grouped.mul_(spread)
        else:
            torch.addcmul(mean.view(shape), grouped, spread, out=grouped)
        return x
