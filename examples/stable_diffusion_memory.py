"""Count the activation memory of Stable Diffusion's UNet and VAE at 512 px, on fake tensors."""

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch._subclasses import FakeTensorMode

from normsurgery.tables import Table
from normsurgery.tools.bench.peers import COMPOSER
from normsurgery.tools.bench.steps import BASELINES, OUR_MODES, using
from normsurgery.tools.memory import live_bytes


def unet():
    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768)


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512, **blocks
    )


INPUTS = {
    unet: lambda batch: (
        torch.randn(batch, 4, 64, 64),
        torch.randint(1000, (batch,)),
        torch.randn(batch, 77, 768),
    ),
    vae: lambda batch: (torch.randn(batch, 3, 512, 512),),
}


def bytes_per_sample(build, methods):
    """What one more sample adds to the storage alive after forward, so that cast weights do not count."""
    with torch.device("meta"):
        model = build()
    found = {}
    with FakeTensorMode():
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(torch.empty(parameter.shape)))

        def alive(batch):
            inputs = INPUTS[build](batch)
            with torch.autocast("cpu", torch.bfloat16):
                return live_bytes(lambda: model(*inputs))[1]

        for method in methods:
            with using(model, method, "auto"):
                found[method] = alive(3) - alive(2)
    return found


if __name__ == "__main__":
    methods = [*BASELINES, *OUR_MODES]
    counts = [bytes_per_sample(build, methods) for build in (vae, unet)]
    rows = [
        (m, *(cell for c in counts for cell in (f"{c[m] / 2**30:.2f}", f"{c[m] / c[COMPOSER]:.3f}")))
        for m in methods
    ]
    print(Table(("method", "VAE, GiB", "over Composer's", "UNet, GiB", "over Composer's"), rows))
