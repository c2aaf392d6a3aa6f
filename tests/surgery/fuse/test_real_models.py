"""Real architectures, built small from their configs: what is fused, and that they compute what they did."""

import copy
import functools
import re
from collections import Counter

import pytest
import torch
from torch import nn

from helpers.models import DEVICE, randomised, step
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm, summary
from normsurgery.surgery.fuse import waiting

diffusers = pytest.importorskip("diffusers")
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}


def noise(*shape):
    return torch.randn(shape, device=DEVICE)


def times():
    return torch.tensor([1, 3], device=DEVICE)


def dit():
    model = diffusers.DiTTransformer2DModel(**HEADS, sample_size=8, num_embeds_ada_norm=10)
    return model, (noise(2, 4, 8, 8), times(), times())


def pixart():
    sizes = {
        "sample_size": 8,
        "cross_attention_dim": 16,
        "caption_channels": 8,
        "use_additional_conditions": False,
    }
    return diffusers.PixArtTransformer2DModel(**HEADS, **sizes), (
        noise(2, 4, 8, 8),
        noise(2, 3, 8),
        times(),
        {},
    )


def sd3():
    sizes = {"sample_size": 8, "in_channels": 4, "joint_attention_dim": 8, "caption_projection_dim": 16}
    model = diffusers.SD3Transformer2DModel(**HEADS, **sizes, pooled_projection_dim=8, qk_norm="rms_norm")
    return model, (noise(2, 4, 8, 8), noise(2, 3, 8), noise(2, 8), times())


def flux():
    sizes = {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(**HEADS, **sizes, axes_dims_rope=(2, 2, 4))
    return model, (noise(2, 6, 4), noise(2, 3, 8), noise(2, 8), times(), noise(6, 3), noise(3, 3))


def wan():
    model = diffusers.WanTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8
    )
    return model, (noise(2, 4, 2, 4, 4), times(), noise(2, 3, 8))


def hunyuan():
    sizes = {"in_channels": 4, "num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 8}
    model = diffusers.HunyuanVideoTransformer3DModel(
        **HEADS, **sizes, pooled_projection_dim=8, rope_axes_dim=(2, 2, 4)
    )
    return model, (
        noise(2, 4, 2, 4, 4),
        times(),
        noise(2, 3, 8),
        torch.ones(2, 3, device=DEVICE),
        noise(2, 8),
        times(),
    )


def qwen_image():
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "axes_dims_rope": (2, 2, 4)}
    model = diffusers.QwenImageTransformer2DModel(**HEADS, **sizes)
    return model, (noise(2, 4, 4), noise(2, 3, 8), None, times(), [(1, 2, 2)] * 2)


def wan_vae():
    return diffusers.AutoencoderKLWan(base_dim=8, z_dim=4), (noise(1, 3, 5, 16, 16),)


def ltx_vae():
    widths = {"block_out_channels": (8, 8, 16, 16), "decoder_block_out_channels": (8, 8, 16, 16)}
    return diffusers.AutoencoderKLLTXVideo(latent_channels=4, **widths, patch_size=1), (
        noise(2, 3, 9, 16, 16),
    )


def ltx_block_with_a_timestep():
    block = diffusers.models.autoencoders.autoencoder_kl_ltx.LTXVideoResnetBlock3d(
        8, timestep_conditioning=True
    )
    return block, (noise(2, 8, 3, 4, 4), noise(2, 32, 1, 1, 1))


def resnet():
    models = pytest.importorskip("torchvision.models")
    return models.resnet50(norm_layer=functools.partial(nn.GroupNorm, 4), num_classes=4), (
        noise(2, 3, 64, 64),
    )


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    return transformers.GPT2Model(config), (torch.arange(6, device=DEVICE).view(2, 3),)


@pytest.fixture
def calls(monkeypatch):
    """Of fused norms, by what they took over."""
    counts, compute = Counter(), waiting.WaitingNorm.compute

    def noting(norm):
        parts = zip(
            ("sum", "scale", "shift", "activation"), (norm.total, norm.scale, norm.shift, norm.activation)
        )
        counts.update(kind for kind, part in parts if part is not None)
        return compute(norm)

    monkeypatch.setattr(waiting.WaitingNorm, "compute", noting)
    return counts


def swapped_and_equal(build, tolerance=1e-4):
    stock, inputs = build()
    model = apply_low_precision_norm(copy.deepcopy(randomised(stock).eval()))
    assert_same(step(model, *inputs), step(stock, *inputs), tolerance)
    report = summary(model)
    assert not report.counts["skipped"], report
    return report


@pytest.mark.parametrize(
    ("build", "modulated"),
    [(dit, 5), (pixart, 5), (sd3, 8), (flux, 10), (wan, 5), (hunyuan, 10), (qwen_image, 9)],
)
def test_every_modulation_of_a_diffusion_transformer_is_fused(build, modulated, calls):
    report = swapped_and_equal(build)
    assert (
        calls["scale"] == calls["shift"] == sum("scale" in entry.reason for entry in report) == modulated
    ), report


@pytest.mark.parametrize(
    ("build", "norms", "unfused"),
    [
        (wan_vae, 52, r".*attentions.0.norm"),
        (ltx_vae, None, r".*norm3"),
        (ltx_block_with_a_timestep, 2, ""),
        (resnet, 53, r".*(bn3|downsample.1)"),
    ],
)
def test_each_norm_that_feeds_an_activation_is_fused(build, norms, unfused, calls):
    report = swapped_and_equal(build, 5e-3 if build is resnet else 5e-4)
    assert all((entry.status == "fused") != bool(re.fullmatch(unfused, entry.name)) for entry in report), (
        report
    )
    assert len(report) == (norms or len(report)) and calls["activation"] >= report.counts["fused"]


def test_the_residual_sums_of_a_language_model(calls):
    report = swapped_and_equal(gpt2)
    assert [entry.name for entry in report if entry.status == "fused"] == ["h.0.ln_2", "h.1.ln_2"] and calls[
        "sum"
    ] == 2


@pytest.mark.parametrize(
    ("name", "norms", "fused"),
    [("flux", 267, 115), ("sd_unet", 109, 45), ("sd_vae", 52, 50), ("wan_vae", 52, 50)],
)
def test_the_published_counts_at_full_size(name, norms, fused):
    import real_models

    model, _ = getattr(real_models, name)()
    assert summary(apply_low_precision_norm(model)).counts == {"fused": fused, "taken": norms - fused}
