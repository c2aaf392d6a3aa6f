"""Who reads a norm's output at one place in the code, and whether that is still so on this call."""

from __future__ import annotations

import ast
from types import FunctionType
from typing import Any

import torch
from torch import nn

from normsurgery._compat import FakeTensor, has_hooks_or_wrapper
from normsurgery.backends.contract import PLAIN_TYPES
from normsurgery.outputs.readers import OUTPUT, OutputForm, is_channels_last_weight, is_off
from normsurgery.record import Record
from normsurgery.surgery.fuse.flow import Flow
from normsurgery.surgery.fuse.readers.lookups import Child, Setting
from normsurgery.surgery.fuse.readers.uses import Findings, Walk
from normsurgery.surgery.fuse.readers.values import UNCLEAR, OtherReader, Path, State, holds_output
from normsurgery.surgery.fuse.source import source_of
from normsurgery.surgery.swap.parents import has_foreign_forward

_PLAIN = (*PLAIN_TYPES, FakeTensor)
_NARROW = OutputForm(is_narrow=True)


class Place:
    """An expression whose value may be a norm's output.

    Its readers are found from the root, which is the value of `variable`: the function's `self`, if it has one.
    """

    def __init__(self, function: FunctionType, node: ast.AST) -> None:
        outer: Any = source_of(function)
        nested = [tree for tree in outer.flow.ancestors(node) if isinstance(tree, ast.FunctionDef)]
        self.function, self.node = function, node
        self.source = outer._replace(tree=nested[0], flow=Flow(nested[0])) if nested else outer
        first = function.__code__.co_varnames[: function.__code__.co_argcount][:1]
        hidden = outer.flow.set_within(outer.tree) | (self.source.flow.variables if nested else set())
        self.variable = next((name for name in first if name not in hidden), None)

    def read(self, findings: Findings) -> None:
        state = State({} if self.variable is None else {self.variable: Path(Child(0))})
        Walk(findings, self.function, self.source, state, origin=self.node).block(self.source.tree.body)


class _FirstArgument:
    """The output is on its way into a module, which is its only reader. In a loop, only the call knows which."""

    def read(self, findings: Findings) -> None:
        callee = findings.lookups.modules[0]
        if not isinstance(callee, nn.Module) or holds_output(
            findings.call(Child(0), (OUTPUT,), {}, State({}), ())
        ):
            raise OtherReader(getattr(callee, "__name__", type(callee).__name__))


FIRST_ARGUMENT: Any = _FirstArgument()


class Readers:
    """What the source says. `other` names a reader that needs stock's dtype, whatever the modules' settings."""

    def __init__(self, place: Place, root: object) -> None:
        findings, self.other = Findings(root), ""
        try:
            place.read(findings)
        except OtherReader as reader:
            self.other = str(reader)
        self.lookups, self._called, uses = findings.lookups, sorted(findings.called), findings.uses
        self.lookups.modules = []
        self._switches = [(name, use.if_any_is_off) for name, use in uses if use.if_any_is_off]
        self._dtypes = {use.dtype for _, use in uses if use.dtype is not None}
        self._weights = list(findings.weights)
        self._kernels = [use.weight for _, use in uses if use.weight is not None]
        self._needs_layout = any(use.needs_layout for _, use in uses)
        for name, switches in self._switches:
            if not any(isinstance(switch, Setting) or is_off(switch) for switch in switches):
                self.other = self.other or name
        if changed := findings.assigned & (self.lookups.names | {"forward"}):
            self.other = self.other or f"code that sets {min(changed)}"
        if not any(use.effect == "rounds" for _, use in uses):
            self.other = self.other or UNCLEAR

    def form(
        self, modules: list[nn.Module], narrow: torch.dtype | None, is_channels_last: bool
    ) -> OutputForm:
        """`modules` are those that the lookups lead to now, and `narrow` is the autocast dtype."""
        if self.other:
            return OutputForm(reader=self.other)
        for index in self._called:
            module = modules[index]
            if has_hooks_or_wrapper(module, own_forward_counts=False) or has_foreign_forward(module):
                return OutputForm(reader="a hook or a wrapper")
        for name, switches in self._switches:
            for switch in switches:
                if is_off(_now(switch, modules)):
                    break
            else:
                return OutputForm(reader=name)
        for setting in self._weights:
            weight = setting.value(modules)
            if type(weight) not in _PLAIN and isinstance(weight, torch.Tensor):
                return OutputForm(reader=f"a weight of type {type(weight).__name__}")
        if self._dtypes and self._dtypes != {narrow}:
            return OutputForm(reader="a cast")
        if self._needs_layout or not is_channels_last:
            return _NARROW
        return OutputForm(
            True, all(is_channels_last_weight(_now(weight, modules)) for weight in self._kernels)
        )


def form_at(
    place: Place, root: object, record: Record, narrow: torch.dtype | None, is_channels_last: bool = False
) -> OutputForm:
    """The source is read again only when a name has come to stand for something else."""
    key = place, type(root)
    readers = record.readers.get(key)
    modules: Any = None if readers is None else readers.lookups.find_again(root)
    if readers is None or modules is None:
        readers = record.readers[key] = Readers(place, root)
        modules = readers.lookups.find_again(root)
    return readers.form(modules, narrow, is_channels_last)


def _now(value: object, modules: list[nn.Module]) -> object:
    return value.value(modules) if isinstance(value, Setting) else value
