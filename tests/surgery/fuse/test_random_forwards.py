"""Fusion rewrites other people's code. On seeded random `forward`s, nothing that they can observe may change."""

import copy
import importlib.util
import random

import pytest
import torch

from helpers.models import DEVICE, randomised
from helpers.results import assert_same, flat
from helpers.selection import long
from normsurgery import apply_low_precision_norm, backends, dispatch
from normsurgery.core import routes
from normsurgery.surgery.fuse import waiting

PRELUDE = """
import contextlib, functools
import torch
from torch import nn
from torch.nn import functional as F

def modulate(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)

def swish(x):
    return x * torch.sigmoid(x)

def twice(x):
    return F.silu(x) + x

def staged(x, scale):
    gain = 1 + scale[:, None]
    x = x * gain
    return F.silu(x), gain

def doubling(function):
    @functools.wraps(function)
    def wrapper(self, *args):
        self.log.append("decorator")
        return 2 * function(self, *args)
    return wrapper

class Meddler(nn.Module):
    "Has the name of a harmless method, and changes its argument."
    def view(self, x):
        return x.mul_(0.5)

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.rms, self.groups = nn.LayerNorm(8), nn.RMSNorm(8), nn.GroupNorm(2, 4)
        self.norms = nn.ModuleList([nn.LayerNorm(8, elementwise_affine=False), nn.GroupNorm(1, 4)])
        self.act, self.in_place, self.gate = nn.GELU(), nn.SiLU(True), nn.Sigmoid()
        self.tail = nn.Sequential(nn.GroupNorm(2, 4), nn.Identity(), nn.Mish(), nn.Linear(8, 8))
        self.drop, self.failures = nn.Dropout(0.0), 0
        self.linear, self.meddler, self.log, self.kept = nn.Linear(8, 8), Meddler(), [], []

    def note(self, x):
        self.log.append(round(float(x.detach().sum()), 2))
        return x

    def keep(self, x):
        self.kept.append(x)

    def flaky(self, x):
        "Every other call raises."
        self.failures += 1
        return x * (1 / (self.failures % 2))

    def plain(self, x, s, t, flag):
        return modulate(x, t, s)

    def inner(self, x):
        return self.act(self.rms(x))

    @torch.no_grad()
    def frozen(self, x):
        return self.rows(x)

    def without_gradients(self, x):
        with torch.no_grad():
            return self.rms(x)

    def without_autocast(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.rows(x)

    def in_autocast(self, x):
        "The dtypes show where the norm ran. Its values are dropped, since they have 16 bits."
        with torch.autocast(x.device.type, torch.bfloat16):
            self.log.append(F.silu(self.without_autocast(x)).dtype)
            self.log.append(F.silu(self.inner(x.bfloat16()).float()).dtype)
        return self.rms(x)
"""
NORMS = [
    "self.rows({})",
    "self.rms({})",
    "self.groups({})",
    "self.norms[0]({})",
    "self.norms[flag]({})",
    "self.rows({}.float())",
    "self.frozen({})",
    "self.without_gradients({})",
    "self.without_autocast({})",
    "self.in_autocast({})",
]
STEPS = [
    *(
        "self.act({})",
        "self.in_place({})",
        "F.silu({})",
        "F.mish({}, inplace=True)",
        "F.gelu({}, approximate='tanh')",
    ),
    *(
        "F.leaky_relu({}, 0.9)",
        "swish({})",
        "twice({})",
        "silu({})",
        "self.tail[1:]({})",
        "self.tail[:3]({})",
    ),
    *(
        "modulate({}, t, s)",
        "{} * (1 + s[:, None])",
        "({} * (1 + s.unsqueeze(1)) + t[:, None])",
        "(t[:, None] + (s + 1)[:, None] * {})",
    ),
    *("({} * (1 + s[:, :4, None]) + t[:, :4, None])", "{}.float()", "{}.to(s.dtype)", "{}.contiguous()"),
    *("{}.transpose(1, 2).movedim(1, -1)", "({}.permute(0, 2, 1) * (1 + s[..., None])).permute(0, 2, 1)"),
    *("self.linear({})", "self.note({})", "self.inner({})", "{}.tanh()", "{} * 0.5", "({} if flag else a)"),
    *("staged({}, s)[0]", "modulate({}, *(t, s))", "self.act(self.drop({}))", "self.helper({}, s, t, flag)"),
]
WITH_A_VARIABLE = [
    "({} + {v})",
    "({v} + {})",
    "({} * {v}.tanh())",
    "{}.type_as({v})",
    "({} * (1 + s.to({v}.device)[:, None]))",
    "({} + self.meddler.view({v}))",
    "({} * (1 + self.note({v})[:, :1].tanh()))",
]
TWICE_READ = [
    "{v} * torch.sigmoid({v})",
    "self.gate({v}) * {v}",
    "{v} * {v}.sigmoid()",
    "{v} * torch.sigmoid({w})",
    "{v} * torch.tanh(F.softplus({v}))",
    "{v} * torch.tanh(F.elu({v}))",
]
EFFECTS = [
    *(
        "{v}.mul_(0.9)",
        "{v} += 0.1",
        "{v}[:, 0] = 0.5",
        "self.in_place({v})",
        "self.act({v})",
        "self.note({v})",
    ),
    *(
        "self.keep({v})",
        "{v} = {w}",
        "{v}, {w} = {w}, {v}",
        "s, t = torch.cat([t, s], 1).chunk(2, 1)",
        "silu = F.tanh",
    ),
    *(
        "later = lambda: {v}",
        "{v} = later() * 1",
        "{v} = sum([{w} for _ in range(2)]) / 2",
        "self.log.append({v}.shape)",
    ),
    *("_ = self.meddler.view({v})", "self.last = {v}", "assert {v}.dim() == 3", "pass"),
]


# A GroupNorm takes these sums over, but only if nothing else reads them.
AROUND_GROUPS = ["({} + s[:, :4, None])", "(t[:1, 4:, None] + {})", "self.groups({})", "self.tail({})", "{}"]


class Writer:
    def __init__(self, seed, around_groups):
        self.around_groups = around_groups
        self.random, self.last = random.Random(seed), "a"

    def variable(self):
        """Mostly the last one written, so that chains form."""
        return self.last if self.random.random() < 0.6 else self.random.choice("abc")

    def expression(self, depth):
        choose, roll = self.random.choice, self.random.random()
        if depth == 0:
            return (
                self.variable()
                if roll < 0.85
                else f"({choose(TWICE_READ).format(v=self.variable(), w=choose('abc'))})"
            )
        inner = self.expression(depth - 1)
        template = choose(NORMS if roll < 0.35 else STEPS if roll < 0.82 else WITH_A_VARIABLE)
        if self.around_groups and self.random.random() < 0.7:
            template = choose(AROUND_GROUPS)
        return "(" + template.format(inner, v=choose("abc")) + ")"

    def block(self, depth, in_loop=False):
        return [line for _ in range(self.random.randint(2, 5)) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        choose, roll = self.random.choice, self.random.random()

        def nested(head, looping=in_loop):
            return [head, *(f"    {line}" for line in self.block(depth - 1, looping))]

        if roll < 0.62:
            value = self.expression(choose([1, 1, 1, 2, 3]))
            self.last = self.variable()
            return [f"{self.last} = {value}"]
        if roll < 0.8 or depth == 0:
            return [choose(EFFECTS).format(v=self.variable(), w=choose("abc"))]
        test = choose(["flag", "not flag", "self.training", f"{self.variable()}[0, 0, 0] > 0.01"])
        return choose(
            [
                lambda: nested(f"if {test}:"),
                lambda: nested(f"if {test}:") + nested("else:"),
                lambda: nested("for i in range(2):", True),
                lambda: [
                    "for norm in self.norms:",
                    f"    {self.last} = norm({self.last})",
                    f"    {self.last} = self.act({self.last})",
                ],
                lambda: [
                    f"if {test}:",
                    f"    {choose(['break', 'continue']) if in_loop else 'return ' + self.expression(1)}",
                ],
                lambda: nested(
                    "with torch.no_grad():"
                    if self.random.random() < 0.3
                    else "with contextlib.suppress(ZeroDivisionError):"
                ),
                lambda: [
                    *nested("try:"),
                    f"    {self.last} = F.silu({self.last}) * (1 / flag)",
                    *nested("except ZeroDivisionError:"),
                ],
                lambda: [
                    "try:",
                    f"    {self.last} = F.silu(self.rows({self.last}) * (1 + self.flaky(s)[:, None]))",
                    "except ZeroDivisionError:",
                    f"    {self.last} = F.silu(self.rows({self.last}))",
                ],
            ]
        )()

    def function(self, name, depth):
        body = ["a, b, c, silu, later = x * 1, x.sin(), x.flip(1), outer, lambda: x"]
        body += [*self.block(depth), *self.block(1)] if depth else ["a = x", *self.block(0)]
        body.append(f"return {self.expression(2)} + {self.random.choice(['0', '0', 'a + b + c'])}")
        if name != "forward":  # so that nothing calls itself
            body = [line.replace("self.helper(", "self.plain(") for line in body]
        return [f"        def {name}(self, x, s, t, flag):", *(f"            {line}" for line in body)]

    def cls(self, index):
        """`edited` is what a notebook's autoreload will make of `helper`."""
        lines = [f"def make{index}(outer):", "    class Block(Base):"]
        if self.random.random() < 0.2:
            lines.append("        @doubling")
        lines += [*self.function("forward", 2), *self.function("helper", 0), *self.function("edited", 0)]
        return "\n".join([*lines, "    return Block"]) + "\n"


def edit(change, stock, model):
    """Something that users do after surgery."""
    if change == "code":
        type(stock).helper.__code__ = type(stock).edited.__code__
    elif change == "method":
        type(stock).inner = lambda self, x: self.rms(x).tanh()
    for each in (stock, model):
        if change == "hooks":
            for part in (each.rms, each.act):
                part.register_forward_hook(lambda part, args, y, each=each: each.note(y) + 0.25)
        elif change == "children":
            each.act, each.drop, each.tail[2] = torch.nn.Softplus(), torch.nn.Tanh(), torch.nn.ELU()


def observed(model, inputs, flag):
    """The output, the log, and the gradients of the inputs, the parameters and each tensor that was kept."""
    model.log.clear(), model.kept.clear()
    model.failures = flag
    # Hooks turn off autograd's check for in-place changes, and keep the values that it would have needed.
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        y = model(*inputs, flag)
    leaves = [*inputs, *model.parameters(), *(t for t in model.kept if t.requires_grad)]
    loss = (y * torch.arange(y.numel(), device=DEVICE).view(y.shape).cos()).sum() + sum(
        t.sum() for t in inputs
    )
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    assert all(type(t) is torch.Tensor for t in (y, *model.kept, vars(model).get("last", y)))
    return [flat([y.detach(), *(t.detach() for t in model.kept)]) + 1, *gradients], list(model.log)


@pytest.mark.parametrize(
    ("seed", "count", "name"),
    [
        (0, 60, "torch"),
        (1, 60, "torch"),
        (2, 10, "triton"),
        (20, 60, "adding"),
        *long(*((seed, 60, "adding") for seed in range(21, 25))),
        # Seed 7 writes a block whose stock gradients move by 4% or more with the last bit of its input.
        *long(*((seed, 60, "torch") for seed in range(3, 13) if seed != 7)),
    ],
)
def test_nothing_observable_changes(seed, count, name, tmp_path, monkeypatch):
    if adds := name == "adding":  # the torch backend can too, and is quicker than the interpreter
        monkeypatch.setattr(routes, "_is_on_triton", lambda *_: True)
        monkeypatch.setattr(dispatch, "known_plans", {})
        monkeypatch.setattr(backends, "_chosen", backends._chosen.__wrapped__)
        name = "torch"
    writer, path = Writer(seed, adds), tmp_path / f"random_{seed}.py"
    sources = [writer.cls(index) for index in range(count)]
    path.write_text(PRELUDE + "".join(sources))
    found = importlib.util.spec_from_file_location(path.stem, path)
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    fused, compute = set(), waiting.WaitingNorm.compute

    def noting(norm):
        parts = {
            "sum": norm.total,
            "add": norm.added,
            "gain": norm.scale,
            "shift": norm.shift,
            "activation": norm.activation,
        }
        fused.update(kind for kind, part in parts.items() if part is not None)
        return compute(norm)

    monkeypatch.setattr(waiting.WaitingNorm, "compute", noting)
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((2, 4, 8), (2, 8), (2, 8))]
    for index, source in enumerate(sources):
        stock = randomised(getattr(module, f"make{index}")(torch.nn.functional.silu)())
        model = apply_low_precision_norm(copy.deepcopy(stock), backend=name)
        for turn, flag in enumerate((index % 2, 1 - index % 2)):
            if turn:
                edit(("hooks", "code", "method", "children", None)[index % 5], stock, model)
            (ours, our_log), (expected, log) = (observed(each, inputs, flag) for each in (model, stock))
            print(source)  # shown if it fails
            assert_same(ours, expected, 1e-3)
            assert our_log == [
                pytest.approx(entry, 1e-3, 0.02) if isinstance(entry, float) else entry for entry in log
            ]
    assert fused >= (
        {"add"} if adds else {"sum", "gain", "shift", "activation"} if count > 20 else {"activation"}
    )
