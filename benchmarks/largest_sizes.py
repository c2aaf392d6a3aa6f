"""Count the largest batch or clip of real models that fits on two cards, and what decoding needs.

Usage: python benchmarks/largest_sizes.py [cards | decoding | sd2]. Training uses AdamW and bf16 autocast.
"""

import functools
import sys

import diffusers
import torch
import transformers

import real_models
from normsurgery import estimate, what_fits
from normsurgery.tables import Table

BUDGETS = "L4", "H100"
BATCHES = range(1, 1025)


def by_batch(factory):
    model, loss_fn = factory()
    return model, lambda model, batch: loss_fn(model, batch=batch)


def by_frames(factory):
    def loss_fn(model, frames):
        return model(torch.randn(1, 3, frames, 480, 832)).sample.float().mean()

    return factory()[0], loss_fn


def decoding(factory, *latent_shape):
    @torch.no_grad()
    def decode(model, batch=1):
        return model.decode(torch.randn(batch, *latent_shape)).sample

    return factory()[0].requires_grad_(False), decode


DECODERS = {
    "Wan VAE, decoding clips of 17 frames of 480p": functools.partial(
        decoding, real_models.wan_vae, 16, 5, 60, 104
    ),
    "HunyuanVideo VAE, likewise": functools.partial(decoding, real_models.hunyuan_vae, 16, 5, 60, 104),
    "Stable Diffusion VAE, decoding images of 1024 px": functools.partial(
        decoding, real_models.sd_vae, 4, 128, 128
    ),
}
# Each has a function that returns the model and its loss at any size, and the sizes to choose from.
CASES = {
    "Stable Diffusion VAE, images of 512 px": (functools.partial(by_batch, real_models.sd_vae), BATCHES),
    "Wan VAE, frames of 480p": (functools.partial(by_frames, real_models.wan_vae), range(1, 130, 4)),
    "nnU-Net, patches of 128³": (functools.partial(by_batch, real_models.nnunet), BATCHES),
    "DiT-XL/2, images of 256 px": (functools.partial(by_batch, real_models.dit), BATCHES),
    next(iter(DECODERS)): (next(iter(DECODERS.values())), BATCHES),
}


def row(build, sizes, budgets=BUDGETS):
    """For each budget, the largest size with stock, with the one line, and with the best options."""
    cells = []
    for budget in budgets:
        report = what_fits(*build(), sizes, budget)
        largest = report.stock_size, report.largest["normsurgery"], report.size
        cells.append(" / ".join(str(size or "none") for size in largest))
    return cells


def cards():
    rows = [(label, *row(*case)) for label, case in CASES.items()]
    return Table(("stock / the one line / the best options", *BUDGETS), rows)


def decoders():
    rows = []
    for label, build in DECODERS.items():
        report = estimate(*build(), save_format="half", recompute_output=False)
        peaks = (
            report.peak_bytes["stock"],
            report.peak_bytes["normsurgery"],
            report.later_peak_bytes["normsurgery"],
        )
        rows.append((label, *(f"{peak / 2**30:.1f}" for peak in peaks), f"{report.traffic_saving():.0%}"))
    return Table(
        ("peak of one sample, GiB", "stock", "ours, first call", "later calls", "fewer bytes moved"), rows
    )


def stable_diffusion_2():
    """As in mosaicml/diffusion's SD-2-base-512.yaml: EMA, FSDP on the UNet, and a frozen fp16 VAE and text encoder."""
    text = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 23,
        "num_attention_heads": 16,
    }
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(
            cross_attention_dim=1024, attention_head_dim=(5, 10, 20, 20), use_linear_projection=True
        )
        encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**text))
    frozen = {"vae": real_models.sd_vae()[0], "text_encoder": encoder}
    model = torch.nn.ModuleDict(
        {"unet": unet} | {name: part.half().requires_grad_(False) for name, part in frozen.items()}
    )
    unet._fsdp_wrap = True

    def loss_fn(model, batch):
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            latents = model.vae.encode(torch.randn(batch, 3, 512, 512).half()).latent_dist.sample()
            prompts = model.text_encoder(torch.zeros(batch, 77, dtype=torch.long))[0]
        predicted = model.unet(latents, torch.randint(1000, (batch,)), prompts).sample
        return torch.nn.functional.mse_loss(predicted, latents)

    job = {"micro_batches": 2, "weight_copies": 1, "shards": 8}
    return what_fits(model, loss_fn, range(1, 257), "A100 40GB", autocast_dtype=torch.float16, **job)


if __name__ == "__main__":
    parts = {"cards": cards, "decoding": decoders, "sd2": stable_diffusion_2}
    for name in sys.argv[1:] or parts:
        print(parts[name](), flush=True)
