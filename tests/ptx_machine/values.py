"""Registers hold bits, and each instruction reads them as its own type."""

import re

import numpy as np
import torch

UNSIGNED = {8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}


def width(kind: str) -> int:
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


def decode(bits: np.ndarray, kind: str) -> np.ndarray:
    if kind == "pred":
        return bits != 0
    bits = bits.astype(UNSIGNED[width(kind)], copy=False)
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return (
        bits
        if kind[0] in "bu" or kind.endswith("x2")
        else bits.view(f"{'i' if kind[0] == 's' else 'f'}{bits.itemsize}")
    )


def encode(values: np.ndarray, kind: str) -> np.ndarray:
    if kind == "pred":
        return values.astype(bool, copy=False)
    if kind == "bf16":
        return torch.from_numpy(values.astype(np.float32)).bfloat16().view(torch.uint16).numpy()
    if kind in ("f16", "f32", "f64"):
        return values.astype(f"f{width(kind) // 8}", copy=False).view(UNSIGNED[width(kind)])
    return values.astype(UNSIGNED[width(kind)], copy=False)
