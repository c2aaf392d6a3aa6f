"""The `forward` that surgery sets on a parent of norms. The parent's class stays as it is.

It runs the class's `forward`, fused if that is still the one that surgery saw, and then releases the outputs
that `recompute_output` can rebuild. It has no settings: each norm's own decide, on every call.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import fx, nn

from normsurgery._compat import REPLICATE, REPLICATES, eager_unless_inlined
from normsurgery.core.recompute import releasing
from normsurgery.surgery import fusion, wrappers
from normsurgery.surgery.classes import scripting_as

# The ways to copy a module's attributes wholesale. A copy needs a `forward` that is bound to itself.
_COPIERS = {REPLICATE: "replicate", "__reduce_ex__": "reduce"}
_functions: dict[
    tuple[Callable, Callable | None], Callable
] = {}  # ours, by the class's `forward` and its fused form
_made_from: dict[int, tuple[Callable, fusion.Fusion]] = {}  # by the id of ours


def equip(module: nn.Module, is_empty: bool = False) -> None:
    if is_wrapped(module):
        # Ours stays under another library's, or else goes around it without fusing.
        if not (_is_around(found := vars(module)["forward"]) or running_fusion(module) is not None):
            vars(module)["forward"] = functools.update_wrapper(functools.partial(releasing, found), found)
    elif (
        REPLICATES
        and isinstance(type(module).forward, FunctionType)
        and not isinstance(module, fx.GraphModule)
    ):
        # Not for a GraphModule, which makes its own class and its own copies.
        forward = Forward(module, None if is_empty else _function_for(module))
        vars(module)["forward"] = forward


def unequip(module: nn.Module) -> None:
    """Under another library's wrapper ours has to stay, and then does what the class's `forward` does."""
    attributes = vars(module)
    found = attributes.get("forward")
    if _is_around(found):
        attributes["forward"] = found.args[0]  # type: ignore[union-attr]
    elif type(attributes) is _Attributes:
        dropped = _ours_among(attributes)
        object.__setattr__(module, "__dict__", {k: v for k, v in attributes.items() if k not in dropped})


def running_fusion(module: nn.Module) -> fusion.Fusion | None:
    """What our `forward` fuses, if a call of the module reaches one for its class as it now is."""
    ours = wrappers.find(module, lambda value: id(value) in _made_from) if "forward" in vars(module) else None
    own, found = _made_from.get(id(ours), (None, None))
    return found if own is type(module).forward else None


def is_wrapped(module: nn.Module) -> bool:
    """Whether it has a `forward` of its own. Libraries leave the class's there when they take a wrapper off."""
    found = vars(module).get("forward")
    return found is not None and not (
        type(found) is MethodType and found == MethodType(type(module).forward, module)
    )


def _is_around(found: Any) -> bool:
    return type(found) is functools.partial and found.func is releasing


def _ours_among(attributes: dict[str, Any]) -> list[str]:
    names = [name for name in _COPIERS if type(getattr(attributes.get(name), "__self__", None)) is Forward]
    return [*names, "forward"] if type(attributes.get("forward")) is Forward else names


def _function_for(module: nn.Module) -> Callable:
    own, found = type(module).forward, fusion.fusion_of(module)
    key = own, found.forward
    if key not in _functions:
        fused, run, bound_like_a_method = found.forward or own, releasing, FunctionType

        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            current = self.__class__.forward
            if current is own:
                return run(fused, self, *args, **kwargs)
            if current.__class__ is bound_like_a_method:
                return run(current, self, *args, **kwargs)
            return run(current, *args, **kwargs)

        ours = _functions[key] = scripting_as(own, forward)
        ours.__signature__ = inspect.signature(own)
        _made_from[id(ours)] = own, found
    return _functions[key]


class _Attributes(dict):
    """A module's `__dict__` that can be referred to weakly."""

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


class Forward:
    """A bound method that does not keep its module alive, so that `del model` frees the model at once.

    It passes for a real one, because TorchScript, Dynamo and `inspect` accept nothing else. Pickles name it.
    """

    __slots__ = ("__dict__", "__weakref__", "_attributes", "_function", "_module", "_remains")
    __class__ = MethodType  # type: ignore[assignment]

    def __init__(self, module: nn.Module, function: Callable | None = None) -> None:
        if type(vars(module)) is not _Attributes:
            object.__setattr__(module, "__dict__", _Attributes(vars(module)))
        # Without one, it is chosen on first use: pickle and `copy` have yet to fill the module.
        self._function: Any = None
        self._remains = None
        if function is not None:
            self._choose(function)
        self._attributes = weakref.ref(vars(module))
        vars(module).update({name: getattr(self, method) for name, method in _COPIERS.items()})
        self._module: Callable[[], Any] = weakref.ref(module, functools.partial(self._outlive, type(module)))

    def _outlive(self, cls: type, reference: Any) -> None:
        """Someone may hold this alone, as in `build().forward(x)`. If nobody does, both are freed now."""
        if (attributes := self._attributes()) is not None:
            dropped = {"forward", *_COPIERS}
            kept = {k: v for k, v in attributes.items() if k not in dropped and v is not self}
            self._remains = cls, kept  # type: ignore[assignment]

    @property
    def __self__(self) -> nn.Module:
        if (module := self._module()) is not None:
            return module
        if self._remains is None:
            raise ReferenceError(
                "the module of this forward has been freed. Keep the module itself, and call that."
            )
        cls, attributes = self._remains
        heir = object.__new__(cls)
        vars(heir).update(attributes)
        self._module = lambda: heir
        return heir

    @property
    def __func__(self) -> Callable:
        module, function = self.__self__, self._function
        current = type(module).forward
        if function is None or (current is not function.__wrapped__ and type(current) is FunctionType):
            self._choose(_function_for(module))
        return self._function

    def _choose(self, function: Callable) -> None:
        self._function = function
        # What `functools.wraps` copies. Our function's signature would give the wrapper a `self`.
        self.__dict__ = {k: v for k, v in vars(function).items() if k not in ("__signature__", "__wrapped__")}

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__func__.__doc__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return Forward, (self.__self__,)

    def replicate(self) -> nn.Module:
        module = self.__self__
        replica = getattr(type(module), REPLICATE)(module)
        for name in (ours := _ours_among(vars(module))):
            del vars(replica)[name]
        if "forward" in ours:
            vars(replica)["forward"] = Forward(replica, self.__func__)
        return replica

    def reduce(self, protocol: int) -> Any:
        module = self.__self__
        reduced: Any = type(module).__reduce_ex__(module, protocol)
        if len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        ours = _ours_among(reduced[2])
        state = {name: value for name, value in reduced[2].items() if name not in ours}
        return (*((equipped, reduced[:2]) if "forward" in ours else reduced[:2]), state, *reduced[3:])


eager_unless_inlined(Forward.__call__, with_callees=False)
for _property in (Forward.__self__, Forward.__func__):
    eager_unless_inlined(_property.fget)  # type: ignore[attr-defined]


def equipped(make: Callable[..., nn.Module], arguments: tuple) -> nn.Module:
    """An empty parent for pickle or `copy` to fill. Pickles name this."""
    module = make(*arguments)
    equip(module, is_empty=True)
    return module
