"""A norm is known by what it computes, and an impostor is left alone with a reason."""

import contextlib
import copy
import cProfile
import inspect
import os
import pickle
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from helpers.launches import kernels_run
from helpers.models import DEVICE, autocast, randomised, step
from helpers.norm_classes import IMAGES, LOG, ROWS, TOTAL, VARIABLE, globals_of, module_of, swapped
from helpers.results import assert_same
from normsurgery import NormSurgeryWarning, apply_low_precision_norm, audit, summary
from normsurgery.surgery.recognition import guessing, operators
from normsurgery.tools.memory import TorchLaunches, live_bytes

NORMS = {
    "Llama's": ("return self.w * rms(x.float(), self.eps).to(x.dtype)", "rmsnorm", ROWS),
    "Gemma's": ("return (rms(x.float()) * (1 + self.w.float())).type_as(x)", "rmsnorm", ROWS),
    "Wan's": (
        "return F.normalize(x, dim=1) * 4 * self.w[:, None, None] + self.b[:, None, None]",
        "rmsnorm",
        IMAGES,
    ),
    "a factor": ("return 0.3 * self.w * rms(x) + self.b", "rmsnorm", ROWS),
    "no weight": ("return x / (x.pow(2).mean(1, keepdim=True) + 1e-8).sqrt()", "rmsnorm", IMAGES),
    "unit length": ("return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-5) * self.w", "rmsnorm", ROWS),
    "by hand": (
        "var, mean = torch.var_mean(x, -1, correction=0, keepdim=True)\n"
        "return (x - mean) / (var + self.eps).sqrt() * self.b + self.w",
        "layernorm",
        ROWS,
    ),
    "functional": ("return F.layer_norm(x, self.w.shape, self.w, None, 1e-5)", "layernorm", ROWS),
    "groups by hand": (
        "n, c, h, w = x.shape\nx = x.view(n, self.groups, -1)\nx = x - x.mean(-1, keepdim=True)\n"
        "return rms(x, self.eps).view(n, c, h, w) * self.w.view(1, -1, 1, 1)",
        "groupnorm",
        IMAGES,
    ),
    "groups of a row": (
        "return rms(x.unflatten(-1, (self.groups, -1))).flatten(-2) * self.w",
        "rmsnorm",
        ROWS,
    ),
}


@pytest.mark.both_stacks("each torch names its functions in its own way")
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_any_name_is_taken(name):
    body, kind, shape = NORMS[name]
    stock, x = module_of(body, name="Thing"), torch.randn(shape, device=DEVICE, requires_grad=True)
    model = swapped(stock)
    assert summary(model)[0][2:4] == (kind, "taken")
    with kernels_run() as launched:
        for spread in (1, 0.01):
            assert_same(step(model, x * spread), step(stock, x * spread))
    assert launched
    with autocast():
        assert model(x).dtype == stock(x).dtype and model(x.bfloat16()).dtype == stock(x.bfloat16()).dtype
        assert apply_low_precision_norm(model, output_dtype="autocast")(x).dtype == torch.bfloat16


def test_a_clip_that_lies_frame_by_frame_is_read_in_place_and_keeps_its_layout(kernels):
    stock = nn.Sequential(module_of("return F.normalize(x, dim=1) * self.w.view(-1, 1, 1, 1)"), nn.SiLU())
    model, x = swapped(stock), torch.randn(2, 3, 16, 4, 5, device=DEVICE, requires_grad=True).transpose(1, 2)
    assert_same(step(model, x), step(stock, x))
    with TorchLaunches() as launched:
        y = model(x)
    assert y.stride() == stock(x).stride() == x.stride() and not {"clone.default", "silu.default"} & {
        *launched.names
    }


GATED = {
    "after": "return self.w * rms(x) * F.silu(gate)",
    "a sigmoid": "return F.layer_norm(x, [16], self.w, self.b) * gate.sigmoid()",
    "first, in groups": (
        "x = x if gate is None else x * F.silu(gate)\n"
        "return self.w * rms(x.view(*x.shape[:-1], self.groups, -1), self.eps).view(x.shape)"
    ),
}


@pytest.mark.parametrize("name", GATED)
def test_a_gated_norm_is_taken_with_its_second_argument(name):
    stock = module_of(GATED[name], "x, gate=None")
    model, (x, gate) = swapped(stock), torch.randn(2, 5, 32, device=DEVICE, requires_grad=True).chunk(2, -1)
    assert summary(model)[0].fused_with == ("gate",)
    with kernels_run() as launched:
        assert_same(step(model, x, gate), step(stock, x, gate))
        assert_same([model(x, gate=gate)], [stock(x, gate)])
        if "None" in GATED[name]:
            assert_same([model(x)], [stock(x)])
        # A gate that is broadcast goes to the class's own code.
        assert torch.equal(model(x, gate[:1]), stock(x, gate[:1]))
    assert launched.count("row_forward") == 2 + ("None" in GATED[name])
    report = audit(stock, lambda norm: norm(x, gate).float().square().mean(), progress=False)
    assert not report.not_audited and 0 < report.norms[0].output_error < 0.01


IMPOSTORS = {
    "clamps": ("return rms(x).clamp(-50, 50) * self.w", "uses clamp"),
    "clamps in fp16": ("return rms(x.clamp(-6e4, 6e4) if x.dtype == torch.float16 else x)", "uses clamp"),
    "saturates": (
        "return rms(x) * self.w / (1 + 1e-18 * x.square().mean(-1, keepdim=True))",
        "output differs",
    ),
    "looks at values": ("return rms(x) * (2 if x.abs().max() > 1e20 else 1)", "uses abs"),
    "drops out": ("return F.dropout(rms(x), 1e-9, self.training)", "uses dropout"),
    "draws from torch": ("return rms(x) + 1e-12 * torch.randn_like(x)", "calls torch.randn_like"),
    "draws from Python": ("return rms(x) * (random.random() < 2)", "random"),
    "keeps statistics": (
        "self.b.data.add_(x.detach().mean() * 1e-9)\nreturn rms(x) * self.w + self.b",
        "in place",
    ),
    "counts": ("self.groups += 1\nreturn rms(x)", "side effect"),
    "keeps a history": ("self.history.append(x.shape)\nreturn rms(x)", "side effect on self.history"),
    "logs": ("LOG.append(1)\nreturn rms(x)", "side effect on LOG"),
    "prints": ("print(x.shape)\nreturn rms(x)", "print"),
    "changes its input": ("return rms(x.mul_(2))", "in place"),
    "in training": ("return rms(x) * (1.001 if self.training else 1)", "output differs"),
    "without gradients": ("return rms(x) * (1 if torch.is_grad_enabled() else 2)", "is_grad_enabled"),
    "another eps in 16 bits": ("return rms(x, 1e-6 if x.dtype == torch.float32 else 1e-3)", "16 bits"),
    "at a length": ("return rms(x) * (2 if x.shape[0] == 77 else 1)", "size of its input"),
    "beyond a length": ("return rms(x) * max(1, math.log(x.size(0) + 1, 8192))", "size of its input"),
    "adds to a global": ("TOTAL.add_(x.detach().mean())\nreturn rms(x)", "reads TOTAL"),
    "writes a file": ("torch.save(x, 'probe.pt')\nreturn rms(x)", "calls torch.save"),
    "squeezes": ("return (rms(x) * self.w).squeeze()", "drops a dimension"),
    "groups of a fixed width": ("return F.group_norm(x, x.shape[1] // self.groups)", "size of its input"),
    "truncates": ("return rms(x)[:4096]", "uses getitem"),
    "on a GPU": ("return rms(x) * (2 if x.is_cuda else 1)", "uses is_cuda"),
    "on several ranks": ("return rms(x) * (2 if torch.distributed.is_initialized() else 1)", "distributed"),
    "stops gradients": (
        "return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt().detach()",
        "uses detach",
    ),
    "eps outside": ("return x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-5)", "output differs"),
    "unbiased": (
        "return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()",
        "differs",
    ),
}


@pytest.mark.both_stacks("each torch names its functions in its own way")
@pytest.mark.parametrize("name", IMPOSTORS)
def test_an_impostor_is_left_alone_with_a_reason(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    body, reason = IMPOSTORS[name]
    impostor = module_of(body)
    before, states = copy.deepcopy(impostor.state_dict()), (torch.get_rng_state().tolist(), random.getstate())
    model = apply_low_precision_norm(nn.Sequential(nn.LayerNorm(16), impostor))
    assert summary(model)[1].status == "skipped" and reason in summary(model)[1].reason
    assert (impostor.groups, impostor.history, LOG, capsys.readouterr().out) == (4, [], [], "")
    assert not TOTAL and not list(tmp_path.iterdir())
    assert states == (torch.get_rng_state().tolist(), random.getstate())
    torch.testing.assert_close(impostor.state_dict(), before, rtol=0, atol=0)


TWISTS = [
    *("{}", "{} * 0.5", "{} * self.w", "{} + self.b", "{}.float()", "{} * (1 + self.w)", "{}.contiguous()"),
    *(
        "{}.clamp(max=30)",
        "({} * 1e-4).tanh() * 1e4",
        "({} + 1e-7 * x)",
        "{}.half().float()",
        "({} + 1e-9 * x.pow(3))",
    ),
    *(
        "({} * (1 + 1e-3 * self.training))",
        "({} * (1 + (x.shape[1] > 100)))",
        "({} * (1 + 1e-9 * x.numel()))",
    ),
    *("({} * GAIN)", "({} * config.gain)", "({} * SETTINGS['gain'])", "({} * VARIABLE.get())"),
    *("({} * float(os.environ.get('NORM_GAIN', 1)))", "({} * getattr(self, 'gain', 1))"),
    *("({} * x.shape[-1] ** -0.5)", "({} * (1 + (x.size(-1) > 16)))", "({} / x.shape[0])"),
    *("F.normalize({}, dim=-1)", "({} / x.std(-1, keepdim=True) * x.std(-1, correction=0, keepdim=True))"),
    *("({} - {}.mean(-1, keepdim=True))", "({} - 1e-3 * x.mean())", "torch.where(x > 1e4, x, {})"),
]
twists = st.lists(st.sampled_from(TWISTS), max_size=2)


@contextlib.contextmanager
def another_gain(*modules):
    """In every place where a twist looks for one."""
    names, token = globals_of(modules[0]), VARIABLE.set(1.5)
    names["GAIN"] = names["SETTINGS"]["gain"] = names["config"].gain = 1.5
    for module in modules:
        module.gain = 1.5
    with mock.patch.dict(os.environ, NORM_GAIN="1.5"):
        yield
    VARIABLE.reset(token)


@pytest.mark.filterwarnings("ignore:.*runs its own forward")
@settings(max_examples=80)
@given(twists, twists)
def test_whatever_is_taken_computes_the_same_for_any_input(before, after):
    expression = "x"
    for twist in [*before, "rms({})", *after]:
        expression = twist.replace("{}", f"({expression})")
    stock = module_of(f"return {expression}")
    model = apply_low_precision_norm(nn.Sequential(copy.deepcopy(stock), nn.LayerNorm(16)))[0]
    if type(model) is type(stock):
        assert before or after
        return

    def compare(training, length, spread, width=16):
        x = torch.randn(2, length, width, device=DEVICE) * spread
        assert_same([model.train(training)(x)], [stock.train(training)(x)], 1e-4)

    for training, length, spread in ((True, 3, 1), (False, 300, 1), (True, 3, 1e5), (False, 3, 1e-3)):
        compare(training, length, spread)
    with another_gain(stock, model):
        compare(True, 3, 1)
    if "self.w" not in expression and "self.b" not in expression:
        compare(True, 3, 1, width=400)


def test_later_changes_are_honoured():
    stock = module_of(
        "y = self.w * rms(x, self.eps) * self.groups\nreturn y if self.bias is None else y + self.bias"
    )
    stock.register_parameter("bias", None)
    model, x = swapped(stock), torch.randn(ROWS, device=DEVICE)

    def is_ours_after(name, value):
        for each in (model, stock):
            setattr(each, name, value)
        with kernels_run() as launched:
            assert_same([model(x)], [stock(x)])
        assert (summary(model)[0].status == "taken") == bool(launched)
        return bool(launched)

    assert is_ours_after("eps", 0.7) and is_ours_after("w", nn.Parameter(x[0, 0].clone()))
    assert not is_ours_after("groups", 2) and is_ours_after("groups", 4)
    assert not is_ours_after("bias", nn.Parameter(x[0, 1].clone())) and is_ours_after("bias", None)
    type(stock).forward = lambda self, x: x + 1
    assert not is_ours_after("eps", 0.1)


def test_a_list_that_is_edited_in_place_is_noticed():
    model = module_of("return x * (x.square().mean(self.dims, keepdim=True) + 1e-6).rsqrt()")
    model.dims, x = [-1], torch.randn(ROWS, device=DEVICE)
    apply_low_precision_norm(model).dims.append(-2)
    assert_same([model(x)], [functional.rms_norm(x, ROWS[1:], eps=1e-6)])


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("return (rms(x.reshape(*x.shape[:-1], -1, 16)) * self.w).reshape(x.shape)", (2, 3, 32)),
        ("return rms(x) * self.w", (2, 3, 1)),
    ],
)
def test_an_input_of_another_width_goes_to_the_classs_own_code(body, shape):
    stock, x = module_of(body), torch.randn(shape, device=DEVICE)
    assert torch.equal(swapped(stock)(x), stock(x))


@pytest.mark.parametrize(
    ("body", "wide"),
    [
        ("return F.layer_norm(x.to(self.w.dtype), [16], self.w)", ""),
        ("return self.w * F.layer_norm(x.float(), [16]).to(x.dtype)", ""),
        ("return rms(x) * self.w + self.b", "b"),
        ("return rms(x) * self.w * F.silu(gate)", "gate"),
    ],
)
def test_outside_autocast_any_mix_of_dtypes_gives_stocks(body, wide):
    stock = module_of(body, "x, gate" if wide == "gate" else "x").bfloat16()
    stock.b.data = stock.b.data.float() if wide == "b" else stock.b.data
    x = torch.randn(ROWS, device=DEVICE).bfloat16()
    given = [x, x.float()] if wide == "gate" else [x]
    assert swapped(stock)(*given).dtype == stock(*given).dtype


@pytest.mark.parametrize(
    ("name", "value"),
    [("num_groups", None), ("normalized_shape", (None, 2)), ("w", nn.UninitializedParameter())],
    ids=["no groups", "no shape", "lazy"],
)
def test_an_odd_module_that_is_no_norm_stops_nothing(name, value):
    odd = module_of("return (x * self.w).sum(-1)", name="Pool")
    setattr(odd, name, value)
    model = apply_low_precision_norm(nn.Sequential(nn.LazyLinear(16), nn.LayerNorm(16), odd))
    assert summary(model).counts == {"taken": 1}


def test_equal_modules_are_run_once_and_never_the_live_ones(monkeypatch):
    first, searches, search = module_of("return self.w * rms(x)"), [], guessing.guess
    monkeypatch.setattr(guessing, "guess", lambda *given: searches.append(1) or search(*given))
    model = nn.Sequential(*(copy.deepcopy(first) for _ in range(30)))
    for index, norm in enumerate(model):
        norm.layer_index = index
        norm.register_forward_pre_hook(lambda *_: pytest.fail("a live module ran"))
    with cProfile.Profile():
        assert summary(apply_low_precision_norm(model)).counts == {"taken": 30}
    assert len(searches) == 1


def test_a_large_module_is_never_run():
    module = module_of("return self.w * rms(x)", name="BigRMSNorm")
    module.table = nn.Parameter(torch.empty(1024, 1024))
    with pytest.warns(NormSurgeryWarning, match="register_norm"):
        apply_low_precision_norm(module)


class PositionScale(nn.Module):
    """It is no norm, and an input as wide as its setting broadcasts to the square of that."""

    longest = 1024

    def forward(self, x, positions):
        return x * (positions / self.longest).sqrt()[..., None, None]


def test_a_module_that_broadcasts_makes_no_large_tensor():
    model = nn.Sequential(PositionScale(), nn.LayerNorm(4))
    # The watch asks for the storage of each result.
    with mock.patch.object(operators, "_storage_of", wraps=operators._storage_of) as address:
        assert [norm.status for norm in summary(apply_low_precision_norm(model))] == ["taken"]
    assert 1024 < max(call.args[0].numel() for call in address.call_args_list) <= operators.LARGEST_TENSOR


def pasted(module, name):
    """The class as it would be in a user's own file."""
    library = pytest.importorskip(module)
    names = {**vars(library), "__name__": "model"}
    source = inspect.getsource(getattr(library, name))
    exec(source[source.index("class ") :].replace(name, "Mine"), names)
    return names["Mine"]


def from_transformers(model, name):
    return pasted(f"transformers.models.{model}.modeling_{model}", name)


@pytest.mark.parametrize(
    ("model", "name", "settings"),
    [("qwen3_next", "Qwen3NextRMSNormGated", {}), ("zamba2", "Zamba2RMSNormGated", {"group_size": 64})],
)
def test_a_gated_rms_norm_keeps_its_two_inputs_and_nothing_else(model, name, settings, kernels):
    norm = swapped(randomised(from_transformers(model, name)(128, **settings)))
    leaves = [torch.randn(64, 128, device=DEVICE, requires_grad=True) for _ in range(2)]
    with autocast():
        y, alive = live_bytes(lambda: norm(*(leaf.bfloat16() for leaf in leaves)))
    assert 4 <= (alive - y.nbytes) / y.numel() <= 4.1


def test_a_function_mode_of_the_callers_does_not_see_the_probe():
    norm = module_of("return torch.rms_norm(x, [16], self.w, self.eps)")
    with operators.OperatorChecker(has_gate=False, is_strict=False) as seen:
        apply_low_precision_norm(norm)
    assert summary(norm)[0].status == "taken" and "rms_norm" not in seen.operators


def test_a_bare_except_does_not_hide_a_side_effect():
    norm = module_of("try: LOG.append(1)\nexcept: pass\nreturn torch.rms_norm(x, [16], self.w, self.eps)")
    with pytest.warns(NormSurgeryWarning, match="side effect"):
        assert summary(apply_low_precision_norm(norm))[0].status == "skipped"


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_class_that_builds_its_activation_is_taken_after_torch_compile_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    norm = from_transformers("qwen3_next", "Qwen3NextRMSNormGated")(16)
    assert summary(apply_low_precision_norm(norm))[0].fused_with == ("gate",)


def test_a_norm_for_each_head(kernels):
    stock = randomised(from_transformers("cohere", "CohereLayerNorm")((4, 16)))
    nn.init.normal_(stock.weight)
    for shape in ((2, 5, 4, 16), (2, 5, 1, 16)):
        x = torch.randn(shape, device=DEVICE)
        assert_same(step(swapped(stock), x), step(stock, x))
    assert kernels.count("row_forward") == 1


def test_wans_vae_with_a_norm_class_of_its_own(monkeypatch):
    def kept():
        model = wan.AutoencoderKLWan(base_dim=8, z_dim=4, dim_mult=[1, 2], temperal_downsample=[False]).to(
            DEVICE
        )
        apply_low_precision_norm(model, save_format="int8", recompute_output=True)
        with autocast():
            return live_bytes(lambda: model(torch.randn(1, 3, 1, 16, 16, device=DEVICE)).sample)[1], summary(
                model
            ).counts

    wan = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")
    of_diffusers = kept()
    monkeypatch.setattr(wan, "WanRMS_norm", pasted(wan.__name__, "WanRMS_norm"))
    assert kept() == of_diffusers and of_diffusers[1]["fused"] and not of_diffusers[1]["skipped"]


@pytest.mark.slow
def test_a_hybrid_language_model_trains_with_stocks_losses(kernels):
    transformers = pytest.importorskip("transformers")
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 32) | {"num_hidden_layers": 2}
    heads = dict.fromkeys(
        ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"), 2
    )
    widths = dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16)
    layers = ["linear_attention", "full_attention"]
    config = transformers.Qwen3NextConfig(
        layer_types=layers, mlp_only_layers=[0, 1], **sizes, **heads, **widths
    )
    stock, tokens = transformers.Qwen3NextForCausalLM(config).to(DEVICE), torch.arange(8, device=DEVICE)[None]
    model, losses = pickle.loads(pickle.dumps(swapped(stock, recompute_output=True))), []
    for each in (model, stock):
        optimizer = torch.optim.AdamW(each.parameters(), 0.01)
        for _ in range(3):
            losses.append(each(tokens, labels=tokens, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert ("gate",) in [entry.fused_with for entry in summary(model)] and not summary(model).counts[
        "skipped"
    ]
    torch.testing.assert_close(losses[:3], losses[3:], rtol=1e-3, atol=0)
    assert losses[2] < losses[0] and kernels.count("row_backward") == 3 * len(summary(model))
