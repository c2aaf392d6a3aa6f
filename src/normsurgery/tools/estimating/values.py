"""Values for fake tensors, worked out only when the model asks for one, as `if mask.any()` does.

A tensor that comes from the batch, from buffers or from constants can be computed for real. One that depends on a
parameter cannot, but for the choices of a router, which are assumed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery import _compat
from normsurgery.tools.memory import dense_tensors

HIGHEST_DRAW = 1 - 2**-24
COIN = "Each random number that decides what runs was assumed to fall so that the step needs the most memory."
ONE_DRAW = "The step depends on random numbers, and was counted for one draw of them."
ROUTER = "Each top-k choice, such as a router's of experts, was assumed to spread evenly."

Recipe = Callable[[], UntypedStorage]
# The place of the argument `dim`, in the operators that choose along a dimension.
_CHOOSERS = {"topk.default": 2, "argmax.default": 1, "max.dim": 1}
_OVERWRITE = ("fill_.", "zero_.", "uniform_.", "copy_.")
# The shape of their result depends on a mask, and not on the values of the tensor that they select from.
_SELECT = ("index.", "masked_select.")


class Promise(NamedTuple):
    """What a fake tensor holds at one moment. It does not keep that tensor alive."""

    recipe: Recipe
    dtype: torch.dtype
    layout: tuple  # the offset, the shape and the strides

    def tensor(self) -> Tensor:
        return self.view_of(self.recipe())

    def view_of(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)


class Values(_compat.TorchDispatchMode):
    def __init__(self, coin: float = HIGHEST_DRAW) -> None:
        """`coin` is the result of each uniform draw of a number or a vector, with which models skip layers."""
        super().__init__()
        self.coin = coin
        self.assumed: dict[str, None] = {}
        self._recipes: dict[StorageWeakRef, Recipe] = {}

    def copy(self, twin: Tensor, original: Tensor) -> None:
        """Say that the twin, which has the same strides, holds the original's values."""
        length = twin.untyped_storage().nbytes() // twin.element_size()
        self._recipes[_key(twin)] = functools.cache(
            lambda: original.detach().as_strided([length], [1]).to("cpu", copy=True).untyped_storage()
        )

    def real(self, fake: Tensor) -> Tensor | None:
        promise = self._promise(fake)
        with _compat.without_dispatch_modes(), _compat.without_function_modes():
            return None if promise is None else promise.tensor().clone()

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        try:
            result = operator(*args, **kwargs)
        except _compat.NEEDS_VALUES:
            promised = self._promised(args, kwargs, operator.__name__.startswith(_SELECT))
            if promised is None:
                raise
            with _compat.without_dispatch_modes(), _compat.without_function_modes():
                real = _run(operator, *promised)
            result = _compat.tree_map(_fake_like, real)
        if not (operator.is_view or operator.namespace == "prim") or "lift_fresh" in operator.__name__:
            self._note(operator, args, kwargs, result)
        return result

    def _promise(self, tensor: Tensor) -> Promise | None:
        if not isinstance(tensor, _compat.FakeTensor):  # a literal, on its way to becoming a fake
            return None if tensor.is_meta else _laid_out_as(tensor, tensor.untyped_storage)
        recipe = self._recipes.get(_key(tensor))
        return None if recipe is None else _laid_out_as(tensor, recipe)

    def _promised(self, args: tuple, kwargs: dict[str, object], ignores_first: bool) -> Any:
        """Return the arguments with a promise for each tensor, or None if any tensor's values are unknown."""
        promises = {}
        for place, tensor in enumerate(dense_tensors((args, kwargs))):
            promises[id(tensor)] = self._promise(tensor)
            if promises[id(tensor)] is None:
                if place > 0 or not ignores_first:
                    return None
                promises[id(tensor)] = _laid_out_as(tensor, _blank(tensor))
        return _compat.tree_map(lambda value: promises.get(id(value), value), (args, kwargs))

    def _note(self, operator: Callable, args: tuple, kwargs: dict[str, object], result: object) -> None:
        """Give each tensor that the operator has written a new recipe, or none."""
        name = operator.__name__
        is_in_place = name.partition(".")[0].endswith("_")
        written = dense_tensors(args[0] if is_in_place else result)
        overwrites = name.startswith(_OVERWRITE) and args[0].nbytes == args[0].untyped_storage().nbytes()
        ignores_first = overwrites or name.startswith("new_") or "_like." in name
        promised = None if "empty" in name else self._promised(args, kwargs, ignores_first)
        for place, tensor in enumerate(written):
            if promised is not None:
                compute = functools.partial(self._computed, operator, promised, place, is_in_place)
            elif name in _CHOOSERS and tensor.dtype is torch.int64 and _is_along_the_last(name, args):
                compute = functools.partial(self._spread_evenly, tensor.shape, args[0].shape[-1])
            else:
                self._recipes.pop(_key(tensor), None)
                continue
            before = self._recipes.get(_key(tensor)) or _blank(tensor)
            self._recipes[_key(tensor)] = _after_writing(_laid_out_as(tensor, before), compute)

    def _computed(self, operator: Any, promised: tuple, place: int, is_in_place: bool) -> Tensor:
        args, kwargs = promised
        if is_in_place:
            args = (_realised(args[0], Tensor.clone), *args[1:])
        result = _run(operator, args, kwargs)
        tensor = dense_tensors(args[0] if is_in_place else result)[place]
        if operator.__name__.startswith(("rand.", "uniform_.")) and tensor.dim() < 2:
            self.assumed[COIN] = None
            return torch.full_like(tensor, self.coin)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self.assumed[ONE_DRAW] = None
        return tensor

    def _spread_evenly(self, shape: torch.Size, choices: int) -> Tensor:
        self.assumed[ROUTER] = None
        return torch.arange(shape.numel(), device="cpu").view(shape) % choices


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _laid_out_as(tensor: Tensor, recipe: Recipe) -> Promise:
    return Promise(recipe, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))


def _blank(tensor: Tensor) -> Recipe:
    size = tensor.untyped_storage().nbytes()
    return lambda: torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()


def _after_writing(target: Promise, compute: Callable[[], Tensor]) -> Recipe:
    """It writes into a copy, since earlier promises may still need what the storage held."""

    @functools.cache
    def recipe() -> UntypedStorage:
        storage = target.recipe().clone()
        target.view_of(storage).copy_(compute())
        return storage

    return recipe


def _realised(values: object, then: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    return _compat.tree_map(
        lambda value: then(value.tensor()) if isinstance(value, Promise) else value,
        values,
        is_leaf=lambda value: isinstance(value, Promise),
    )


def _run(operator: Any, args: tuple, kwargs: dict[str, object]) -> Any:
    return operator(*_realised(args), **_realised(kwargs))


def _fake_like(value: object) -> object:
    return torch.empty(value.shape, dtype=value.dtype, device="cpu") if isinstance(value, Tensor) else value


def _is_along_the_last(name: str, args: tuple) -> bool:
    dim = args[_CHOOSERS[name]] if len(args) > _CHOOSERS[name] else -1 if name == "topk.default" else None
    return dim in (-1, args[0].dim() - 1)
