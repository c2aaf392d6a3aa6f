"""Every private name of torch that the library uses. Each is in torch 2.7 to 2.14, unless it says otherwise.

The names are grouped by the feature that needs them. A torch that lacks one loses that feature, and still gives right
results.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import logging
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable)

NAMES: list[str] = []


class _Absent:
    """Stands in for a missing class or function. Nothing is an instance of it, and a call raises."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"this needs a part of torch that version {torch.__version__} does not have.")


class _Feature:
    """It is on if torch has every name that it needs. `loss` says what happens otherwise."""

    def __init__(self, loss: str) -> None:
        self.loss, self.is_on = loss, True

    def needs(self, path: str) -> Any:
        NAMES.append(path)
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            # It is logged, because a warning could be raised as an error.
            logger = logging.getLogger("normsurgery")
            logger.warning("torch %s has no %s, so %s.", torch.__version__, path, self.loss)
            self.is_on = False
            return _Absent


_kernels = _Feature("norms run on torch's operators, which is slower")
FakeTensor = _kernels.needs("torch._subclasses:FakeTensor")
_functorch_is_active = _kernels.needs("torch._C:_are_functorch_transforms_active")
_kernels.needs("torch.autograd.forward_ad:_current_level")
_is_jit_tracing = _kernels.needs("torch._C:_is_tracing")
count_dispatch_modes = _kernels.needs("torch._C:_len_torch_dispatch_stack")
_dispatch_modes = _kernels.needs("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
without_dispatch_modes = _kernels.needs("torch.utils._python_dispatch:_disable_current_modes")
_mode = _kernels.needs("torch._C:_get_dispatch_mode")
_mode_before_dispatch = _kernels.needs("torch._ops:_get_dispatch_mode_pre_dispatch")
_MODE_KEYS = _kernels.needs("torch._C:_TorchDispatchModeKey")
count_function_modes = _kernels.needs("torch._C:_len_torch_function_stack")
function_modes = _kernels.needs("torch.overrides:_get_current_function_mode_stack")
_pop_function_mode = _kernels.needs("torch.overrides:_pop_mode_temporarily")
_has_storage = _kernels.needs("torch._C:_has_storage")
_is_zero_tensor = _kernels.needs("torch:Tensor._is_zerotensor")
_SEES_TRACERS = _kernels.is_on
if not _SEES_TRACERS:
    # Every call is then taken to be under torch.func, and under no mode.
    _functorch_is_active, count_dispatch_modes, count_function_modes, function_modes = (
        lambda: True,
        int,
        int,
        list,
    )

_fusion = _Feature("nothing is fused, and recompute_output does nothing")
_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [_fusion.needs(f"torch.nn.modules.module:_global{name}") for name in _CALL_HOOKS]
# DataParallel calls this on each module. Under another name, replicas would run the original's `forward`.
REPLICATE = "_replicate_for_data_parallel"
_fusion.needs(f"torch.nn:Module.{REPLICATE}")
_call_impl = _fusion.needs("torch.nn:Module._call_impl")
SEES_MODULE_CALLS = _fusion.is_on and set(_CALL_HOOKS) <= vars(nn.Module()).keys()

_recompute = _Feature("recompute_output does nothing")
_recompute.needs("torch:Tensor._version")
_recompute.needs("torch._C:_FunctionBase._input_metadata")
_SavedTensor = _recompute.needs("torch._C._autograd:SavedTensor")
_NODES = _recompute.needs("torch._C:_functions")
REPLACES_SAVED_TENSORS = _recompute.is_on

_subclasses = _Feature("tensor subclasses and the measuring tools do not work")
without_function_modes = _subclasses.needs("torch._C:DisableTorchFunction")
tree_leaves = _subclasses.needs("torch.utils._pytree:tree_leaves")

_tools = _Feature("the measuring tools do not work")
TorchDispatchMode: Any = _tools.needs("torch.utils._python_dispatch:TorchDispatchMode")
tree_map = _tools.needs("torch.utils._pytree:tree_map")
FakeTensorMode = _tools.needs("torch._subclasses:FakeTensorMode")
NEEDS_VALUES = tuple(
    _tools.needs(f"torch._subclasses.fake_tensor:{name}")
    for name in ("DataDependentOutputException", "DynamicOutputShapeException")
)
_number_of_next_node = _tools.needs("torch._C._autograd:_get_sequence_nr")
_running_node = _tools.needs("torch._C:_current_autograd_node")
_has_kernel = _tools.needs("torch._C:_dispatch_has_kernel_for_dispatch_key")

# These are used in place of Dynamo's public names, since importing it takes seconds and imports Triton.
_compiling = _Feature("compiled models run torch's own norms")
_FrameAction = _compiling.needs("torch._C._dynamo.eval_frame:_FrameAction")
_Strategy = _compiling.needs("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_set_strategy = _compiling.needs("torch._C._dynamo.eval_frame:set_code_exec_strategy")
# torch.compiler.is_exporting() is also true under plain torch.compile on torch 2.7 and 2.11.
_compiling.needs("torch.compiler:_is_exporting_flag")
never_compiled = _compiling.needs("torch:_disable_dynamo")
_KNOWS_DYNAMO = _compiling.is_on
if not _KNOWS_DYNAMO:
    never_compiled = torch.compiler.disable

_quick_launches = _Feature("launches take longer, and a sharded norm waits for the device")
assert_on_device = _quick_launches.needs("torch:_assert_async")
if torch.backends.cuda.is_built():
    raw_stream = _quick_launches.needs("torch._C:_cuda_getCurrentRawStream")
    current_gpu = _quick_launches.needs("torch._C:_cuda_getDevice")
if not (_quick_launches.is_on and torch.backends.cuda.is_built()):
    current_gpu = torch.cuda.current_device

    def raw_stream(device: int) -> int:
        return torch.cuda.current_stream(device).cuda_stream


_plans = _Feature("every call is planned anew, which takes longer")
_TensorGuards = _plans.needs("torch._C._dynamo.guards:TensorGuards")
GUARDS_TENSORS = _plans.is_on
_allocation = _Feature("allocations take longer")
# Inductor's code calls these, which skip the dispatcher. They allocate on the current device.
_ALLOCATORS = {
    kind: _allocation.needs(f"torch._C._dynamo.guards:_empty_strided_{kind}") for kind in ("cpu", "cuda")
}
QUICK_ALLOCATORS = _ALLOCATORS if _allocation.is_on else {}


def tensor_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Return a test of whether other tensors are like these. It holds none of them.

    It compares class, dtype, device, shape, strides, the need for a gradient, and the dispatch keys in force. Those
    tell negated views and inference tensors, and whether autocast or inference mode is on.
    """
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


if not _quick_launches.is_on:

    def assert_on_device(condition: Tensor, message: str) -> None:
        if not condition:
            raise RuntimeError(message)


# Tracers and transforms


def is_transforming() -> bool:
    """Return whether torch.func or forward-mode derivatives are at work."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_under_make_fx() -> bool:
    if not _SEES_TRACERS or (count_dispatch_modes() and _mode(_MODE_KEYS.PROXY) is not None):
        return True
    return _mode_before_dispatch(_MODE_KEYS.PROXY) is not None


def is_faking() -> bool:
    """Return whether new tensors are fake, even if the arguments are real."""
    return count_dispatch_modes() > 0 and _mode(_MODE_KEYS.FAKE) is not None


def is_tracing(function_modes_too: bool = True) -> bool:
    """Return whether any compiler, tracer, transform or mode may be looking on.

    A pre-dispatch make_fx is a function mode.
    """
    return bool(
        is_dynamo_compiling()
        or count_dispatch_modes()
        or (function_modes_too and count_function_modes())
        or _functorch_is_active()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def has_storage(tensor: Tensor) -> bool:
    """Return False for a batch of gradients under vmap, and for the zeros that autograd makes up."""
    return _SEES_TRACERS and _has_storage(tensor) and not _is_zero_tensor(tensor)


# torch.compile


def constant_while_compiling(function: Function) -> Function:
    """Act as `torch.compiler.assume_constant_result`. If Dynamo ignores the mark, the call is a graph break."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def eager_unless_inlined(function: Function, with_callees: bool = True) -> Function:
    """Dynamo may trace it as part of a caller, but never compiles it or its callees on their own.

    It would try when a compiled function calls `backward()`, or after a graph break. Unlike
    `torch.compiler.disable`, this adds nothing to a call.
    """
    if _KNOWS_DYNAMO:
        callees = _FrameAction.SKIP if with_callees else _FrameAction.DEFAULT
        _set_strategy(function.__code__, _Strategy(_FrameAction.SKIP, callees))
    return function


def is_exporting(may_be_strict: bool) -> bool:
    """Return whether torch.export is at work.

    A strict one on torch 2.7 sets no flag, and asking Dynamo would import it.
    """
    if not _KNOWS_DYNAMO:
        return torch.compiler.is_compiling()
    return torch.compiler._is_exporting_flag or (may_be_strict and _dynamo_is_exporting())


def _dynamo() -> Any:
    """Return the translator of the outermost frame that Dynamo is compiling, if any."""
    try:
        return pkgutil.resolve_name("torch._dynamo.symbolic_convert:tls").current_tx
    except (ImportError, AttributeError):
        return None


@constant_while_compiling
def _dynamo_is_exporting() -> bool:
    return getattr(_dynamo(), "export", False)


JOINT_PASS = "joint_custom_post_pass"  # Inductor's option for a pass over forward and backward together


def joint_pass_in_use() -> Any:
    """Return the pass of the `torch.compile` call that is tracing now. Without it, compiled norms keep 16 bits."""
    compiler = getattr(getattr(_dynamo(), "output", None), "compiler_fn", None)
    return (getattr(compiler, "config", None) or {}).get(JOINT_PASS)


def on_finished_graph(change: Callable[[torch.fx.GraphModule], None]) -> None:
    """Let it change the graph that Dynamo is recording, before a compiler gets that."""
    output = getattr(_dynamo(), "output", None)
    if change not in getattr(output, "register_finalizer_fns", [change]):
        output.add_graph_finalizer(change)  # type: ignore[union-attr]


def graph_pass_base() -> Any:
    """Inductor caches a graph only if each pass is one of these. Importing it takes seconds."""
    caching = _Feature("compiled graphs are not cached")
    base = caching.needs("torch._inductor.custom_graph_pass:CustomGraphPass")
    return base if caching.is_on else object


@constant_while_compiling
def pin_tensors_of_exported_root() -> None:
    """Strict export on torch 2.7 takes them for inputs if the root has a `forward` on the instance, and then fails.

    It leaves alone those that are marked as static, so they have that mark until the trace ends.
    """
    translator: Any = _dynamo() if "torch._dynamo" in sys.modules else None
    mark = "_dynamo_static_input_type"
    roots = [value for value in getattr(translator, "f_locals", {}).values() if isinstance(value, nn.Module)]
    for root in roots if torch.__version__ < "2.8" else ():
        for tensor in (*root.parameters(False), *root.buffers(False), *vars(root).values()):
            if isinstance(tensor, Tensor):
                translator.output.add_cleanup_hook(
                    functools.partial(setattr, tensor, mark, getattr(tensor, mark, None))
                )
                setattr(tensor, mark, "guarded")


# Autograd

# It rises with each change in place. Call this only where `REPLACES_SAVED_TENSORS`.
version_of = operator.attrgetter("_version")


def version_if_known(tensor: Tensor) -> int | None:
    return (
        None
        if is_dynamo_compiling() or not REPLACES_SAVED_TENSORS or tensor.is_inference()
        else tensor._version
    )


_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # from torch 2.8


def has_saved_tensor_hooks() -> bool:
    if _top_hooks is not None:
        return _top_hooks(False) is not None
    # torch 2.7 cannot be asked, but it refuses to disable hooks that are in use.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


# The operator of each of torch's own autograd nodes, such as "View". A user's Function may have any name.
NODE_KINDS = {
    cls: name.rstrip("0123456789").removesuffix("Backward")
    for name, cls in vars(_NODES).items()
    if isinstance(cls, type)
}
LEAF_NODE = getattr(_NODES, "AccumulateGrad", None)
_SHOWS_HOOKS = hasattr(_SavedTensor, "unpack_hook")


def saved_by(node: Node) -> list[tuple[Any, Tensor]]:
    """Each tensor that an autograd node holds without hooks, and its slot. Looking runs nobody's hook."""
    held = []
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        try:
            slots = getattr(node, name)
            unpacked = None if _SHOWS_HOOKS else _unpack_without_hooks(node, name)
            for index, slot in enumerate(slots if isinstance(slots, tuple) else [slots]):
                if unpacked is not None:
                    tensor = unpacked[index]
                else:
                    tensor = slot.data if slot is not None and slot.unpack_hook is None else None
                if tensor is not None:
                    held.append((slot, tensor))
        except RuntimeError:  # freed by a backward pass, changed in place, or under a hook
            continue
    return held


def saved_attribute(node: Node | None, name: str) -> Any:
    """Return an integer argument of the node's operator, or a list of them. torch hands negative ones back unsigned."""
    value = getattr(node, f"_saved_{name}")
    signed = [n - 2**64 if n is not None and n >= 2**63 else n for n in _listed(value)]
    return signed if isinstance(value, tuple) else signed[0]


def output_of_node(node: Any, index: int) -> tuple[list[int], torch.dtype]:
    """Return the shape and dtype of one of the results of the node's operator."""
    metadata = node._input_metadata[index]
    return metadata.shape, metadata.dtype


def number_of_newest_node() -> int:
    """Inside an operator, that is the operator's own node."""
    return _number_of_next_node() - 1


def number_of_running_node() -> int:
    return getattr(_running_node(), "_sequence_nr", int)()


@functools.lru_cache(maxsize=256)
def _slot_names(cls: type) -> list[str]:
    return [name for name in dir(cls) if name.startswith("_raw_saved_")]


def _listed(value: object) -> tuple:
    return value if isinstance(value, tuple) else (value,)


def _unpack_without_hooks(node: Node, slot_name: str) -> tuple:
    """Unpack a slot on torch 2.7, which cannot say whether it has hooks. A checkpoint's would run its forward again.

    So a trace function stops any hook before its first line. No other Python code may start meanwhile: the
    three steps run from C, between signal handlers, and the collector waits. The guard is
    `test_a_consumer_under_hooks_is_not_unpacked`.
    """
    is_custom = isinstance(node, torch.autograd.function.FunctionCtx)
    name = "saved_tensors" if is_custom else slot_name.removeprefix("_raw")
    restore, collects = functools.partial(sys.settrace, sys.gettrace()), gc.isenabled()
    steps = functools.partial(sys.settrace, _refuse_to_run), functools.partial(getattr, node, name), restore
    with outside_any_mode():
        try:
            gc.disable()
            return _listed(list(map(operator.methodcaller("__call__"), steps))[1])
        finally:
            restore()
            if collects:
                gc.enable()


def _refuse_to_run(*event: object) -> None:
    raise RuntimeError("this saved tensor has hooks.")


# Autocast


def has_autocast_rule(operator: str, device: str) -> bool:
    """Return whether autocast treats that operator of aten specially on "CUDA" or "CPU"."""
    return not _tools.is_on or _has_kernel(f"aten::{operator}", f"Autocast{device}")


FUSES_RMS_NORM = hasattr(torch, "_fused_rms_norm")  # on CUDA, from torch 2.9


# Modules

# What torch.compile, FSDP and checkpoint wrappers add to qualified names. Others only need spelling out.
WRAPPED_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_slow_forward = getattr(nn.Module, "_slow_forward", None)  # which calls `forward` under torch.jit.trace
# The code that calls a module's `forward`. With hooks, that is a function within `_call_impl`.
_CALLING_CODE: set[int] = set()
if SEES_MODULE_CALLS:
    _CALLING_CODE |= {id(function.__code__) for function in (_call_impl, _slow_forward) if function}
    _CALLING_CODE |= {id(inner) for inner in _call_impl.__code__.co_consts if inspect.iscode(inner)}


def module_being_called(depth: int) -> nn.Module | None:
    """Return the module whose `forward` torch is calling in the frame that far above the caller's, if any."""
    frame = sys._getframe(depth + 1)
    return frame.f_locals["self"] if id(frame.f_code) in _CALLING_CODE else None


def innermost_module() -> nn.Module | None:
    """Return the module whose `forward` is running now."""
    frame: Any = sys._getframe()
    while frame is not None and id(frame.f_code) not in _CALLING_CODE:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def own_annotations(cls: type) -> dict[str, object]:
    """From Python 3.14 they are evaluated on demand, and may name what exists only for a type checker."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(cls)


def has_hooks(module: nn.Module) -> bool:
    """Return whether any hook, its own or a global one, sees a call of it."""
    own = [getattr(module, name, ()) for name in _CALL_HOOKS]
    return not SEES_MODULE_CALLS or any([len(hooks) > 0 for hooks in (*_GLOBAL_HOOKS, *own)])


def has_hooks_or_wrapper(module: nn.Module, own_forward_counts: bool = True) -> bool:
    """Return whether calling the module does more than run its class's `forward`. Every call asks, so it is flat."""
    call = type(module).__call__
    return bool(
        not SEES_MODULE_CALLS
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _GLOBAL_HOOKS[0]
        or _GLOBAL_HOOKS[1]
        or _GLOBAL_HOOKS[2]
        or _GLOBAL_HOOKS[3]
        or getattr(module, "_compiled_call_impl", None) is not None  # its `compile` method has been called
        or (own_forward_counts and "forward" in module.__dict__)
        or (call is not _STOCK_CALL and not is_torchs_call(call))
    )


@constant_while_compiling
def is_torchs_call(function: object) -> bool:
    """Return whether it is the `__call__` of torch's modules."""
    return getattr(function, "__globals__", {}).get("__name__") == nn.Module.__module__


_STOCK_CALL = nn.Module.__call__ if is_torchs_call(nn.Module.__call__) else None


def before_compiling(function: Function) -> Function:
    """Return the function that `torch.compile` was given, if this is its result."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def is_marked_for_fsdp(module: nn.Module) -> bool:
    """Composer makes a unit of such a module."""
    return getattr(module, "_fsdp_wrap", False) is True


def is_backward_hook(node: object) -> bool:
    """Return whether it is the autograd node that a module's backward hook puts around the inputs or the outputs."""
    return type(node).__name__ == "BackwardHookFunctionBackward"


def backward_hooks(module: nn.Module) -> dict[int, Callable]:
    """Return its backward hooks by the id of each one's handle."""
    return getattr(module, "_backward_hooks", {})


def flat_parameter(unit: nn.Module) -> Tensor | None:
    """Return the one tensor in which that unit of FSDP has all its weights, if it has any."""
    return getattr(unit, "_flat_param", None)


def shard_shapes(x: Any) -> Any:
    """Return the shapes of a ShardTensor on every rank. Working them out again would wait for the other ranks."""
    return x._spec.sharding_shapes() or "infer"


def weight_and_bias(norm: Any, has_bias: bool) -> tuple[Any, Any]:
    """Return those attributes. Reading a parameter in the usual way first builds an `AttributeError`."""
    own = norm.__dict__
    parameters = own.get("_parameters", ())
    weight = parameters["weight"] if "weight" in parameters and "weight" not in own else norm.weight
    if not has_bias:
        return weight, None
    return weight, parameters["bias"] if "bias" in parameters and "bias" not in own else norm.bias


_MEMBERS = {"parameters": "_parameters", "buffers": "_buffers", "modules": "_modules"}


def members(module: nn.Module, kind: str) -> dict[str, Any]:
    """Its own "parameters", "buffers" or "modules" by name, with the repeats and Nones that `named_*` skip."""
    own = module.__dict__.get(_MEMBERS[kind])
    if own is None:
        return dict(
            module.named_children() if kind == "modules" else getattr(module, f"named_{kind}")(recurse=False)
        )
    return own


# Modes


@contextlib.contextmanager
def outside_function_modes() -> Iterator[None]:
    """Unlike under `without_function_modes`, a mode that is entered inside works."""
    with contextlib.ExitStack() as popped:
        for _ in range(count_function_modes()):
            popped.enter_context(_pop_function_mode())
        yield


def is_checkpointing_selectively() -> bool:
    """Return whether a checkpoint's mode is keeping the results of some operators, or handing them out again."""
    if not count_dispatch_modes():
        return False
    classes = [cls for mode in _dispatch_modes() for cls in type(mode).__mro__]
    return any(cls.__module__ == "torch.utils.checkpoint" for cls in classes)


def outside_any_mode() -> contextlib.AbstractContextManager:
    return without_dispatch_modes() if count_dispatch_modes() else contextlib.nullcontext()
