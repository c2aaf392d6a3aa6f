"""Classes that are taken without registration, and what `register_norm` can describe."""

import copy
import pickle

import pytest
import torch
from torch import nn

from helpers.launches import fused_in_kernels, kernels_run
from helpers.models import DEVICE, autocast, randomised, step
from helpers.results import assert_same
from normsurgery import NormSpec, apply_low_precision_norm, register_norm, summary
from normsurgery.surgery.recognition import registry

BF16, FP32 = torch.bfloat16, torch.float32


class Widening(nn.GroupNorm):
    """As in latent- and guided-diffusion."""

    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class StaysWide(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float())


class Transposing(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, -1)).transpose(1, -1).contiguous()


def library(module, name, *args, **kwargs):
    return lambda: getattr(pytest.importorskip(module), name)(*args, **kwargs)


def vae(model, name, *args, **kwargs):
    return library(f"diffusers.models.autoencoders.autoencoder_kl_{model}", name, *args, **kwargs)


def with_random_weights(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter, 0.5, 0.5)
    return norm.to(DEVICE)


IMAGES, VIDEO = (2, 8, 3, 8), (2, 8, 2, 3, 8)
LAYER_NORM_2D = library("torchvision.models.convnext", "LayerNorm2d", 8)
FP32_LAYER_NORM = library("diffusers.models.normalization", "FP32LayerNorm", 8)
WAN = vae("wan", "WanRMS_norm", 8, images=False)
CLASSES = {
    "GroupNorm32": (lambda: Widening(2, 8), IMAGES),
    "stays wide": (lambda: StaysWide(8), IMAGES),
    "transposing": (lambda: Transposing(8), VIDEO),
    "LayerNorm2d": (LAYER_NORM_2D, IMAGES),
    "FP32LayerNorm": (FP32_LAYER_NORM, IMAGES),
    "Wan": (WAN, VIDEO),
    "Wan, images": (vae("wan", "WanRMS_norm", 8, bias=True), IMAGES),
    "Wan, rows": (vae("wan", "WanRMS_norm", 8, channel_first=False), IMAGES),
    "Qwen-Image": (vae("qwenimage", "QwenImageRMS_norm", 8, images=False), VIDEO),
    "HunyuanVideo 1.5": (vae("hunyuanvideo15", "HunyuanVideo15RMS_norm", 8, images=False), VIDEO),
    "LTX-2": (vae("ltx2", "PerChannelRMSNorm"), VIDEO),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(8, affine=True), (2, 8, 5)),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(8), IMAGES),
    "InstanceNorm3d": (lambda: nn.InstanceNorm3d(8, affine=True), VIDEO),
}


def results(norm, x):
    y = norm(x.requires_grad_())
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *norm.parameters()])]


@pytest.mark.parametrize("name", CLASSES)
def test_taken_without_registration(name, backend):
    build, shape = CLASSES[name]
    stock, x = with_random_weights(build()), torch.randn(shape, device=DEVICE)
    norm = pickle.loads(
        pickle.dumps(apply_low_precision_norm(copy.deepcopy(stock), backend=backend, instancenorm=True))
    )
    found, expected = results(norm, x), results(stock, x)
    assert_same(found, expected)
    assert found[0].stride() == expected[0].stride()


@pytest.mark.parametrize(
    ("build", "for_bf16"),
    [(lambda: Widening(2, 8), BF16), (FP32_LAYER_NORM, BF16), (lambda: StaysWide(8), FP32)],
)
@pytest.mark.parametrize("dtype", [None, BF16])
def test_a_class_that_asks_for_fp32_gets_it(build, for_bf16, dtype, backend):
    stock, x = with_random_weights(build()), torch.randn(IMAGES, device=DEVICE)
    norm = apply_low_precision_norm(copy.deepcopy(stock), backend=backend, output_dtype="autocast")
    with autocast(dtype):
        found, expected = results(norm, x), results(stock, x)
        assert_same(found[:1], expected[:1])
        assert_same(found, expected, 1e-3 if dtype else 2e-5)  # under autocast, backward reads fp16
        assert norm(x).dtype == FP32 and norm(x.bfloat16()).dtype == for_bf16
    assert summary(nn.Sequential(nn.Linear(8, 8).bfloat16(), norm))[0].status == "taken"


def test_zeros_in_a_video_vae_stay_zeros(backend):
    assert not apply_low_precision_norm(with_random_weights(WAN()), backend=backend)(
        torch.zeros(VIDEO, device=DEVICE)
    ).any()


@pytest.mark.parametrize(
    ("name", "describe"),
    [
        ("GroupNorm32", lambda m: NormSpec("groupnorm", m.eps, m.weight, m.bias, m.num_groups)),
        ("LayerNorm2d", lambda m: NormSpec("layernorm", m.eps, m.weight, m.bias, channels_first=True)),
        ("FP32LayerNorm", lambda m: NormSpec("layernorm", m.eps, m.weight, m.bias)),
        ("Wan", lambda m: NormSpec("rmsnorm", 1e-12, m.gamma, m.bias, channels_first=True)),
        ("Wan", lambda m: NormSpec("rmsnorm", 1e-24, m.gamma.flatten(), channels_first=True)),
    ],
)
def test_register_norm_works_for_them_too(name, describe, monkeypatch, kernels):
    monkeypatch.setattr(registry, "_registered", {})
    build, shape = CLASSES[name]
    stock, x = with_random_weights(build()), torch.randn(shape, device=DEVICE)
    register_norm(type(stock), describe)
    assert_same(
        results(apply_low_precision_norm(copy.deepcopy(stock), backend="triton"), x), results(stock, x)
    )


class Counting(nn.LayerNorm):
    def forward(self, x):
        self.last_shape = x.shape
        return super().forward(x)


class ByRank(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) if x.dim() == 4 else super().forward(x.transpose(1, -1)).transpose(1, -1)


def test_a_subclass_that_does_more_is_left_alone():
    model = apply_low_precision_norm(nn.Sequential(Counting(8), StaysWide(8)))
    assert [entry.status for entry in summary(model)] == ["skipped", "taken"]


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: ByRank(8), (2, 8, 8)),
        (lambda: nn.InstanceNorm2d(8, affine=True), (8, 8, 8)),
        (lambda: nn.InstanceNorm1d(8), (2, 4, 5)),
    ],
)
@pytest.mark.filterwarnings("ignore:input's size")
def test_an_input_that_the_description_does_not_cover_runs_the_classs_own_forward(build, shape):
    stock, x = with_random_weights(build()), torch.randn(shape, device=DEVICE)
    norm = apply_low_precision_norm(copy.deepcopy(stock), backend="triton", instancenorm=True)
    with kernels_run() as launched:
        assert torch.equal(norm(x), stock(x)) and not launched


def test_instance_norms_are_listed_and_have_their_own_switch():
    norms = (
        nn.InstanceNorm2d(8, affine=True),
        nn.LeakyReLU(0.1, True),
        nn.InstanceNorm2d(8, track_running_stats=True),
    )
    stock, x = randomised(nn.Sequential(*norms, nn.LayerNorm(8))), torch.randn(IMAGES, device=DEVICE)
    model = apply_low_precision_norm(copy.deepcopy(stock))
    assert summary(model)[0][2:] == ("instancenorm", "skipped", "instancenorm is off")
    apply_low_precision_norm(model, instancenorm=True, backend="triton")
    assert [entry.reason for entry in summary(model)] == [
        "with leaky_relu",
        "it tracks running statistics",
        "not fused: nothing that can be fused is next to it",
    ]
    assert fused_in_kernels(model, x) == ["leaky_relu"]
    assert_same(step(model, x), step(stock, x))
    assert "aten::instance_norm" in str(torch.jit.script(model).inlined_graph)
