"""Each way of writing what surrounds a norm, in anyone's `forward`, runs as one kernel."""

import copy
import importlib.util
import traceback

import pytest
import torch
from torch import nn

from helpers.models import DEVICE, autocast, randomised, step
from helpers.results import assert_same
from helpers.selection import long
from normsurgery import apply_low_precision_norm, audit, summary
from normsurgery.backends.on_triton.launch import recording
from normsurgery.tools.memory import live_bytes

BF16 = torch.bfloat16
MODULE = """
import torch
import torch as th
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import mish as squash

def modulate(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)

def nonlinearity(x):
    "Swish."
    return x * torch.sigmoid(x)

def checkpoint(function, inputs):
    return function(*inputs)

class Swish(nn.Module):
    def forward(self, x):
        return x * th.sigmoid(x)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.g, self.many = nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.ModuleList([nn.RMSNorm(8), nn.RMSNorm(8)])
        self.b, self.c, self.d, self.linear = nn.SiLU(), nn.ReLU(True), Swish(), nn.Linear(8, 8)
        self.layers, self.__private = nn.Sequential(nn.GroupNorm(2, 4), Swish(), nn.Linear(8, 8)), nn.GELU()

    def _inner(self, x):
        return self.b(self.a(x))

    def forward(self, x, s, t):
        {}
"""


@pytest.fixture
def build(tmp_path):
    def build(body):
        path = tmp_path / "block.py"
        path.write_text(MODULE.format(body.replace("\n", "\n        ")))
        found = importlib.util.spec_from_file_location("block", path)
        found.loader.exec_module(module := importlib.util.module_from_spec(found))
        stock = randomised(module.Block())
        return apply_low_precision_norm(copy.deepcopy(stock), backend="triton"), stock

    return build


def inputs(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in ((2, 4, 8), (2, 8), (2, 8))
    ]


def launched(model, *given):
    """What each forward kernel had fused into it."""
    with recording() as launches:
        model(*given)
    found = []
    for launch in launches:
        fields = launch.constants.fields
        parts = ["sum"] * ("residual_ptr" in launch.operands) + ["adaptive"] * (
            fields.modulates or fields.per_sample
        )
        found.append("+".join(parts + [fields.activation] * (fields.activation != "none")) or "plain")
    return " ".join(found)


WIDENED = "return (self.a(x.float()) * (1 + s[:, None]) + t[:, None]).type_as(x)"
THROUGH_CHILDREN = "h = nonlinearity(self.g(x))\nreturn self.layers(h)"
EVERY_STEP = "h = x + self.linear(x)\nreturn h + self.linear(self.b(modulate(self.a(h), t, s)))"
# Each is a body for `forward`, and what its kernels take over.
ACTIVATED = [
    ("return self.b(self.a(x))", "silu"),
    ("h = self.g(x)\ny = self.c(h)\nreturn y", "relu"),
    ("h = self.g(x)\nself.c(h)\nreturn h", "relu"),
    ("h = self.g(x)\nh.relu_()\nreturn h", "relu"),
    ("return self.__private(self.a(x))", "gelu"),
    ("return F.leaky_relu(self.g(x), negative_slope=0.2, inplace=True)", "leaky_relu"),
    ("return F.gelu(self.a(x), approximate='tanh')", "gelu_tanh"),
    ("return squash(self.a(x))", "mish"),
    ("h = self.g(x)\nreturn torch.sigmoid(h) * h", "silu"),
    ("h = self.g(x)\nh = nonlinearity(h)\nreturn self.linear(h)", "silu"),
    ("return self.d(self.g(x))", "silu"),
    ("return self.layers(x)", "silu"),
    ("return checkpoint(self._inner, (x,))", "silu"),
    ("for norm in self.many:\n    x = norm(x)\n    x = self.b(x)\nreturn x", "silu silu"),
    ("for i in range(2):\n    x = self.b(self.many[i](x))\nreturn x", "silu silu"),
    ("h = self.g(x)\nreturn h * torch.tanh(F.softplus(h))", "mish"),
]
MODULATED_OR_SUMMED = [
    ("return modulate(self.a(x), t, s)", "adaptive"),
    ("return t[:, None] + (s[:, None] + 1) * self.a(x)", "adaptive"),
    ("return self.a(x) * (1 + s)[:, None, :]", "adaptive"),
    (
        "h = self.a(x)\nk = self.many[0](x)\nh = modulate(h, s, t)\nk = modulate(k, t, s)\nreturn h * k",
        "adaptive adaptive",
    ),
    (
        "h = self.a(x)\nif self.training:\n    s, t = th.chunk(s.view(2, 2, 4), 2, 1)\nh = self.b(h)\nreturn h",
        "silu",
    ),
    (
        "first, rest = self.layers[0], self.layers[1:]\n"
        "h = first(x) * (1 + s[:, :4, None]) + t[:, :4, None]\nreturn rest(h)",
        "adaptive+silu",
    ),
    ("head, tail = self.layers[:-1], self.layers[-1]\nreturn tail(head(x))", "silu"),
    (WIDENED, "adaptive"),
    (
        "h = self.a(x).movedim(-1, 1) * (1 + s[..., None]) + t[..., None]\nreturn self.b(h.contiguous())",
        "adaptive+silu",
    ),
    ("return self.a(x + self.linear(x))", "sum"),
    ("h = x + self.linear(x)\nskip = h\nh = self.a(h)\nreturn skip + self.linear(h)", "sum"),
    (EVERY_STEP, "sum+adaptive+silu"),
]
FUSED = ACTIVATED + MODULATED_OR_SUMMED
NOT_FUSED = [
    "h = self.a(x)\nreturn self.b(h) + h",
    "h = self.a(x)\nk = h\nh = self.c(h)\nreturn k + h",
    "h = self.a(x)\nself.linear(x)\nreturn self.b(h)",
    "h = self.a(x)\nread = lambda: h\ny = self.b(h)\nreturn y + read()",
    "h = self.g(x)\nself.b(h)\nreturn h",
    "F = torch\nsquash = torch.tanh\nreturn squash(self.a(x))",
    "h = self.a(x)\nh = self.b(h)\nreturn locals()['h']",
    "h = x + self.linear(x)\ny = self.a(h)\nself.hidden = h\nreturn y",
    "return self.b(self.a(x) + x)",
    "return self.a(x) * x.tanh()",
    "h = self.g(x)\nreturn h * torch.tanh(F.relu(h))",
]


@pytest.mark.parametrize(("body", "expected"), [*FUSED, *((body, "plain") for body in NOT_FUSED)])
def test_what_is_fused(body, expected, build):
    model, stock = build(body)
    assert launched(model, *inputs()) == expected
    assert_same(step(model, *inputs()), step(stock, *inputs()))
    # The Sequential fuses its own norm, whether or not this `forward` calls it, and `_inner` is not called.
    fused = [entry for entry in summary(model) if entry.status == "fused" and "layers" not in entry.name]
    assert bool(fused or "layers" in body) == (expected != "plain")


@pytest.mark.parametrize("body", [row[0] for row in MODULATED_OR_SUMMED])
def test_the_dtype_and_strides_are_those_without_fusion(body, build):
    model, _ = build(body)
    apply_low_precision_norm(model)
    apart = apply_low_precision_norm(copy.deepcopy(model), fuse_activation=False)
    (x, s, t), narrow = inputs(), inputs(BF16)
    for given, dtype in (
        ([x, s, t], BF16),
        ([narrow[0], s, t], BF16),
        ([x, *narrow[1:]], BF16),
        (narrow, None),
    ):
        if dtype is None:
            model.bfloat16(), apart.bfloat16()
        found, expected = step(model, *given, dtype=dtype), step(apart, *given, dtype=dtype)
        assert (found[0].dtype, found[0].stride()) == (expected[0].dtype, expected[0].stride())
        assert_same(found, expected, 0.03)


@pytest.mark.both_stacks("Dynamo 2.7 traces less")
@pytest.mark.parametrize("body", [WIDENED, EVERY_STEP, THROUGH_CHILDREN, *long(*(row[0] for row in FUSED))])
def test_compiled_in_one_graph_and_exported_as_stock(body, build):
    torch.compiler.reset()
    model, stock = build(body)
    compiled = torch.compile(
        apply_low_precision_norm(model, backend="torch"), backend="aot_eager", fullgraph=True
    )
    assert_same(step(compiled, *inputs()), step(stock, *inputs()))
    exported = torch.export.export(model, tuple(inputs()), strict=False)
    assert "normsurgery" not in str(exported.graph) and "_norm" in str(exported.graph)
    assert_same([exported.module()(*inputs())], [stock(*inputs())])


def test_other_shapes_and_dtypes_fall_back(build):
    model, stock = build("return self.b(self.a(x) * (1 + s) + t)")
    x, s, t = inputs()
    for given, expected in (
        ((x, s[:, None], t[:, None]), "adaptive+silu"),
        ((x, x.cos(), t[:, None]), "plain"),
        ((x, s[:, None], x), "adaptive"),
        ((x, s[:, None, None], t[0]), "plain"),
        ((x, 0.5, 2), "plain"),
        ((x, s[:, None].double(), t[:, None]), "plain"),
    ):
        assert launched(model, *given) == expected
        assert_same(step(model, *given), step(stock, *given))


@pytest.mark.parametrize("gain", ["(1 + s)", "(s + 1.0)"])
def test_modulation_for_every_token_keeps_only_what_the_next_layer_does(gain, build):
    model, stock = build(f"return self.linear(self.a(x) * {gain} + t)")
    x = torch.randn(2, 64, 8, device=DEVICE, requires_grad=True)
    s, t, _ = torch.randn(2, 64, 3, 8, device=DEVICE, requires_grad=True).unbind(2)
    step(model, x, s, t)  # the first step keeps copies
    with recording() as launches:
        assert_same(step(model, x, s, t), step(stock, x, s, t))
    assert launches[0].operands["gate_ptr"] is s and launches[0].operands["shift_ptr"] is t
    y, alive = live_bytes(lambda: model(x, s, t))
    assert (
        alive - y.nbytes == x.nbytes + 2 * 4 * 2 * 64
    )  # the linear layer's input, and a mean and rstd for each row


def test_rounding_that_the_model_asks_for_is_kept(build):
    model, stock = build("return self.b(self.a(x).bfloat16().float())")
    assert_same([model(*inputs())], [stock(*inputs())], 1e-4)


def test_a_widened_input_is_read_in_16_bits(build):
    model, _ = build(WIDENED)
    x = inputs(BF16)[0]
    model(x, *inputs()[1:])  # the first call keeps a copy
    with recording() as launches:
        assert model(x, *inputs()[1:]).dtype == BF16
    assert launches[0].operands["x_ptr"] is x and launches[0].operands["y_ptr"].dtype == BF16


@pytest.mark.parametrize(("wrong", "line"), [(0, "h = self.a(x)"), (1, "h = h * (1 + s[:, None])")])
def test_a_traceback_has_the_users_line(wrong, line, build):
    model, _ = build("h = self.a(x)\nh = h * (1 + s[:, None])\nreturn self.b(h)")
    given = inputs()
    given[wrong] = given[wrong][..., :5]
    with pytest.raises((ValueError, RuntimeError)) as caught:
        model(*given)
    assert [(f.name, f.line) for f in traceback.extract_tb(caught.tb) if f.filename.endswith("block.py")] == [
        ("forward", line)
    ]


def test_without_source_nothing_is_fused_and_the_summary_says_so():
    names = {"__name__": "typed_in"}
    exec(MODULE.format("return self.b(self.a(x))"), names)
    model = apply_low_precision_norm(randomised(names["Block"]()), backend="triton")
    assert launched(model, *inputs()) == "plain"
    assert summary(model)["a"].status == "taken" and "source of Block.forward" in summary(model)["a"].reason


def test_the_summary_follows_hooks_and_settings(build):
    model, _ = build("h = self.a(x)\nif self.training:\n    h = modulate(h, t, s)\nreturn self.d(h)")
    assert summary(model)["a"].reason == "with scale, shift and silu"
    assert summary(model.eval())["a"].reason == "with silu"
    model.d.register_forward_hook(lambda *_: None)
    assert summary(model)["a"].status == "taken" and launched(model, *inputs()) == "plain"


def test_audit_covers_the_fused_forms(build, monkeypatch):
    _, stock = build(EVERY_STEP)

    def run():
        return audit(stock, lambda model: model(*inputs()).float().square().mean(), progress=False)

    assert run().exclude == []
    from normsurgery.surgery.fuse.waiting import WaitingNorm

    compute = WaitingNorm.compute  # a fault that only fusion has: the shift is dropped
    monkeypatch.setattr(WaitingNorm, "compute", lambda norm: setattr(norm, "shift", None) or compute(norm))
    assert run().exclude == ["a"]


def test_recompute_rebuilds_a_fused_output(build):
    model, _ = build(EVERY_STEP)
    recomputed = apply_low_precision_norm(copy.deepcopy(model), backend="triton", recompute_output=True)
    with recording() as launches, autocast(None):
        found = step(recomputed, *inputs())
    assert "row_apply" in [launch.name for launch in launches]
    assert all(map(torch.equal, found, step(model, *inputs())))


def test_a_sequential_fuses_rows_too(kernels):
    stock = randomised(nn.Sequential(nn.LayerNorm(8), nn.GELU()))
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
    assert launched(model, inputs()[0]) == "gelu"
    assert_same(step(model, inputs()[0]), step(stock, inputs()[0]))
