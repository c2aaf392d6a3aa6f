"""Making the function that is bound as a parent's `forward`.

It takes any arguments, since the class's `forward` may be replaced by one that takes others. It also has the variables
of that `forward`: its parameters, for code that looks among `co_varnames`, and its closure, where TorchScript looks up
the names in its source.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from normsurgery.patches import is_torchs
from normsurgery.surgery.functions import RUN, function_like

_OWNER = f"{RUN}_parent"
_GIVEN = f"{RUN}_module, {RUN}_args, {RUN}_kwargs"
_ANY = f"{RUN}_module, /, *{RUN}_args, **{RUN}_kwargs"


def entry(own: FunctionType, owner: object, fused: Any) -> Callable:
    """Return a function that calls `owner.enter`, unless `owner.start` lets it run the body of `fused` itself.

    That adds no frame to the stack, so a recursive model gets as deep as it did.
    """
    code = own.__code__
    free = [name for name in code.co_freevars if name != "__class__"]
    text = f"""def forward({_ANY}):
        {RUN} = {f"{_OWNER}.start({RUN}_module)" if fused else None}
        if {RUN} is None:
            return {_OWNER}.enter({_GIVEN})
        [{", ".join(_parameters(own))}] = {_OWNER}.bind({_ANY.replace(" /,", "")})
        {"pass" if fused else f"[{', '.join(free)}]"}"""
    tree: Any = ast.parse(text).body[0]
    for node in ast.walk(tree) if fused else ():
        ast.copy_location(node, fused.source.tree)
    tree.body += copy.deepcopy(fused.body) if fused else []
    function = function_like(own, tree, fused.source.class_name if fused else "_", **{_OWNER: owner})
    # Tracebacks show these names, and torch.compile keeps what it learns about shapes under them. It would skip
    # a function that claims to be in one of torch's files.
    name, file = code.co_name, code.co_filename
    if not fused or is_torchs(own):
        name, file = own.__qualname__.replace(".", "_").replace("<locals>", ""), "<normsurgery>"
    function.__code__ = function.__code__.replace(co_name=name, co_filename=file)
    # `getfullargspec` reads this. A `__signature__` would give every wrapper of the bound method a `self`.
    function.__text_signature__ = str(inspect.signature(_unannotated(own)))
    return functools.update_wrapper(function, own)


def binder(own: FunctionType) -> Callable[..., list]:
    """Return a function that takes the arguments of `own`, and returns the value of each parameter."""
    declared = inspect.signature(FunctionType(own.__code__, {}, closure=own.__closure__))
    tree: Any = ast.parse(f"def bind{declared}: return [{', '.join(_parameters(own))}]").body[0]
    function = function_like(own, tree)
    function.__qualname__ = own.__qualname__  # for the error about a missing argument
    return function


def owner_of_entry(function: object) -> Any:
    """Return None for any other object."""
    if type(function) is not FunctionType or _OWNER not in function.__code__.co_freevars:
        return None
    return function.__closure__[function.__code__.co_freevars.index(_OWNER)].cell_contents  # type: ignore[index]


def _parameters(function: FunctionType) -> list[str]:
    return list(inspect.signature(_unannotated(function)).parameters)


def _unannotated(function: FunctionType) -> FunctionType:
    """Annotations may name what exists only for a type checker."""
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return bare
