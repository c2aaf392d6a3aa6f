"""Real models at full size, on the meta device, each with one batch and a loss.

Each public function returns `(model, loss_fn)`, so `normsurgery estimate benchmarks/real_models.py:flux` works.
"""

import functools

import diffusers
import timm
import torch
import transformers

MODELS = {}


def on_meta(build):
    """`build` returns a model, and a function from a batch size to its inputs."""

    @functools.wraps(build)
    def factory(batch=None):
        with torch.device("meta"):
            model, make_inputs = build()
        return model, functools.partial(loss_of, make_inputs, batch=batch)

    return factory


def listed(label):
    """As `on_meta`, for the twelve models that `where_it_pays.py` counts."""
    return lambda build: MODELS.setdefault(label, on_meta(build))


def loss_of(make_inputs, model, batch):
    dtype, inputs = next(model.parameters()).dtype, make_inputs() if batch is None else make_inputs(batch)
    inputs = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    output = model(**inputs)
    output = output if isinstance(output, torch.Tensor) else output[0]
    return output.float().mean()


def steps(batch):
    return torch.randint(1000, (batch,))


def video(frames):
    return lambda batch=1: {"sample": torch.randn(batch, 3, frames, 480, 832)}


@listed("Stable Diffusion VAE, 4 × 512 px")
def sd_vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512, **blocks
    )
    return model, lambda batch=4: {"sample": torch.randn(batch, 3, 512, 512)}


@listed("Wan VAE, 5 frames of 480p")
def wan_vae():
    return diffusers.AutoencoderKLWan(), video(5)


@listed("HunyuanVideo VAE, 5 frames of 480p")
def hunyuan_vae():
    model = diffusers.AutoencoderKLHunyuanVideo()
    model.use_framewise_encoding = model.use_framewise_decoding = False
    return model, video(5)


@listed("LTX VAE, 9 frames of 480p")
def ltx_vae():
    return diffusers.AutoencoderKLLTXVideo(), video(9)


@listed("Stable Diffusion UNet, 8 × 512 px")
def sd_unet():
    return diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768), lambda batch=8: {
        "sample": torch.randn(batch, 4, 64, 64),
        "timestep": steps(batch),
        "encoder_hidden_states": torch.randn(batch, 77, 768),
    }


@listed("DDPM UNet, 8 × 256 px")
def ddpm_unet():
    model = diffusers.UNet2DModel(
        block_out_channels=(128, 128, 256, 256, 512, 512),
        down_block_types=[*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "AttnUpBlock2D", *["UpBlock2D"] * 4],
    )
    return model, lambda batch=8: {"sample": torch.randn(batch, 3, 256, 256), "timestep": steps(batch)}


@listed("DiT-XL/2, 32 × 256 px")
def dit():
    return diffusers.DiTTransformer2DModel(), lambda batch=32: {
        "hidden_states": torch.randn(batch, 4, 32, 32),
        "timestep": steps(batch),
        "class_labels": steps(batch),
    }


@listed("Flux, 1 × 1024 px")
def flux():
    return diffusers.FluxTransformer2DModel(), lambda batch=1: {
        "hidden_states": torch.randn(batch, 4096, 64),
        "encoder_hidden_states": torch.randn(batch, 512, 4096),
        "pooled_projections": torch.randn(batch, 768),
        "timestep": torch.rand(batch),
        "img_ids": torch.zeros(4096, 3),
        "txt_ids": torch.zeros(512, 3),
    }


@listed("Wan 1.3B transformer, 17 frames of 480p")
def wan():
    model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
    return model, lambda batch=1: {
        "hidden_states": torch.randn(batch, 16, 5, 60, 104),
        "timestep": steps(batch),
        "encoder_hidden_states": torch.randn(batch, 512, 4096),
    }


@listed("Llama 7B, 1 × 4,096 tokens")
def llama():
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(max_position_embeddings=4096, use_cache=False)
    )
    return model, lambda batch=1: dict.fromkeys(("input_ids", "labels"), torch.randint(32000, (batch, 4096)))


@listed("ViT-B/16, 128 × 224 px")
def vit():
    return timm.create_model("vit_base_patch16_224"), lambda batch=128: {"x": torch.randn(batch, 3, 224, 224)}


@listed("ConvNeXt-B, 128 × 224 px")
def convnext():
    return timm.create_model("convnext_base"), lambda batch=128: {"x": torch.randn(batch, 3, 224, 224)}


@on_meta
def nnunet():
    """nnU-Net's full-resolution 3-D network, as MONAI writes it."""
    from monai.networks.nets import DynUNet

    model = DynUNet(3, 1, 3, kernel_size=[3] * 6, strides=[1] + [2] * 5, upsample_kernel_size=[2] * 5)
    return model, lambda batch=2: {"x": torch.randn(batch, 1, 128, 128, 128)}


def with_checkpointing(model):
    """Each library has its own name for it. Returns whether the model has it."""
    if hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing()
    elif hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif model._supports_gradient_checkpointing:
        model.enable_gradient_checkpointing()
    else:
        return False
    return True
