"""Running a model on fake CPU tensors, wherever its weights and inputs really are."""

from __future__ import annotations

import contextlib
import functools
import logging
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normsurgery import _compat
from normsurgery.tools.estimating.cuda_rules import as_on_cuda
from normsurgery.tools.estimating.values import Values
from normsurgery.tools.memory import dense_tensors

_CPU = torch.device("cpu")
_MOVES = (Tensor.cuda, Tensor.cpu, Tensor.pin_memory)
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_NORMS = (torch.layer_norm, torch.group_norm, torch.rms_norm, torch.instance_norm)


class Faking(torch.overrides.TorchFunctionMode):
    """Hands torch a fake twin in place of each other tensor, and has it act as on CUDA."""

    def __init__(
        self, on_norm: Callable[[str], None] = lambda name: None, values: Values | None = None
    ) -> None:
        """`on_norm` gets the name of each of torch's norm functions that is called."""
        super().__init__()
        self.on_norm, self.fake_mode = on_norm, _compat.FakeTensorMode(allow_non_fake_inputs=True)
        self.values = values or Values()
        self.twins: dict[int, Tensor] = {}
        self.originals: dict[int, Tensor] = {}  # by the id of the twin

    @contextlib.contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """It leaves fake tensors in the model."""
        for module in model.modules():
            for held in (_compat.members(module, "parameters"), _compat.members(module, "buffers")):
                held.update({name: self.twin(tensor) for name, tensor in held.items()})
        # No mode sees the arguments of a custom autograd Function, such as a first norm's.
        model.register_forward_pre_hook(
            lambda _, *given: _compat.tree_map(self.twin, given), with_kwargs=True
        )
        with _quietly(), torch.compiler.set_stance("force_eager"), _CPU, self.fake_mode, self.values, self:
            yield

    def twin(self, value: object) -> object:
        if not isinstance(value, Tensor) or self._is_fake(value):
            return value
        if id(value) not in self.twins:
            with _compat.without_dispatch_modes(), _compat.without_function_modes(), self.fake_mode:
                twin = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_CPU)
                if isinstance(value, nn.Parameter):
                    twin = nn.Parameter(twin, requires_grad=False)
                self.twins[id(value)] = twin.requires_grad_(value.requires_grad)
                if not (isinstance(value, nn.Parameter | _compat.FakeTensor) or value.is_meta):
                    self.values.copy(twin, value)
            self.originals[id(twin)] = value
        return self.twins[id(value)]

    def _is_fake(self, tensor: Tensor) -> bool:
        """Under vmap, with which transformers builds masks, a fake lies inside a wrapper."""
        return getattr(torch.func.debug_unwrap(tensor), "fake_mode", None) is self.fake_mode

    def _twins(self, values: object) -> Any:
        # Most calls have only fakes, and rebuilding their arguments would take a third of the time.
        with _compat.without_function_modes():
            are_all_fake = all(map(self._is_fake, dense_tensors(values)))
        return values if are_all_fake else _compat.tree_map(self.twin, values)

    def __torch_function__(
        self, function: Callable, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        given = args[0] if args else None
        args, kwargs = self._twins((args, kwargs or {}))
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": _CPU}
        if function is Tensor.to:
            args = tuple(_CPU if isinstance(a, str | torch.device) or type(a) is int else a for a in args)
        if function in _NORMS:
            self.on_norm(function.__name__)
        if function is Tensor.numpy and (real := self.values.real(args[0])) is not None:
            with _compat.without_dispatch_modes():
                return real.numpy()
        if function in _MOVES:
            result = args[0]
        elif (opened := _opened(function)) is not None:
            with self:
                result = opened(*args, **kwargs)
        else:
            result = as_on_cuda(function, args, kwargs)
        # Code such as `self.table = self.table.to(device)` must not be left holding a fake.
        return given if args and result is args[0] and isinstance(given, Tensor) else result


@functools.cache
def _opened(function: object) -> Callable | None:
    """Return one of torch's Python functions without its check for modes, so that a mode sees the calls inside it."""
    if not isinstance(function, types.FunctionType) or function.__globals__ is not vars(nn.functional):
        return None
    names = {**function.__globals__, **dict.fromkeys(_OVERRIDE_CHECKS, lambda *tensors: False)}
    opened = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log each error as well as raising it."""
    logger = logging.getLogger(_compat.FakeTensorMode.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    """Say which line of the user's code cannot run on fake tensors."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        line = users_line(error)
        place = f"{line.filename}:{line.lineno}, in {line.name},"
        # The second is what `.numpy()` and `.tolist()` raise.
        if isinstance(error, _compat.NEEDS_VALUES) or "not supported for tensor subclasses" in str(error):
            raise ValueError(
                f"estimate runs on shapes alone, but {place} needs a tensor's values:\n    {line.line}\n"
                "For the estimate, skip that step or give it a plain number."
            ) from error
        if isinstance(error, RuntimeError) and isinstance(error.args and error.args[0], str):
            error.args = (f"{error.args[0]}\nOn shapes alone, {place} raised this:\n    {line.line}",)
        raise


def users_line(error: BaseException | None = None) -> traceback.FrameSummary:
    """Return the innermost line outside torch and this library: of the error's traceback, or else of the stack."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1] if error else list(traceback.walk_stack(None))
    frame, line = next((entry for entry in frames if _is_users(entry[0])), frames[0])
    return traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)


def _is_users(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "normsurgery", "contextlib")
