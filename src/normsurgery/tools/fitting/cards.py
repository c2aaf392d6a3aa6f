"""The memory that torch can use on a card, which is less than the card is sold with."""

from __future__ import annotations

import re

import torch

CONTEXT = 1 << 29  # bytes that CUDA takes in each process
# What torch gives as the total capacity, in GiB. It varies a little with the driver, so these are rounded down.
CAPACITIES = {
    "T4": 14.5,
    "V100 16GB": 15.7,
    "V100 32GB": 31.7,
    "A10": 21.9,
    "A10G": 21.9,
    "L4": 21.9,
    "RTX 3090": 23.5,
    "RTX 4090": 23.5,
    "RTX 5090": 31.3,
    "A100 40GB": 39.3,
    "A40": 44.3,
    "L40S": 44.3,
    "RTX A6000": 47.4,
    "A100 80GB": 79.1,
    "H100": 79.1,
    "H200": 139.7,
    "B200": 178.3,
}


def card_named(budget: object) -> tuple[str, int] | None:
    """Return the card's name and the bytes that torch can use on it. None if the budget is an amount."""
    if not isinstance(budget, str | torch.device) or not str(budget).strip()[:1].isalpha():
        return None
    text = str(budget).strip().lower()
    if re.fullmatch(r"cuda(:\d+)?", text):
        if not torch.cuda.is_available():
            raise ValueError(
                f'the budget "{text}" needs a GPU. Name a card instead: {", ".join(CAPACITIES)}.'
            )
        card = torch.cuda.get_device_properties(torch.device(text))
        return card.name, card.total_memory - CONTEXT
    for name, capacity in CAPACITIES.items():
        if _spelt(name) == _spelt(text):
            return name, round(capacity * 2**30) - CONTEXT
    raise ValueError(
        f'no card is named {budget!r}. Give an amount such as "24 GiB", "cuda", or one of: {", ".join(CAPACITIES)}.'
    )


def _spelt(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())
