"""Whole models from diffusers, transformers, timm and MONAI, with random weights and a batch of random data."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Job(NamedTuple):
    build: Callable  # from the batch size to the model and its keyword arguments
    batch: int
    dtype: torch.dtype = torch.float32  # of the weights; fp32 runs under bf16 autocast
    trains: bool = True
    options: tuple = ()  # of surgery, as pairs


def _time_steps(batch):
    return torch.randint(1000, (batch,))


def _autoencoder():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512, **blocks
    )


class _Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.vae = _autoencoder()

    def forward(self, latents):
        return self.vae.decode(latents)


def sd_vae(batch):
    return _autoencoder(), {"sample": torch.randn(batch, 3, 512, 512)}


def vae_decode(batch):
    return _Decoder(), {"latents": torch.randn(batch, 4, 128, 128)}


def sd_unet(batch):
    from diffusers import UNet2DConditionModel

    inputs = {"sample": torch.randn(batch, 4, 64, 64), "encoder_hidden_states": torch.randn(batch, 77, 768)}
    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768), inputs | {
        "timestep": _time_steps(batch)
    }


def ddpm_unet(batch):
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(128, 128, 256, 256, 512, 512),
        down_block_types=[*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "AttnUpBlock2D", *["UpBlock2D"] * 4],
    )
    return model, {"sample": torch.randn(batch, 3, 256, 256), "timestep": _time_steps(batch)}


def wan_vae(frames):
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(), {"sample": torch.randn(1, 3, frames, 256, 448)}


def nnunet(batch):
    from monai.networks.nets import DynUNet

    model = DynUNet(3, 1, 3, kernel_size=[3] * 6, strides=[1] + [2] * 5, upsample_kernel_size=[2] * 5)
    return model, {"x": torch.randn(batch, 1, 128, 128, 128)}


def dit(batch):
    from diffusers import DiTTransformer2DModel

    conditions = {"timestep": _time_steps(batch), "class_labels": _time_steps(batch)}
    return DiTTransformer2DModel(), {"hidden_states": torch.randn(batch, 4, 32, 32), **conditions}


def flux(batch):
    """It has Flux's full width, with 2 double and 4 single blocks."""
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(num_layers=2, num_single_layers=4), {
        "hidden_states": torch.randn(batch, 4096, 64),
        "encoder_hidden_states": torch.randn(batch, 512, 4096),
        "pooled_projections": torch.randn(batch, 768),
        "timestep": torch.rand(batch),
        "img_ids": torch.zeros(4096, 3),
        "txt_ids": torch.zeros(512, 3),
    }


def qwen3(batch):
    """It is the body of Qwen3-0.6B, with 14 of its 28 layers."""
    from transformers import Qwen3Config, Qwen3Model

    sizes = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 14}
    config = Qwen3Config(
        num_attention_heads=16, num_key_value_heads=8, head_dim=128, use_cache=False, **sizes
    )
    return Qwen3Model(config), {"input_ids": torch.randint(32000, (batch, 4096))}


def bert(batch):
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(), add_pooling_layer=False), {"input_ids": torch.randint(30000, (batch, 512))}


def _from_timm(name):
    def build(batch):
        import timm

        return timm.create_model(name), {"x": torch.randn(batch, 3, 224, 224)}

    return build


# Those in which norms weigh most come first, in case time runs out.
JOBS = {
    "sd_vae": Job(sd_vae, 2),
    "sd_unet": Job(sd_unet, 8),
    "vae_decode": Job(vae_decode, 1, torch.bfloat16, trains=False),
    "nnunet": Job(nnunet, 2, options=(("instancenorm", True), ("output_dtype", "autocast"))),
    "qwen3": Job(qwen3, 4, torch.bfloat16),
    "wan_vae": Job(wan_vae, 5, options=(("output_dtype", "autocast"),)),
    "dit": Job(dit, 32),
    "ddpm_unet": Job(ddpm_unet, 8),
    "vit": Job(_from_timm("vit_base_patch16_224"), 128),
    "convnext": Job(_from_timm("convnext_base"), 64),
    "bert": Job(bert, 32),
    "resnet_gn": Job(_from_timm("resnet50_gn"), 128),
    "flux": Job(flux, 1, torch.bfloat16),
}
