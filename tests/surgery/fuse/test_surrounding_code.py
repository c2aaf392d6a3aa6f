"""Ordinary Python around a fused parent gives what it gives on a stock model."""

import copy
import functools
import gc
import importlib
import inspect
import os
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

from helpers.launches import fused_in_kernels
from helpers.models import DEVICE, randomised, step
from helpers.processes import python
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm, restore_torch_norms, summary
from normsurgery.backends.on_triton.launch import recording


def images(batch=2):
    return torch.randn(batch, 8, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def both(cls):
    stock = randomised(cls())
    return apply_low_precision_norm(copy.deepcopy(stock), backend="triton"), stock


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, x):
        return functional.silu(self.norm(x))


# Code that is edited in place

EDITED = """
from torch import nn
from torch.nn import functional

def helper(h):
    return functional.silu(h) * {helper}

class Norm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype){norm}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last = nn.GroupNorm(2, 8), Norm(4)

    def method(self, x):
        return helper(self.norm(x)) + {method}

    def forward(self, x):
        h = self.method(x)
        return self.last(h) + h + {forward}
"""


@pytest.mark.parametrize("edit", [{"forward": 5}, {"method": 5}, {"helper": 5}, {"norm": " * 5"}], ids=str)
def test_after_autoreload_the_new_code_runs(edit, tmp_path):
    path, first = tmp_path / "edited.py", {"forward": 0, "method": 0, "helper": 1, "norm": ""}
    path.write_text(EDITED.format(**first))
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(old := importlib.util.module_from_spec(spec))
    model, stock = both(old.Net)
    before = stock(images())
    assert fused_in_kernels(model, images()) == ["silu"] and not summary(model).counts["skipped"]

    path.write_text(EDITED.format(**first | edit))
    os.utime(path, (0, 0))
    exec(compile(path.read_text(), path, "exec"), new := {"__name__": "edited"})
    functions = {
        "forward": (old.Net.forward, new["Net"].forward),
        "method": (old.Net.method, new["Net"].method),
        "helper": (old.helper, new["helper"]),
        "norm": (old.Norm.forward, new["Norm"].forward),
    }
    running, edited = functions[next(iter(edit))]
    running.__code__ = edited.__code__  # all that IPython does to a function

    assert not torch.allclose(stock(images()), before, atol=0.1)
    for each in (model, apply_low_precision_norm(copy.deepcopy(stock), backend="triton")):
        assert_same(step(each, images()), step(stock, images()))


# What stock does not save


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(4, elementwise_affine=False), nn.Linear(4, 12)
        self.register_buffer("running", torch.linspace(-1, 1, 4))


class GateChangedInPlace(Modulated):
    def forward(self, x):
        projected = self.project(x[:, :1])
        h = self.norm(x) * (1 + projected[..., :4]) + projected[..., 4:8]
        return h * projected[..., 8:].tanh_()


class ShiftChangedAfterwards(Modulated):
    def forward(self, x):
        scale = self.project(x[:, :1])[..., :4]
        y = functional.silu(self.norm(x) * (1 + scale) + self.running)
        self.running.data.add_(1)
        return y


class ShiftFromInferenceMode(Modulated):
    def forward(self, x):
        scale = self.project(x[:, :1])[..., :4]
        with torch.inference_mode():
            shift = x[:, :1] * 2
        return self.norm(x) * (1 + scale) + shift


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("cls", [GateChangedInPlace, ShiftChangedAfterwards, ShiftFromInferenceMode])
def test_a_fused_shift_is_not_saved(cls, batch, kernels):
    model, stock = both(cls)
    assert "shift" in summary(model)[0].fused_with
    assert_same(step(model, images(batch)), step(stock, images(batch)))


class Retrying(Fused):
    def forward(self, h):
        try:
            h = functional.silu(self.norm(h))
        except torch.OutOfMemoryError:
            h = torch.cat([functional.silu(self.norm(part)) for part in h.split(1)])
        return h


def test_a_retry_after_an_error_applies_the_norm_once():
    def failing_once(model):
        errors = [torch.OutOfMemoryError()]

        def pack(tensor):
            if errors:
                raise errors.pop()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = model(images())
        assert not errors
        return [y]

    model, stock = both(Retrying)
    assert fused_in_kernels(model, images()) == ["silu"]
    assert_same(failing_once(model), failing_once(stock))


# The user's code sees only the user's functions


class PassingOn(Fused):
    def method(self, x):
        return functional.silu(self.norm(x))

    def run(self, function, x):
        self.seen = function == self.method, function.__name__, list(inspect.signature(function).parameters)
        return function(x)

    def forward(self, x):
        return self.run(self.method, self.method(x))


def test_a_method_that_is_passed_on_is_the_users_own():
    model, stock = both(PassingOn)
    assert fused_in_kernels(model, images())[0] == "silu"
    assert_same(step(model, images()), step(stock, images()))
    assert model.seen == stock.seen == (True, "method", ["x"])


def reading_its_function(function):
    function.calls = 0

    @functools.wraps(function)
    def wrapper(self, x):
        function.calls += 1
        return function(self, x / 255 if function.__annotations__["x"] is torch.Tensor else x)

    return wrapper


class Decorated(Fused):
    @reading_its_function
    def forward(self, x: torch.Tensor):
        return functional.silu(self.norm(x)) + x


def test_a_decorator_sees_the_function_that_it_decorated():
    model, stock = both(Decorated)
    calls = Decorated.forward.__wrapped__.calls
    assert fused_in_kernels(model, images()) == ["silu"]
    assert_same(step(model, images()), step(stock, images()))
    assert Decorated.forward.__wrapped__.calls == calls + 3


# Copies made by hand


@pytest.mark.both_stacks("it leans on private parts of torch")
@pytest.mark.parametrize("has_own_class", [False, True], ids=["as accelerate does", "as higher does"])
def test_a_copy_of_the_attributes_runs_on_its_own_children(has_own_class, kernels):
    model, other = both(Fused)[0], randomised(Fused())

    class Patched(nn.Module):
        def forward(self, x):
            return Fused.forward(self, x)

    twin = object.__new__(Patched if has_own_class else Fused)
    vars(twin).update(vars(model), _modules=other._modules)
    assert_same([twin(images())], [other(images())])
    assert fused_in_kernels(model, images()) == ["silu"]


class CopiesItsDict(Fused):
    def __deepcopy__(self, memo):
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class ForgetsTheMemo(Fused):
    def __deepcopy__(self, memo):
        twin = object.__new__(type(self))
        vars(twin).update({name: copy.deepcopy(value, memo) for name, value in vars(self).items()})
        return twin


class CopiesItsState(Fused):
    def __getstate__(self):
        return copy.deepcopy(vars(self))


@pytest.mark.parametrize("cls", [CopiesItsDict, ForgetsTheMemo, CopiesItsState])
def test_a_parent_that_copies_itself(cls, kernels):
    model, stock = both(cls)
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.norm.weight)
    assert_same(step(twin, images()), step(stock, images()))
    assert "of its own" in summary(twin)[0].reason


def test_restoring_a_deep_copy_of_a_parametrized_parent_leaves_nothing_of_ours(kernels):
    stock = randomised(Fused())
    stock.gain = nn.Parameter(torch.ones(1, device=DEVICE))
    parametrize.register_parametrization(stock, "gain", nn.Tanh())
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.norm.weight)
    assert_same([twin(images())], [stock(images())])
    assert vars(restore_torch_norms(twin)).keys() == vars(stock).keys()


def test_a_forward_that_is_kept_across_a_change_of_class(kernels):
    model, stock = both(Fused)
    for each in (model, stock):
        kept = each.forward
        each.__class__ = type("Doubled", (Fused,), {"forward": lambda self, x, kept=kept: 2 * kept(x)})
    assert_same(step(model, images()), step(stock, images()))


def test_annotations_are_never_evaluated():
    """Python 3.14 evaluates them when they are read, and a name under TYPE_CHECKING then raises."""

    class Unreadable(dict):
        def get(self, *arguments):
            raise NameError("an annotation was read")

        __getitem__ = __iter__ = keys = items = get

    class Net(Fused):
        def forward(self, x):
            return functional.silu(self.norm(x))

    Net.forward.__annotations__ = Unreadable(x=None)
    with pytest.raises(NameError):
        inspect.signature(Net.forward)
    assert fused_in_kernels(both(Net)[0], images()) == ["silu"]


class ReadsItsParameter(Fused):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(8, 4))

    def forward(self, x):
        return functional.silu(self.norm(x)) + self.position


@pytest.mark.both_stacks("it leans on private parts of torch")
@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_root_that_reads_its_own_parameter_exports(strict):
    model, stock = both(ReadsItsParameter)
    assert_same(
        [torch.export.export(model, (images(),), strict=strict).module()(images())], [stock(images())]
    )
    assert fused_in_kernels(model, images()) == ["silu"]


@pytest.mark.parametrize("norm", ["torch's", "a plain subclass", "an adapted subclass"])
def test_classes_that_were_defined_in_a_function_are_freed(norm):
    def use():
        teacher = nn.Linear(4, 4).to(DEVICE)

        class Plain(nn.GroupNorm):
            held = teacher

        class Adapted(Plain):
            def forward(self, x):
                return super().forward(x.float()).to(x.dtype)

        class Student(Fused):
            def forward(self, x):
                return functional.silu(self.norm(x)) - teacher(x)

        model = Student()
        model.norm = {"torch's": nn.GroupNorm, "a plain subclass": Plain}.get(norm, Adapted)(2, 8)
        apply_low_precision_norm(model.to(DEVICE), backend="triton")
        assert fused_in_kernels(model, images()) == ["silu"]
        return weakref.ref(teacher)

    teacher = use()
    gc.collect()
    assert teacher() is None


@pytest.mark.long
@pytest.mark.slow
def test_nothing_is_printed_at_exit_after_an_export():
    script = """
import torch, normsurgery
from torch import nn
inner = nn.Sequential(nn.LayerNorm(8), nn.SiLU())
model = normsurgery.apply_low_precision_norm(nn.Sequential(inner, nn.LayerNorm(8), nn.SiLU()))
for strict in (True, False):
    torch.export.export(model, (torch.randn(2, 8),), strict=strict)
print("done")
"""
    assert python("-W", "ignore", "-c", script) == "done\n"


# Following a value


def modulate(x, shift, scale):
    return x * (1 + scale) + shift


class Starred(Modulated):
    def forward(self, x):
        pair = self.project(x[:, :1]).chunk(3, -1)[:2]
        return modulate(self.norm(x), *pair)


class ThroughAMethodThatReturnsAPair(Modulated):
    def modulate(self, x, parameters):
        shift, scale, gate = parameters.chunk(3, dim=-1)
        return x * (1 + scale) + shift, gate

    def forward(self, x):
        parameters = self.project(x[:, :1])
        h = self.norm(x)
        h, gate = self.modulate(h, parameters)
        return h * gate


@pytest.mark.parametrize("cls", [Starred, ThroughAMethodThatReturnsAPair])
def test_a_value_is_followed_into_helpers(cls):
    model, stock = both(cls)
    with recording() as launches:
        assert_same(step(model, images()), step(stock, images()))
    # The norm has no parameters of its own, so these are the scale and the shift.
    assert {"gate_ptr", "shift_ptr"} <= set(launches[0].operands)
    assert summary(model)[0].fused_with == ("scale", "shift")


@pytest.mark.parametrize(("rate", "fused"), [(0.0, "silu"), (0.5, "none")])
def test_a_dropout_between_a_norm_and_its_activation(rate, fused):
    model, _ = both(lambda: nn.Sequential(nn.GroupNorm(2, 8), nn.Dropout(rate), nn.SiLU()))
    assert fused_in_kernels(model, images()) == [fused]


class WithHelpers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)

    @torch.no_grad()
    def frozen(self, x):
        return self.norm(x)

    def in_fp32(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.norm(x)

    def forward(self, x):
        return functional.gelu(self.frozen(x)), functional.gelu(self.in_fp32(x))


@pytest.mark.parametrize("output_dtype", ["auto", "autocast"])
def test_a_norm_runs_in_the_context_that_it_was_called_in(output_dtype):
    model = apply_low_precision_norm(randomised(WithHelpers()), output_dtype=output_dtype)
    with torch.autocast(images().device.type, torch.bfloat16):
        frozen, wide = model(images())
    assert not frozen.requires_grad and wide.requires_grad and wide.dtype == torch.float32
