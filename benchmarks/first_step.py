"""Count the kernels that Stable Diffusion's UNet compiles from an empty cache, and time that. It needs no GPU."""

import os
import tempfile
import time
from pathlib import Path

import diffusers
import torch

from normsurgery import apply_low_precision_norm
from normsurgery.kernel_tools.inspection.driver import compile_only
from normsurgery.tables import Table

LATENT_SIZES = [(64, 64), (56, 72), (72, 56), (48, 80), (80, 48)]
RUNS = {
    "the first step": [(8, 64, 64)],
    "five image sizes and three batch sizes": [
        (batch, *size) for batch in (8, 4, 2) for size in LATENT_SIZES
    ],
}


def step(model, batch, height, width):
    with torch.device("meta"):
        latents, text = torch.empty(batch, 4, height, width), torch.empty(batch, 77, 768)
        model(latents.bfloat16(), torch.ones(batch), text.bfloat16()).sample.sum().backward()


if __name__ == "__main__":
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768).bfloat16()
    apply_low_precision_norm(unet, backend="triton")
    rows = []
    with tempfile.TemporaryDirectory() as cache, compile_only("sm_90"):
        os.environ["TRITON_CACHE_DIR"] = cache
        started = time.perf_counter()
        for name, shapes in RUNS.items():
            for shape in shapes:
                step(unet, *shape)
            rows.append((name, len(list(Path(cache).rglob("*.cubin"))), round(time.perf_counter() - started)))
    print(Table(("after", "kernels", "seconds"), rows))
