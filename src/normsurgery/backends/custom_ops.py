"""The other backends behind custom operators, which `torch.compile` does not look into.

They cost about three times the host time of an autograd Function, so eager calls do not come here.
An operator takes a record as one argument for each field. It cannot return None, so it returns an empty tensor.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from normsurgery import backends
from normsurgery._compat import constant_while_compiling
from normsurgery.backends.contract import Backend
from normsurgery.backends.on_fake import OnFake
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec, layouts

_SCHEMA_TYPES = {
    str: "str",
    int: "SymInt",
    float: "float",
    bool: "bool",
    torch.dtype: "ScalarType",
    str | None: "str?",
    torch.dtype | None: "ScalarType?",
    Sequence[int]: "SymInt[]",
    Sequence[str]: "str[]",
}
LIBRARY = torch.library.Library("normsurgery", "DEF")


@constant_while_compiling
def revision() -> str:
    """A compiler's cache outlives an upgrade, and knows an operator only by its name and its arguments."""
    return _digest_of_source()


@functools.cache
def _digest_of_source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def define(name: str, records: Sequence[Any], results: int, tags: Sequence[object] = ()) -> None:
    """Return an operator on the tensors of those records, the name of a backend and the fields of a `Spec`.

    No kernel reads `revision`, which only tells graphs apart in a compiler's cache.
    """
    tensors = [f"Tensor? {field}" for record in records for field in record._fields]
    fields = [f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in get_type_hints(Spec).items()]
    arguments = ", ".join([*tensors, "str backend", *fields, "*", "str revision=''"])
    LIBRARY.define(f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})", tags=tags)


def taking_records(function: Callable, records: Sequence[Any]) -> Callable:
    """Return `function(backend, spec, *records)`, as the kernel of such an operator."""

    def kernel(*arguments: Any, revision: str = "") -> object:
        given = iter(arguments)
        tensors = [record(*[next(given) for _ in record._fields]) for record in records]
        backend, spec = next(given), Spec(*given)
        return function(backend, spec._replace(shape=tuple(spec.shape), wanted=tuple(spec.wanted)), *tensors)

    return kernel


class OnCustomOps(Backend):
    """`name` is that of the backend that the operators run."""

    takes_any_backward = True

    def __init__(self, spec: Spec, name: str) -> None:
        self.spec, self.name = spec, name

    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        spec = self.spec
        y, kept, scales, mean, rstd = torch.ops.normsurgery.forward(*inputs, *parameters, self.name, *spec)
        values, mean = inputs.x if spec.keeps_input else kept, None if spec.kind == "rmsnorm" else mean
        scales = None if spec.keep in ("input", "half") else scales
        add = inputs.add if spec.keeps_input else None
        self._saved = Saved(values, scales, mean, rstd, parameters.weight, parameters.bias, add=add)
        return Outputs(y), self._saved

    def take_saved(self) -> Saved:
        """Return what the last `forward` saved.

        It is not held afterwards, since the autograd graph holds this backend.
        """
        return vars(self).pop("_saved")

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        returned = torch.ops.normsurgery.backward(*saved, *arriving, self.name, *self.spec)
        return Gradients(
            *[g if name in self.spec.wanted else None for name, g in zip(Gradients._fields, returned)]
        )

    def rebuild(self, saved: Saved) -> Tensor:
        return torch.ops.normsurgery.rebuild(*saved, self.name, *self.spec)


def _forward(choose: Callable, name: str, spec: Spec, inputs: Inputs, parameters: Parameters) -> tuple:
    inputs, parameters = layouts.dense_operands(spec, inputs, parameters)
    outputs, saved = choose(name, spec, inputs.x).forward(inputs, parameters)
    kept = None if spec.keeps_input else saved.values  # an operator may not return its input
    return _filled(outputs.y, [outputs.y, kept, saved.scales, saved.mean, saved.rstd])


def _backward(choose: Callable, name: str, spec: Spec, saved: Saved, arriving: Outputs) -> tuple:
    arriving = layouts.dense_arriving(spec, arriving.y, arriving.total)
    return _filled(
        arriving.y, choose(name, spec, arriving.y).backward(layouts.dense_saved(spec, saved), arriving)
    )


def _rebuild(choose: Callable, name: str, spec: Spec, saved: Saved) -> Tensor:
    return choose(name, spec, saved.values).rebuild(layouts.dense_saved(spec, saved))


class After(NamedTuple):
    """A tensor that is not read. An operator that takes it cannot be moved ahead of it, or out of backward."""

    after: Tensor


def _rebuild_after(choose: Callable, name: str, spec: Spec, saved: Saved, after: After) -> Tensor:
    return _rebuild(choose, name, spec, saved)


def _filled(like: Tensor, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0, dtype=torch.float32) if tensor is None else tensor for tensor in tensors)


def _register(name: str, function: Callable, records: Sequence[object], results: int) -> None:
    define(name, records, results, (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag))
    real = functools.partial(function, lambda name, spec, like: backends.choose(name, spec, like.device))
    fake = functools.partial(function, lambda name, spec, like: OnFake(spec, like))
    LIBRARY.impl(name, taking_records(real, records), "CompositeExplicitAutograd")
    torch.library.register_fake(f"normsurgery::{name}", taking_records(fake, records), lib=LIBRARY)


def _refuse_second_derivative(ctx: FunctionCtx, *gradients: object) -> None:
    raise RuntimeError(
        "normsurgery's norms have no second derivative under torch.compile. Run this step eagerly."
    )


_register("forward", _forward, (Inputs, Parameters), 5)
_register("backward", _backward, (Saved, Outputs), len(Gradients._fields))
_register("rebuild", _rebuild, (Saved,), 1)
_register("rebuild_after", _rebuild_after, (Saved, After), 1)
torch.library.register_autograd("normsurgery::backward", _refuse_second_derivative, lib=LIBRARY)
