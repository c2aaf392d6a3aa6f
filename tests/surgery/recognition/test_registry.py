"""Other libraries' norm classes, and users' own."""

import copy
import pickle
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from helpers.launches import kernels_run
from helpers.models import DEVICE, autocast, randomised, step
from helpers.processes import ROOT, install, python
from helpers.results import assert_identical, assert_same
from normsurgery import (
    NormSpec,
    NormSurgeryWarning,
    apply_low_precision_norm,
    register_norm,
    restore_torch_norms,
    summary,
)
from normsurgery.surgery.recognition import registry
from normsurgery.tools.baselines import CudaNorms

ROWS, IMAGES = (
    (2, 5, 16),
    (2, 16, 3, 16),
)  # as wide as it has channels, so that the wrong axis raises no error


def transformers(model, name):
    return f"transformers.models.{model}.modeling_{model}", name


CLASSES = [
    (*transformers("llama", "LlamaRMSNorm"), {}, ROWS),
    (*transformers("mistral", "MistralRMSNorm"), {"eps": 0.1}, ROWS),
    (*transformers("qwen2", "Qwen2RMSNorm"), {}, ROWS),
    (*transformers("qwen3", "Qwen3RMSNorm"), {}, IMAGES),
    (*transformers("qwen3_next", "Qwen3NextRMSNorm"), {}, ROWS),
    (*transformers("phi3", "Phi3RMSNorm"), {}, ROWS),
    (*transformers("t5", "T5LayerNorm"), {}, ROWS),
    (*transformers("gemma", "GemmaRMSNorm"), {}, ROWS),
    (*transformers("gemma2", "Gemma2RMSNorm"), {}, ROWS),
    (*transformers("gemma3", "Gemma3RMSNorm"), {}, ROWS),
    (*transformers("gemma3n", "Gemma3nRMSNorm"), {}, ROWS),
    (*transformers("convnext", "ConvNextLayerNorm"), {}, IMAGES),
    (*transformers("convnext", "ConvNextLayerNorm"), {"data_format": "channels_first"}, IMAGES),
    ("timm.layers", "LayerNorm", {}, ROWS),
    ("timm.layers", "LayerNorm2d", {}, IMAGES),
    ("timm.layers", "GroupNorm", {"num_groups": 4}, IMAGES),
    ("timm.layers", "GroupNorm1", {}, IMAGES),
    ("timm.layers", "GroupNormAct", {"num_groups": 4}, IMAGES),
    ("timm.layers", "GroupNormAct", {"num_groups": 4, "act_layer": nn.Tanh}, IMAGES),
    ("timm.layers", "LayerNormAct2d", {}, IMAGES),
    ("timm.layers", "RmsNorm", {}, ROWS),
    ("diffusers.models.normalization", "RMSNorm", {"eps": 1e-6, "bias": True}, ROWS),
    ("diffusers.models.normalization", "RMSNorm", {"eps": 1e-6, "elementwise_affine": False}, ROWS),
]


@pytest.mark.parametrize(
    ("module", "name", "settings", "shape"), CLASSES, ids=[f"{c[1]}{c[2] or ''}" for c in CLASSES]
)
@pytest.mark.parametrize("name_of_backend", ["triton", "torch"])
def test_library_class(module, name, settings, shape, name_of_backend):
    cls = getattr(pytest.importorskip(module), name)
    stock = randomised(nn.Sequential(nn.Linear(16, 16), cls(16, **settings)))
    x, random_state = torch.randn(shape, device=DEVICE), torch.get_rng_state()
    model = pickle.loads(
        pickle.dumps(apply_low_precision_norm(copy.deepcopy(stock), backend=name_of_backend))
    )
    assert torch.equal(torch.get_rng_state(), random_state)
    with kernels_run() as launched:
        found, expected = step(model, x), step(stock, x)
    assert bool(launched) == (name_of_backend == "triton")
    assert_same(found, expected)
    # Against stock in bf16, since rounding the input flips some of a ReLU's mask in both alike.
    with CudaNorms():
        found, expected = (
            [t.float() for t in step(each, x, dtype=torch.bfloat16)] for each in (model, stock)
        )
    assert_same(found, expected, 0.06)
    assert isinstance(model[1], cls) and f"backend={name_of_backend!r}" in repr(model)
    assert repr(apply_low_precision_norm(model)) == repr(stock)
    assert type(restore_torch_norms(model)[1]) is cls and vars(model[1]).keys() == vars(stock[1]).keys()


def test_group_norm_act_fuses_unless_something_stands_between():
    layers = pytest.importorskip("timm.layers")
    dropped = layers.GroupNormAct(8, 2, drop_layer=lambda: nn.Dropout(0.5))
    model = apply_low_precision_norm(nn.Sequential(layers.GroupNormAct(8, 2, act_layer="silu"), dropped))
    assert [(e.status, e.reason[:9]) for e in summary(model)] == [
        ("fused", "with silu"),
        ("taken", "not fused"),
    ]
    assert 0.6 < (model(torch.randn(50, 8, 4, 4)) == 0).float().mean() < 0.9


def test_diffusers_adaptive_layers_and_fp32_layer_norm(backend):
    layers = pytest.importorskip("diffusers.models.normalization")
    stock = randomised(
        nn.ModuleList(
            [
                layers.AdaLayerNormContinuous(16, 4, norm_type="rms_norm"),
                layers.AdaLayerNormZeroSingle(16),
                layers.FP32LayerNorm(16),
            ]
        )
    )
    model, x = (
        apply_low_precision_norm(copy.deepcopy(stock), backend=backend),
        torch.randn(ROWS, device=DEVICE),
    )
    assert [(e.name, e.status) for e in summary(model)] == [
        ("0.norm", "fused"),
        ("1.norm", "fused"),
        ("2", "taken"),
    ]
    for index, condition in enumerate((x[:, 0, :4], x[:, 0])):
        assert_same(step(model[index], x, condition), step(stock[index], x, condition))


def test_mixed_dtypes_outside_autocast_follow_the_classs_own_rule(kernels):
    stock = randomised(pytest.importorskip("transformers.models.t5.modeling_t5").T5LayerNorm(16)).half()
    x = torch.randn(ROWS, device=DEVICE)
    y = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")(x)
    assert y.dtype == stock(x).dtype == torch.float16
    assert_same([y], [stock(x)], 1e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 16)}),
        ("test_efficientnet_gn", {}),
        ("poolformerv2_s12", {}),
        ("test_vit", {"norm_layer": "rmsnorm", "img_size": 32}),
        ("test_vit", {"img_size": 32}),
    ],
)
def test_timm_model(name, settings):
    stock = randomised(pytest.importorskip("timm").create_model(name, num_classes=4, **settings)).eval()
    model, x = apply_low_precision_norm(copy.deepcopy(stock)), torch.randn(2, 3, 32, 32, device=DEVICE)
    assert len(summary(model)) and not summary(model).counts["skipped"]
    assert_same(step(model, x), step(stock, x), 2e-4)


class MyNorm(nn.Module):
    """An RMSNorm, unless it has a `quirk`."""

    def __init__(self, quirk=None):
        super().__init__()
        self.scale, self.quirk = nn.Parameter(torch.ones(16)), quirk

    def forward(self, x, gate=1):
        if self.quirk == "clamps":
            x = x.clamp(-100, 100)
        square = x.square().mean(-1, keepdim=True)
        if self.quirk == "detached":
            square = square.detach()
        y = x / (square.sqrt() + 1e-6) if self.quirk == "eps outside" else x * (square + 1e-6).rsqrt()
        if self.quirk == "dropout":
            y = nn.functional.dropout(y, 0.1, self.training)
        if self.quirk == "fp32":
            y = y.float()
        return y * (self.scale.abs() if self.quirk == "abs" else self.scale) * gate


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_norm(MyNorm, lambda module: NormSpec("rmsnorm", 1e-6, module.scale))


def test_a_registered_class(registered, backend):
    stock, x = randomised(MyNorm()), torch.randn(ROWS, device=DEVICE)
    with torch.inference_mode(), autocast():
        model = apply_low_precision_norm(copy.copy(stock), backend=backend)
    assert_same(step(model, x), step(stock, x))
    assert_same([model(x=x)], [stock(x)])
    assert_identical(
        [model(x, 3)], [stock(x, 3)]
    )  # a call that the probe never saw runs the class's own code


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("detached", "gradients"),
        ("eps outside", "output"),
        ("dropout", "uses dropout"),
        ("abs", "output"),
        ("clamps", "output"),
    ],
)
def test_the_probe_refuses_a_class_that_computes_something_else(registered, quirk, reason):
    model, calls = nn.Sequential(MyNorm(quirk), MyNorm()).eval().to("meta"), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    random_state = torch.get_rng_state()
    first, second = summary(apply_low_precision_norm(model))
    assert (first.status, second.status) == ("skipped", "taken") and reason in first.reason
    assert torch.equal(torch.get_rng_state(), random_state) and not calls and not model[0].training


def test_a_permuted_layout_is_kept(registered, backend):
    stock, x = randomised(MyNorm()), torch.randn(ROWS, device=DEVICE).transpose(0, 1)
    found, expected = step(apply_low_precision_norm(copy.deepcopy(stock), backend=backend), x), step(stock, x)
    assert found[0].stride() == expected[0].stride() == x.stride()
    assert_same(found, expected)


def test_a_familiar_name_is_not_proof():
    gemma = pytest.importorskip("transformers.models.gemma.modeling_gemma").GemmaRMSNorm
    changed = type("GemmaRMSNorm", (gemma,), {"_norm": lambda self, x: x / x.abs().amax(-1, keepdim=True)})
    with pytest.warns(NormSurgeryWarning, match="uses abs"):
        apply_low_precision_norm(changed(16))


class Counting(MyNorm):
    """Surgery cannot prove it, but its author may vouch for it."""

    def forward(self, x):
        self.last_shape = x.shape
        return super().forward(x)


def test_a_pickle_opens_where_its_class_is_not_registered(registered):
    register_norm(Counting, lambda module: NormSpec("rmsnorm", 1e-6, module.scale))
    stock, x = randomised(Counting()), torch.randn(ROWS, device=DEVICE)
    stored = pickle.dumps(apply_low_precision_norm(copy.deepcopy(stock)))
    registry._registered.clear()
    with pytest.warns(NormSurgeryWarning, match="register_norm"):
        assert_identical([pickle.loads(stored)(x)], [stock(x)])


def test_bad_registrations(registered):
    with pytest.raises(TypeError, match="subclass of torch"):
        register_norm(MyNorm(), print)
    register_norm(MyNorm, lambda module: NormSpec("rms_norm", 1e-6, module.scale))
    with pytest.warns(NormSurgeryWarning, match="Did you mean 'rmsnorm'"):
        apply_low_precision_norm(MyNorm())


def placeholder(norm):
    """As ZeRO-3 keeps it: empty, and gathered for each call."""
    whole = norm.scale.data
    norm.scale.data = whole[:0]
    norm.register_forward_pre_hook(lambda module, args: setattr(module.scale, "data", whole))
    return norm


@pytest.mark.parametrize(
    "change", [placeholder, lambda norm: norm.to(torch.float8_e4m3fn), lambda norm: norm.to("meta")]
)
def test_the_probe_does_not_need_the_weights(registered, change):
    model = apply_low_precision_norm(nn.Sequential(change(MyNorm()), change(MyNorm("abs"))))
    assert [entry.status for entry in summary(model)] == ["taken", "skipped"]


def test_a_placeholder_runs_on_the_kernels(registered, backend):
    stock, x = randomised(MyNorm()), torch.randn(ROWS, device=DEVICE)
    assert_same(
        step(apply_low_precision_norm(placeholder(copy.deepcopy(stock)), backend=backend), x), step(stock, x)
    )


def test_the_summary_says_when_dtypes_make_an_adapter_fall_back():
    norm = pytest.importorskip("transformers.models.gemma.modeling_gemma").GemmaRMSNorm(16)
    model = apply_low_precision_norm(randomised(nn.Sequential(nn.Linear(16, 16), norm)), backend="triton")
    for linear, weight, note in (
        (torch.float32, torch.float32, ""),
        (torch.bfloat16, torch.float32, ""),
        (
            torch.bfloat16,
            torch.float8_e4m3fn,
            "falls back to its own forward while its weight is float8_e4m3fn",
        ),
    ):
        model[0].to(linear), norm.to(weight)
        with kernels_run() as launched, autocast(torch.bfloat16 if "float8" in note else None):
            model(torch.randn(ROWS, device=DEVICE, dtype=linear))
        assert summary(model)[0].reason.partition("; ")[2].partition(",")[0] == note and bool(launched) == (
            not note
        )


def test_a_layer_that_is_only_named_like_a_norm_is_not_listed():
    layers = pytest.importorskip("diffusers.models.normalization")
    report = summary(nn.ModuleList([layers.AdaLayerNormSingle(16), layers.AdaGroupNorm(4, 8, 2)]))
    assert [entry.type for entry in report] == ["AdaGroupNorm"]


@pytest.mark.network
def test_llm_foundrys_norms(tmp_path, monkeypatch, kernels):
    install(tmp_path, "llm-foundry==0.22.0")
    # Only its norms are loaded: the rest of the package needs its own stack.
    registry = SimpleNamespace(register=lambda **_: None, register_class=lambda name: lambda cls: cls)
    monkeypatch.setitem(sys.modules, "llmfoundry.layers_registry", SimpleNamespace(norms=registry))
    foundry = runpy.run_path(
        tmp_path / "llmfoundry/models/layers/norm.py", run_name="llmfoundry.models.layers.norm"
    )
    for name in ("LPLayerNorm", "LPRMSNorm"):
        stock, x = randomised(foundry[name](16)), torch.randn(ROWS, device=DEVICE)
        model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
        assert_same(step(model, x), step(stock, x))
        found = step(model, x, dtype=torch.bfloat16)
        assert found[0].dtype == step(stock, x, dtype=torch.bfloat16)[0].dtype
        assert_same(found, step(stock, x), 0.01)
    assert kernels.count("row_forward") == 4


ZERO_3 = """
import deepspeed, torch
from transformers import LlamaConfig, LlamaForCausalLM
from normsurgery import apply_low_precision_norm, summary
from helpers.launches import kernels_run
deepspeed.ops.__compatible_ops__.clear()  # or it spends minutes building collectives that one rank does not need
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
settings = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
config = LlamaConfig(
    vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
)
losses, tokens = [], torch.arange(6)[None]
for enabled in (False, True):
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=settings, dtype=torch.float32):
        model = LlamaForCausalLM(config)
    assert model.model.norm.weight.numel() == 0
    report = summary(apply_low_precision_norm(model, enabled=enabled, backend="triton", recompute_output=True))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    with kernels_run() as launched:
        for _ in range(3):
            losses.append(engine(tokens, labels=tokens).loss)
            engine.backward(losses[-1])
            engine.step()
torch.testing.assert_close(losses[:3], losses[3:], rtol=1e-4, atol=0)
print(dict(report.counts), launched.count("row_backward"))
"""


@pytest.mark.long
@pytest.mark.network
def test_deepspeeds_zero_3(tmp_path):
    pytest.importorskip("transformers")
    install(tmp_path, "deepspeed==0.20.3", "einops", "hjson", "msgpack", "ninja", "py-cpuinfo")
    settings = {
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    settings |= {"LOCAL_RANK": "0", "PYTHONPATH": f"{tmp_path}:{ROOT / 'src'}:{ROOT / 'tests'}"}
    assert "{'taken': 3, 'fused': 2} 15" in python("-c", ZERO_3, **settings)
