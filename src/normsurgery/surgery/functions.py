"""Making a function from a syntax tree, in the surroundings of another."""

from __future__ import annotations
import __future__

import ast
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from normsurgery.notices import silenced

RUN = "_normsurgery"  # the one name that is added to the model's code


def function_like(
    original: FunctionType, tree: ast.FunctionDef, class_name: str = "_", **added: object
) -> Any:
    """A function from `tree`, with the globals, the closure and the defaults of `original`, and `added` variables."""
    old = original.__code__
    cells = dict(zip(old.co_freevars, original.__closure__ or ()))
    cells |= {name: CellType(value) for name, value in added.items()}
    free = [name for name in cells if name != "__class__"]
    # Scopes like those that it was written in. They are compiled, never run.
    declared = "pass" if class_name in free else f"global {class_name}"
    scopes: Any = ast.parse(f"def outer({', '.join(free)}):\n {declared}\n class {class_name}: pass")
    scopes.body[0].body[1].body = [tree]
    tree.decorator_list = []
    module = compiled(ast.fix_missing_locations(scopes), old.co_filename, future_flags(old))
    place = tree.name, tree.lineno
    new = next(code for code in codes_within(module) if (code.co_name, code.co_firstlineno) == place)
    closure = tuple(cells[name] for name in new.co_freevars)
    function = FunctionType(new, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


def compiled(tree: ast.Module, filename: str, flags: int) -> CodeType:
    with silenced():
        return compile(tree, filename, "exec", flags, dont_inherit=True)


def future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def codes_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_within(constant)
