"""Packing a model and its loss function for another process, without the weights.

cloudpickle does most of it. What can be imported goes by name, and the rest, such as a notebook's code, by value.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import linecache
import logging
import marshal
import pickle
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normsurgery import _compat
from normsurgery.surgery.recognition import registry

LARGEST_WITH_VALUES = 64 << 20  # bytes; no value of a larger tensor is likely to decide what runs
_LOCKS = type(threading.Lock()), type(threading.RLock())
_CACHED_FUNCTION = type(functools.cache(len))


class Packed:
    """Each `open` gives a new copy of the contents, and puts the program's own settings back as they were."""

    def __init__(self, *contents: object) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        with _unimportable_modules_by_value():
            pickler.dump((contents, registry.registered()))
            while pickler.unsent:
                pickler.dump(_changes_to(pickler.unsent.pop()))
        self.data, self.values, self.dtype = file.getvalue(), pickler.values, torch.get_default_dtype()
        # Fusion reads source code, and that of a notebook's cells is in no file.
        self.cells = {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)}

    def open(self) -> tuple:
        torch.set_default_dtype(self.dtype)
        linecache.cache.update(self.cells)
        file = io.BytesIO(self.data)
        unpickler: Any = _Unpickler(file)
        unpickler.persistent_load = self.values.__getitem__
        contents, descriptions = unpickler.load()
        for cls, describe in descriptions.items():
            registry.register_norm(cls, describe)
        while file.tell() < len(self.data):
            for holder, name, value in unpickler.load():
                setattr(holder, name, value)
        return contents


class _Unpickler(pickle.Unpickler):
    """The base class takes no `persistent_load` on an instance in every Python."""


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.values: list[Tensor] = []  # which are kept apart, so that they are read only once
        self.unsent: list[object] = []  # modules and classes that may have changed since their import
        self._places: dict[int, int] = {}
        self._seen: set[int] = set()

    def persistent_id(self, thing: object) -> int | None:
        if isinstance(thing, type | FunctionType | ModuleType):
            self._note_home(thing)
        return self._places.get(id(thing))

    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, Tensor) and _is_dense(thing):
            return self._reduce_tensor(thing)
        if (special := _reduce_unpicklable(thing)) is not None:
            return special
        if isinstance(thing, type | FunctionType) or type(thing) in self.dispatch_table:
            return super().reducer_override(thing)
        try:
            reduced = thing.__reduce_ex__(self.proto)
        except Exception:  # a model may hold a trainer or a data loader that the step never uses
            return _LeftBehind, (type(thing).__qualname__,)
        # pickle would ask the empty object for `__setstate__`, on which many a `__getattr__` recurses without end.
        would_ask = hasattr(type(thing), "__getattr__") and not hasattr(type(thing), "__setstate__")
        if would_ask and isinstance(reduced, tuple) and len(reduced) == 5 and isinstance(reduced[2], dict):
            return *reduced, _fill
        return reduced

    def _reduce_tensor(self, tensor: Tensor) -> tuple:
        is_fake, values = isinstance(tensor, _compat.FakeTensor), None
        is_parameter = isinstance(tensor, nn.Parameter)
        if not (is_parameter or is_fake or tensor.is_meta) and tensor.nbytes <= LARGEST_WITH_VALUES:
            with _compat.without_function_modes():
                values = torch.empty_like(tensor, device="cpu").copy_(tensor.detach())
            self._places[id(values)] = len(self.values)
            self.values.append(values)
        cls = (nn.Parameter if is_parameter else Tensor) if is_fake else type(tensor)
        layout = tensor.shape, tensor.stride(), tensor.dtype
        return (
            _tensor,
            (cls, layout, tensor.requires_grad, values),
            {} if is_fake else vars(tensor),
            None,
            None,
            _fill,
        )

    def _note_home(self, thing: object) -> None:
        home = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
        if home is None or id(thing) in self._seen or home.__name__.partition(".")[0] == "normsurgery":
            return
        self._seen.add(id(thing))
        if isinstance(thing, type) and issubclass(thing, nn.Module) and _can_import(home):
            self.unsent += thing.__mro__[:-2]
        if thing is not home:
            self._note_home(home)
        elif _is_programs_own(home) and _can_import(home):
            self.unsent.append(home)
            for value in list(vars(home).values()):
                if type(value) in (type, FunctionType, ModuleType):
                    self._note_home(value)


def _changes_to(holder: object) -> list[tuple[object, str, object]]:
    """Return what an import would not give: a class's patched methods, or the variables in one of the user's files."""

    def is_patch(value: object) -> bool:
        return isinstance(value, FunctionType) and value.__module__ != holder.__module__

    def is_variable(value: object) -> bool:
        return not (
            callable(value) or isinstance(value, ModuleType | logging.Handler) or type(value) is object
        )

    is_sent = is_patch if isinstance(holder, type) else is_variable
    return [
        (holder, name, value) for name, value in vars(holder).items() if name[:2] != "__" and is_sent(value)
    ]


def _reduce_unpicklable(thing: object) -> tuple | None:
    """These refuse pickle, or would be looked for in a script that the other process does not run."""
    if type(thing) is CodeType:  # cloudpickle would drop its file's name
        return marshal.loads, (marshal.dumps(thing),)
    if type(thing) in _LOCKS:
        return _lock, (type(thing) is _LOCKS[1],)
    if isinstance(thing, nn.Module) and parametrize.is_parametrized(thing):
        return object.__new__, (type(thing),), nn.Module.__getstate__(thing), None, None, _fill
    if isinstance(thing, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        torch.jit.save(thing, file := io.BytesIO())
        return torch.jit.load, (io.BytesIO(file.getvalue()), "cpu")
    if type(thing) is _CACHED_FUNCTION:
        return functools.lru_cache, (thing.__wrapped__,)
    if type(thing) is FunctionType and (eager := _compat.before_compiling(thing)) is not thing:
        return _same, (eager,)
    return None


def _is_dense(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_unusual = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized
    return isinstance(tensor, _compat.FakeTensor) or not (is_wrapper or is_unusual)


def _lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _same(value: object) -> object:
    return value


def _fill(thing: object, attributes: dict[str, object]) -> None:
    vars(thing).update(attributes)


def _tensor(cls: type, layout: tuple, requires_grad: bool, values: Tensor | None) -> Tensor:
    """Under a fake mode it is a fake tensor, which an optimizer takes for a real one."""
    shape, strides, dtype = layout
    if values is None or _compat.is_faking():
        values = torch.empty_strided(
            shape, strides, dtype=dtype, device="cpu" if _compat.is_faking() else "meta"
        )
    if _compat.is_faking() or cls in (Tensor, nn.Parameter):
        is_parameter = issubclass(cls, nn.Parameter)
        return (
            nn.Parameter(values, requires_grad)
            if is_parameter
            else values.detach().requires_grad_(requires_grad)
        )
    return values.as_subclass(cls).detach().requires_grad_(requires_grad)


class _LeftBehind:
    def __init__(self, name: str) -> None:
        self.left_behind = name

    def _refuse(self, *unused: object, **unused_keywords: object) -> NoReturn:
        raise ValueError(
            f"the step uses a {self.left_behind}, which cannot be copied to the process that counts. "
            "Leave that part out of loss_fn, and make the batch inside it."
        )

    __getattr__ = __call__ = __iter__ = __next__ = __getitem__ = _refuse


def _is_programs_own(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    if not file or "-packages" in file or file.startswith(sysconfig.get_path("stdlib")):
        return False
    top = module.__name__.partition(".")[0]
    return not any(folder.name == top and _is_installed(folder) for folder in Path(file).parents)


@functools.cache
def _is_installed(package: Path) -> bool:
    """Return whether pip has put it there, as with `--target`. An editable project's files are in no such record."""
    records = package.parent.glob("*.dist-info/RECORD")
    return any(f"\n{package.name}/".encode() in b"\n" + record.read_bytes() for record in records)


def _is_on_path(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def _can_import(module: ModuleType) -> bool:
    return (
        module.__name__ != "__main__" and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    )


@contextlib.contextmanager
def _unimportable_modules_by_value() -> Iterator[None]:
    """A module may come from a path. And one whose top level is calling us would call us again."""
    running = {
        info.frame.f_globals.get("__name__") for info in inspect.stack(0) if info.function == "<module>"
    }
    with contextlib.ExitStack() as undo:
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and module.__name__ == name and _is_programs_own(module):
                if _can_import(module) and (name in running or not _is_on_path(name.partition(".")[0])):
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
