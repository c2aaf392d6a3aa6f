"""Count the activation memory of Stable Diffusion at 512 px, and of two video VAEs at 480p, on fake tensors."""

import contextlib

import torch
from diffusers import AutoencoderKL, AutoencoderKLHunyuanVideo, AutoencoderKLWan, UNet2DConditionModel
from torch._subclasses import FakeTensorMode

from normsurgery.tables import Table
from normsurgery.tools.bench.peers import STOCK
from normsurgery.tools.bench.steps import BASELINES, OUR_MODES, using
from normsurgery.tools.memory import live_bytes


def unet():
    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768)


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512, **blocks
    )


def wan():
    return AutoencoderKLWan()


def hunyuan():
    model = AutoencoderKLHunyuanVideo()
    model.use_framewise_encoding = model.use_framewise_decoding = False
    return model


INPUTS = {
    unet: lambda batch: (
        torch.randn(batch, 4, 64, 64),
        torch.randint(1000, (batch,)),
        torch.randn(batch, 77, 768),
    ),
    vae: lambda batch: (torch.randn(batch, 3, 512, 512),),
    **dict.fromkeys((wan, hunyuan), lambda batch: (torch.randn(batch, 3, 5, 480, 832),)),
}


@contextlib.contextmanager
def faked(build):
    with torch.device("meta"):
        model = build()
    with FakeTensorMode():
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(torch.empty(parameter.shape)))
        yield model


def forward(model, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return model(*inputs)


def bytes_per_sample(build, methods):
    """What one more sample adds to the storage alive after forward, so that cast weights do not count."""
    found = {}
    with faked(build) as model:

        def alive(batch):
            inputs = INPUTS[build](batch)
            return live_bytes(lambda: forward(model, inputs))[1]

        for method in methods:
            with using(model, method, "auto"):
                found[method] = alive(3) - alive(2)
    return found


if __name__ == "__main__":
    methods = [*BASELINES, *OUR_MODES]
    counts = [bytes_per_sample(build, methods) for build in (vae, unet, wan, hunyuan)]
    rows = [(m, *(f"{c[m] / 2**30:.2f} ({c[m] / c[STOCK]:.3f})" for c in counts)) for m in methods]
    print(Table(("GiB (over stock)", "SD VAE", "SD UNet", "Wan VAE", "HunyuanVideo VAE"), rows))
