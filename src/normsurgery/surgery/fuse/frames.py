"""One call of a function, as the analysis pictures it. The same frame serves a helper, a method and a child module."""

from __future__ import annotations

import ast
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from normsurgery.surgery.fuse import names
from normsurgery.surgery.fuse.flow import Flow
from normsurgery.surgery.fuse.run import function_of
from normsurgery.surgery.fuse.source import Source, can_rewrite, source_of

DEEPEST = 5  # decorators, methods and helpers within each other
# In bytes, for a callee that gets only a waiting value. Reading a longer one costs time and gains nothing.
LONGEST_CODE = 2000


class Frame(NamedTuple):
    function: Any
    source: Source
    given: dict[str, list[object]]  # what some of its variables stand for
    caller: Frame | None = None
    call: Any = None  # in the caller
    depth: int = 1
    trip: tuple[ast.For, int] | None = None  # of a loop over a container, whose variable is then in `given`

    @classmethod
    def of(cls, function: Any, leading: list[list[object]], **more: Any) -> Frame | None:
        """`leading` has the candidates for each of the first positional arguments."""
        source = source_of(function) if can_rewrite(function) else None
        if source is None:
            return None
        parameters = positional_parameters(function)
        given = {name: candidates for name, candidates in zip(parameters, leading) if candidates}
        if source.tree.args.vararg:
            rest = leading[len(parameters) :]
            given[source.tree.args.vararg.arg] = [tuple(each[0] if each else None for each in rest)]
        return cls(function, source, given, **more)

    @property
    def flow(self) -> Flow:
        return self.source.flow

    def parameter(self, index: int) -> ast.arg | None:
        parameters = [*self.source.tree.args.posonlyargs, *self.source.tree.args.args]
        return parameters[index] if index < len(parameters) else None

    def callees(self, call: ast.AST) -> list[tuple[Frame, object]]:
        """Each with its own trip, if a loop over a container supplies them."""
        if not isinstance(call, ast.Call):
            return []
        for loop in self.flow.ancestors(call):
            if isinstance(loop, ast.For) and ast.unparse(call.func) == ast.unparse(loop.target):
                if (items := self.loop_items(loop)) is not None:
                    return [(self.on_trip(loop, index, item), item) for index, item in enumerate(items)]
        return [(self, callee) for callee in self.resolve(call.func)]

    def resolve(self, node: ast.expr) -> list[object]:
        return names.resolve(node, self.function, self.source, self.given)

    def arguments(self, arguments: list[ast.expr], callee: object) -> list[list[object]]:
        """Return the candidates for the callee's first positional parameters, its `self` included."""
        owner = function_of(callee)[1]
        leading = [] if owner is None else [[owner]]
        for argument in arguments:
            if isinstance(argument, ast.Starred):
                holders = self.resolve(argument.value)
                return leading + [[item] for holder in holders for item in names.items(holder)]
            leading.append(self.resolve(argument))
        return leading

    def entering(self, call: Any, callee: object, longest: float = LONGEST_CODE) -> Frame | None:
        function, is_too_deep = function_of(callee)[0], self.depth > DEEPEST
        if is_too_deep or type(function) is not FunctionType or len(function.__code__.co_code) > longest:
            return None
        # Of torch's own code, only a Sequential's and that of its decorators lead anywhere.
        is_torchs = function.__globals__.get("__name__", "").startswith("torch.")
        if is_torchs and function is not nn.Sequential.forward and not hasattr(function, "__wrapped__"):
            return None
        leading = self.arguments(call.args, callee)
        return Frame.of(function, leading, caller=self, call=call, depth=self.depth + 1)

    def nested(self) -> list[Frame]:
        """Return a frame for each function that is defined within this one. It may be called at any time."""
        frames = []
        for tree in self.flow.nested_functions:
            own = {node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
            given = {name: candidates for name, candidates in self.given.items() if name not in own}
            source = Source(tree, Flow(tree), self.source.class_name)
            frames.append(Frame(self.function, source, given, depth=self.depth))
        return frames

    def on_trip(self, loop: ast.For, index: int, item: object) -> Frame:
        return self._replace(given=self.given | {ast.unparse(loop.target): [item]}, trip=(loop, index))

    def loop_items(self, loop: ast.For) -> list[object] | None:
        """None unless it walks one plain container, which runs none of the model's code between two trips."""
        holders = self.resolve(loop.iter)
        if len(holders) != 1 or not isinstance(loop.target, ast.Name) or loop.orelse:
            return None
        walkers = [container.__iter__ for container in (nn.Sequential, nn.ModuleList, list, tuple)]
        return names.items(holders[0]) if getattr(type(holders[0]), "__iter__", None) in walkers else None


def positional_parameters(function: FunctionType) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]
