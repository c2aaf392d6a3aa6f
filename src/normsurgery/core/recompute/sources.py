"""One call of a norm, as something that its output, and from 8 bits its input, can be rebuilt from."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normsurgery import backends
from normsurgery._compat import FakeTensor, saved_attribute, version_of
from normsurgery.backends.on_fake import OnFake
from normsurgery.core.function import saved_by_norm
from normsurgery.spec import Inputs, Parameters, Saved, operators
from normsurgery.spec.formats import EIGHT_BIT

_INPUT = "normsurgery input"  # in the metadata of the node that made a norm's input


class Source:
    """The norm's autograd node holds it. It holds nothing large, since a graph may outlive its backward pass."""

    def __init__(self, y: Tensor, inputs: Inputs, parameters: Parameters) -> None:
        node: Any = y.grad_fn
        node.source, x = self, inputs.x
        self.backend, self.options, self.spec, self.device = (
            node.backend,
            node.options,
            node.backend.spec,
            y.device,
        )
        # Copies, because FSDP may have freed the parameters when a later layer's backward runs.
        self.parameters = Parameters._make([p if p is None else p.detach().clone() for p in parameters])
        self.version, self._watched = version_of(y), _counter_of(y)
        self.storage, self._node = weakref.ref(y.untyped_storage()), weakref.ref(node)
        self._kept: Callable[[], Kept | None] = lambda: None
        if self.spec.keep in EIGHT_BIT and inputs.residual is None and x.grad_fn is not None:
            self.mean, self.input_version, self._watched_input = node.mean, version_of(x), _counter_of(x)
            self._offer_input(node.next_functions[0], None)

    @property
    def is_output_unchanged(self) -> bool:
        return version_of(self._watched) == self.version

    @property
    def is_input_unchanged(self) -> bool:
        return version_of(self._watched_input) == self.input_version

    def kept(self) -> Kept | None:
        found, node = self._kept(), self._node()
        if found is None and node is not None:
            # Unless backward has freed them, or the norm's input has changed in place.
            with contextlib.suppress(RuntimeError):
                found = Kept(self, saved_by_norm(node))
                self._kept = weakref.ref(found)
        return found

    def _offer_input(self, edge: tuple[Any, int], dims: Any) -> None:
        """The norm's input, permuted by `dims`, is what comes along that edge of the graph."""
        node, index = edge
        node.metadata[_INPUT, index] = weakref.ref(self), dims
        if (
            dims is None
            and type(node).__name__ == "PermuteBackward0"
            and node.next_functions[0][0] is not None
        ):
            order = [dim % len(self.spec.shape) for dim in saved_attribute(node, "dims")]
            self._offer_input(node.next_functions[0], [order.index(dim) for dim in range(len(order))])


def source_of_input(node: Any, index: int) -> tuple[Source | None, Any]:
    """A norm that keeps that output of `node` in 8 bits, and the permutation that gives it from the norm's input."""
    reference, dims = node.metadata.get((_INPUT, index), (lambda: None, None))
    return reference(), dims


def _counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor whose version is that of `tensor`, now and later."""
    watched = tensor.detach()
    watched.data = tensor.new_empty(0)
    return watched


class Kept:
    """What the norm keeps for backward. Each replaced tensor holds it, so it outlives the norm's own backward."""

    def __init__(self, source: Source, saved: Saved) -> None:
        self.source, self.version = source, version_of(saved.values)
        weight, bias = source.parameters
        self.saved = saved._replace(values=saved.values.detach(), weight=weight, bias=bias)
        self.consumers = self.served = 0
        self._output: Tensor | None = None

    def output(self) -> Tensor:
        source = self.source
        if self._output is not None:
            return self._output
        if version_of(self.saved.values) != self.version:
            raise RuntimeError(
                f"the input of a low-precision {source.spec.kind}, which is needed to rebuild its output, has "
                "been modified by an inplace operation. Write `h = h + ...` for `h += ...`, or exclude this norm."
            )
        with torch.no_grad():
            return source.backend.rebuild(self.saved)

    def shared_output(self) -> Tensor:
        """Rebuilt once for all the `consumers` in a backward pass."""
        output, self.served = self.output(), self.served + 1
        self._output = output if self.served % self.consumers else None
        return output

    def input(self) -> Tensor:
        """x̂ / rstd + mean."""
        spec, mean = self.source.spec, self.source.mean
        # With the narrower dtype on one side still, since that decides how the codes lie.
        narrow = spec.in_dtype if spec.in_dtype.itemsize == spec.itemsize else spec.out_dtype
        plain = spec._replace(
            activation=None, unit_offset=False, per_sample=False, in_dtype=narrow, out_dtype=spec.in_dtype
        )
        codes = self.saved._replace(weight=None, bias=None)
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
