"""The class that surgery gives a norm of any class but torch's three, and when it runs the class's own `forward`."""

from __future__ import annotations

import functools
import inspect
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from normsurgery.core.arguments import DTYPES, autocast_dtype
from normsurgery.core.routes import is_exporting, note_fallback
from normsurgery.core.sites import record_of
from normsurgery.dispatch import dispatch
from normsurgery.modules import LowPrecision, ready_to_script
from normsurgery.notices import warn_once
from normsurgery.outputs import run_as_stock
from normsurgery.outputs.stock import Stock, asked, tiny
from normsurgery.patches import is_forward_of, is_unedited
from normsurgery.spec import Inputs
from normsurgery.spec.geometry import is_channels_last
from normsurgery.surgery import specs
from normsurgery.surgery.classes import original_class, scripting_as, set_class, subclass
from normsurgery.surgery.inference import infer
from normsurgery.surgery.methods import Functions, functions_of
from normsurgery.surgery.registry import forward_owner, written_description
from normsurgery.surgery.specs import INSTANCE_NORMS, Description, NormSpec, Prepared, Probed

# Weak, so that a class that was defined in a function can be freed.
_classes: weakref.WeakValueDictionary[tuple, type] = weakref.WeakValueDictionary()


def is_adapted(module: Any) -> bool:
    return isinstance(module, _Adapted)


def kind_of_taken(norm: Any) -> str:
    spec = spec_of(norm)
    return norm.low_precision_stock.__name__.lower() if spec is None else spec.kind


def spec_of(module: Any) -> NormSpec | None:
    """Of a module that surgery has adapted. It holds an inferred description, or 0 for its class's written one."""
    if not is_adapted(module):
        return None
    if type(module.low_precision_description) is int:
        return module.low_precision_written[0](module)
    return specs.described(Description(*module.low_precision_description), module)


def adapted(base: type, is_probed: bool = False) -> type:
    """The derivation for a norm that has a description. Unpickling calls it without a probe."""
    written, functions = written_description(base), functions_of(base)
    # The key has ids, so that it keeps no class alive. The derived class holds each of these objects.
    key = (id(base), id(written), *((id(function), id(code)) for _, _, function, code, _ in functions))
    if (derived := _classes.get(key)) is not None:
        return derived
    if not (is_probed or is_forward_of(base.forward, forward_owner(base))):  # type: ignore[attr-defined]
        warn_once(f"{base.__qualname__} runs its own forward, which is patched: apply surgery again.")
        return base
    return _classes.setdefault(key, _adapted(base, functions, written))


def is_patched(norm: Any) -> bool:
    """Whether a function or a setting that was probed has been replaced or edited since."""
    for owner, name, function, code, defaults in norm.low_precision_functions:
        if getattr(owner, name) is not function or not is_unedited(function, code, defaults):
            return True
    if type(norm.low_precision_description) is not int:
        for name, value in Description(*norm.low_precision_description).settings:
            now = getattr(norm, name, None)
            if isinstance(now, Tensor) or now != value:
                return True
    return False


def _adapted(base: Any, functions: Functions, written: Any) -> type:
    names, run = tuple(inspect.signature(base.forward).parameters)[1:3], _run_adapted

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        y = run(self, args, kwargs, names)
        return base.forward(self, *args, **kwargs) if y is None else y

    ours = scripting_as(base.forward, forward)
    # In tuples, so that they do not become methods.
    members = {
        "low_precision_written": (written,),
        "low_precision_forward": (ours,),
        "low_precision_own": (base.forward,),
    }
    return subclass(base, adapted, _Adapted, forward=ours, low_precision_functions=functions, **members)


class _Adapted(LowPrecision):
    low_precision_description: Any = 0
    low_precision_probed: tuple = ()

    def __prepare_scriptable__(self) -> Any:
        return ready_to_script(self, is_patched(self))

    def __setstate__(self: Any, state: Any) -> None:
        """The class may have changed since it was pickled, and older pickles name descriptions that are gone."""
        super().__setstate__(state)  # type: ignore[misc]
        if type(self.low_precision_description) is int and self.low_precision_written[0] is not None:
            return
        inferred = infer(self)
        if inferred.description is None:
            set_class(self, original_class(self))
            warn_once(
                f"{type(self).__qualname__} runs its own forward: call register_norm before loading the model."
            )
        else:
            vars(self)["low_precision_description"] = tuple(inferred.description)
            vars(self)["low_precision_probed"] = tuple(inferred.probed)


def _run_adapted(norm: Any, args: tuple, kwargs: dict[str, Any], names: tuple[str, ...]) -> Tensor | None:
    """None for a call that the class's own `forward` has to take. `names` are its first two parameters."""
    # A wrapper may still hold our `forward` after the class was restored.
    if not is_adapted(norm):
        return None
    given = [*args, *[kwargs[name] for name in names[len(args) :] if name in kwargs]] if kwargs else args
    if not given or not isinstance(given[0], Tensor) or is_exporting(given[0]):
        return None
    x, gate = given[0], given[1] if len(given) > 1 else None
    probed, spec = Probed(*norm.low_precision_probed), _spec_for(norm, given[0], given[0].dtype)
    if not isinstance(spec, str):
        is_whole = len(given) == len(args) + len(kwargs) <= 2 and (args or names[0] in kwargs)
        if is_whole and _takes_gate(spec, probed, x, given[1:]):
            stock = stock_of(norm, spec, x, x.dtype, gate)
            run = dispatch if stock is None else functools.partial(run_as_stock, norm, stock)
            return specs.run_spec(spec, Inputs(x, gate=gate), probed, norm.low_precision, run)
        spec = "it is called with arguments that the probe did not try; leave them out if they do nothing"
    note_fallback(norm.low_precision, spec, [x, *norm.parameters()])
    return None


def _takes_gate(spec: NormSpec, probed: Probed, x: Tensor, others: Any) -> bool:
    if spec.gate_activation is None:
        return not others
    gate = others[0] if others else None
    if gate is None:
        return probed.may_lack_gate
    if not isinstance(gate, Tensor) or gate.shape != x.shape or gate.device != x.device:
        return False
    return gate.dtype is x.dtype or (gate.dtype in DTYPES and torch.float64 not in (gate.dtype, x.dtype))


def stock_of(norm: Any, spec: NormSpec, x: Tensor, dtype: torch.dtype, gate: Any = None) -> Stock | None:
    """Describe what its own class returns for an input like `x`. None where the output has the autocast dtype."""
    autocast, has_own_dtype = autocast_dtype(x), Probed(*norm.low_precision_probed).has_own_dtype
    if norm.low_precision.output_dtype == "autocast" and autocast is not None:
        if not (has_own_dtype or spec.casts_back):
            return None
    dtypes = [tensor.dtype for tensor in (spec.weight, spec.bias, gate) if isinstance(tensor, Tensor)]
    last = spec.kind == "groupnorm" and is_channels_last(x)
    if not (last or autocast is not None or has_own_dtype or any([each is not dtype for each in dtypes])):
        return Stock(dtype)

    def forward(sample: Tensor) -> Tensor:
        return norm.low_precision_own[0](
            norm, *([sample] if gate is None else [sample, sample.to(gate.dtype)])
        )

    def sample() -> Tensor:
        fixed = specs.fixed_dims(spec, x.dim())
        shape = [size if dim in fixed else 2 for dim, size in enumerate(x.shape)]
        return tiny(x, shape, dtype, x.device, last)

    known = {} if torch.compiler.is_compiling() else record_of(norm.low_precision).stock_outputs
    key = (dtype, *dtypes, gate is None, x.device, last, autocast)
    return known[key] if key in known else known.setdefault(key, asked(forward, sample, dtype))


def prepared_for_fusion(norm: Any, x: Tensor, dtype: torch.dtype) -> tuple[Prepared, Stock | None] | None:
    """For an input like `x`, of that dtype. None unless the norm is one plain call, and a permutation."""
    spec, probed = _spec_for(norm, x, dtype), Probed(*norm.low_precision_probed)
    if isinstance(spec, str) or is_exporting(x) or why_unfusible(spec):
        return None
    prepared = specs.prepare(spec, x, probed)
    if specs.needs_laying_out(spec, probed, prepared.call, prepared.x):
        return None
    return prepared, stock_of(norm, spec, x, dtype)


def why_unfusible(spec: NormSpec) -> str:
    if spec.gate_activation is not None or (spec.kind != "groupnorm" and spec.num_groups > 1):
        return "its kernel has a gate or groups already"
    return "other modules come between" if spec.then else ""


def _spec_for(norm: Any, x: Tensor, dtype: torch.dtype) -> NormSpec | str:
    """If the probe has covered such an input; or else why the class's own `forward` has to run."""
    if is_patched(norm) or getattr(norm, "track_running_stats", False):
        return "it was changed after surgery; apply surgery again"
    spec: Any = spec_of(norm)
    probed, weight = Probed(*norm.low_precision_probed), spec.weight
    if dtype not in DTYPES or (probed.has_own_dtype and dtype is torch.float64):
        return "no kernel takes its input's dtype; use bfloat16, float16 or float32"
    if not _was_confirmed(spec, probed.ranks, x):
        return "its class was not confirmed for input of this shape; reshape the input"
    if isinstance(norm, INSTANCE_NORMS) and (x.shape[1] != norm.num_features or math.prod(x.shape[2:]) < 2):
        return "torch's InstanceNorm has its own answer to other channel counts, and to a single position"
    others = [p.dtype for p in (weight, spec.bias) if isinstance(p, Tensor) and p.dtype is not dtype]
    if any([other not in DTYPES for other in others]):
        return "no kernel takes its weight's dtype; keep the norms' weights in 16 bits or more"
    if others and torch.float64 in (dtype, *others):
        return "its input or its weight is float64; use bfloat16, float16 or float32"
    return spec


def _was_confirmed(spec: NormSpec, ranks: tuple[int, ...], x: Tensor) -> bool:
    if not ranks:  # the rule of pickles in format 1
        return not spec.channels_first or x.dim() == 4
    if x.dim() not in ranks and not (x.dim() > 5 and 5 in ranks and 4 in ranks):
        return False
    # The class may broadcast its weight, or treat another width in another way.
    if spec.kind == "groupnorm":
        return spec.weight is None or x.shape[1] == spec.weight.numel()
    row = (spec.num_groups, *specs.row_shape(spec)) if specs.has_heads(spec) else specs.row_shape(spec)
    return not row or (x.shape[1:2] if spec.channels_first else x.shape[-len(row) :]) == row
