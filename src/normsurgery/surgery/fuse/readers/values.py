"""What the reading of the source knows about a value.

It is the norm's `OUTPUT`, its `PIECES`, a `Path`, a constant, a tuple or a dict of such values, or `UNKNOWN`. A tuple
or a dict may have more items than it lists, none of which holds the output.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import FunctionType
from typing import Any

from normsurgery.outputs.readers import OUTPUT
from normsurgery.surgery.fuse.readers.lookups import UNKNOWN, Child, Lookups

PIECES = object()  # any number of views, as `chunk` returns
UNCLEAR = "code that cannot be followed"
Variables = dict[str, object]


class OtherReader(Exception):
    """Something needs stock's dtype, or might. The argument names it, and the reading ends."""


@dataclass(frozen=True)
class Variable:
    """A global or a closure variable of that function."""

    function: FunctionType
    name: str


@dataclass(frozen=True)
class Path:
    """A way to an object. It is looked up only if it matters, since each lookup is repeated on every call."""

    start: Variable | Child
    keys: tuple[str | int, ...] = ()

    def then(self, key: str | int) -> Path:
        return Path(self.start, (*self.keys, key))


def resolved(value: object, lookups: Lookups) -> Any:
    if not isinstance(value, Path):
        return value
    start = value.start
    found = lookups.variable(start.function, start.name) if isinstance(start, Variable) else start
    for key in value.keys:
        found = lookups.attribute(found, key) if isinstance(key, str) else lookups.item(found, key)
    return found


def holds_output(value: object) -> bool:
    if isinstance(value, tuple | dict):
        return any(map(holds_output, value.values() if isinstance(value, dict) else value))
    return value is OUTPUT or value is PIECES


def only_output(value: object) -> object:
    """Forget all about the value but where the output is in it."""
    if isinstance(value, tuple) and holds_output(value):
        return tuple(map(only_output, value))
    return value if holds_output(value) else UNKNOWN


def either(first: object, second: object) -> object:
    if type(first) is type(second) and first == second:
        return first
    first, second = only_output(first), only_output(second)
    if first is not UNKNOWN and second is not UNKNOWN and first != second:
        raise OtherReader(UNCLEAR)
    return second if first is UNKNOWN else first


@dataclass
class State:
    """It holds at one point of a function, whichever way the code took there."""

    variables: Variables
    readers: int = 0  # that have rounded the output, on the way with the most

    def copy(self) -> State:
        return State(dict(self.variables), self.readers)

    def holders(self) -> set[str]:
        return {name for name, value in self.variables.items() if holds_output(value)}


def merged(*states: State | None) -> State | None:
    """None stands for a point that the code cannot reach."""
    reached = [state for state in states if state is not None]
    if not reached:
        return None
    result = reached[0].copy()
    for state in reached[1:]:
        result.readers = max(result.readers, state.readers)
        for name in result.variables.keys() | state.variables.keys():
            pair = result.variables.get(name, UNKNOWN), state.variables.get(name, UNKNOWN)
            result.variables[name] = either(*pair)
    return result
