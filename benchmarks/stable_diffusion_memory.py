"""Count the activation memory of Stable Diffusion at 512 px, and of two video VAEs at 480p."""

import real_models
from normsurgery import estimate
from normsurgery.tables import Table
from normsurgery.tools.baselines import composers_method, running_as

COMPOSER = "Composer's method"
MODELS = {
    "SD VAE": real_models.sd_vae,
    "SD UNet": real_models.sd_unet,
    "Wan VAE": real_models.wan_vae,
    "HunyuanVideo VAE": real_models.hunyuan_vae,
}


def kept_bytes(model, loss_fn):
    kept = estimate(model, loss_fn, progress=False).kept_bytes
    with running_as(model, composers_method):
        composers = estimate(model, loss_fn, progress=False, enabled=False).kept_bytes["stock"]
    return {"stock": kept["stock"], COMPOSER: composers, **kept}


def bytes_per_sample(factory):
    """What one more sample adds, so that the weights which autocast has cast do not count."""
    fewer, more = (kept_bytes(*factory(batch)) for batch in (2, 3))
    return {method: more[method] - fewer[method] for method in more}


if __name__ == "__main__":
    counts = [bytes_per_sample(factory) for factory in MODELS.values()]
    rows = [(m, *(f"{c[m] / 2**30:.2f} ({c[m] / c['stock']:.3f})" for c in counts)) for m in counts[0]]
    print(Table(("GiB (over stock)", *MODELS), rows))
