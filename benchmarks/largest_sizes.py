"""Count the largest batch or clip of four real models that trains on a 24 GB and on an 80 GB card.

Usage: python benchmarks/largest_sizes.py. Each step uses AdamW and bf16 autocast, and leaves a tenth of the card free.
"""

import functools

import torch

import real_models
from normsurgery import what_fits
from normsurgery.tables import Table

# A card that is sold as "24 GB" has about 24 GiB.
BUDGETS = "24 GiB", "80 GiB"
BATCHES = range(1, 1025)


def by_batch(factory):
    model, loss_fn = factory()
    return model, lambda model, batch: loss_fn(model, batch=batch)


def by_frames(factory):
    def loss_fn(model, frames):
        return model(torch.randn(1, 3, frames, 480, 832)).sample.float().mean()

    return factory()[0], loss_fn


# Each has a function that returns the model and its loss at any size, and the sizes to choose from.
CASES = {
    "Stable Diffusion VAE, images of 512 px": (functools.partial(by_batch, real_models.sd_vae), BATCHES),
    "Wan VAE, frames of 480p": (functools.partial(by_frames, real_models.wan_vae), range(1, 130, 4)),
    "nnU-Net, patches of 128³": (functools.partial(by_batch, real_models.nnunet), BATCHES),
    "DiT-XL/2, images of 256 px": (functools.partial(by_batch, real_models.dit), BATCHES),
}


def row(build, sizes, budgets=BUDGETS):
    """For each budget, the largest size with stock, with the one line, and with the best options."""
    cells = []
    for budget in budgets:
        report = what_fits(*build(), sizes, budget)
        largest = report.stock_size, report.largest["normsurgery"], report.size
        cells.append(" / ".join(str(size or "none") for size in largest))
    return cells


if __name__ == "__main__":
    rows = [(label, *row(*case)) for label, case in CASES.items()]
    print(Table(("stock / the one line / the best options", *BUDGETS), rows))
