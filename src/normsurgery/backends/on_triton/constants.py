"""The compile-time constants of a launch, which a kernel reads as `K.value.<name>`."""

from __future__ import annotations

import functools
import types
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime import JITFunction

from normsurgery.backends.on_triton.tiles import locate
from normsurgery.backends.plans import Tile
from normsurgery.backends.variants import Variant
from normsurgery.spec import Spec
from normsurgery.spec.formats import EIGHT_BIT, FORMATS, scale_block, smallest_scale

# Triton reads TRITON_INTERPRET as each kernel is defined, so ask a kernel.
INTERPRETED = not isinstance(locate, JITFunction)


class Fields(NamedTuple):
    """Beside those of the `Tile`. A launch sets only what its kernel reads, since each value is a variant."""

    channels: int = 0  # of a GroupNorm that is on chip or channels-last; for the others it is an argument
    interleaved: bool = False
    group: int = 0  # channels in a group, likewise
    tile_channels: int = 0  # that one program works on
    slots: int = 0  # groups that those channels can belong to
    merged: int = 0  # room for one group's partials, where a second pass merges them

    activation: str = "none"
    negative_slope: float = 0.0
    per_sample: bool = False  # of weight and bias
    modulates: bool = False  # gate and shift have a row for each sample, and fold into weight and bias
    scale_offset: bool = False  # that gate counts as 1 + gate
    adds: bool = False  # a value for each sample and channel is added to the input as it is read
    evicts: int = 0  # 1 if the activations are read for the last time, and so should leave L2 first

    width: int = 0  # of a row
    column_tiles: int = 0
    splits: int = 0  # partial sums for each row
    centred: bool = False  # LayerNorm, not RMSNorm
    unit_offset: bool = False
    row_groups: int = 1  # rows that take turns, each with its own parameters
    gate_activation: str = "none"
    gate_first: bool = False
    shifts: bool = False  # each element
    stride_multiple: int = 0  # that the rows of a gate and of a shift lie apart

    sums_dw: int = 0  # 1 if dW is wanted
    sums_db: int = 0
    summed_columns: int = 0  # of the partial dW and dB, by each program that adds them up

    raw: bool = False  # the values that the kernel reads are the input itself
    keep: str = "none"  # the format of 8-bit codes
    block: int = 0  # codes that share a scale
    blocks: int = 0  # in a line of one chunk
    rounding: str = "none"
    largest_code: float = 0.0
    code_of_absmax: float = 0.0
    keeps_mask: bool = False
    smallest_scale: float = 0.0


class Constants:
    """A `Tile` and `Fields` as one constexpr, with the kernels that have been built from them."""

    def __init__(self, tile: Tile, fields: Fields) -> None:
        self.tile, self.fields = tile, fields
        self.variants: dict[tuple, Variant] = {}  # by kernel, device and the dtypes of the pointers
        self._named = tile._asdict() | fields._asdict()
        if INTERPRETED:
            self.value = types.SimpleNamespace(**self._named)
        else:  # the compiler wraps this object, and Triton 3.3 reaches it only through `.value`
            vars(self).update({name: tl.constexpr(value) for name, value in self._named.items()})

    def __repr__(self) -> str:
        """Triton keys its caches on this."""
        return "K_" + "_".join(f"{name}_{value}" for name, value in self._named.items() if value)


@functools.cache
def _shared(tile: Tile, fields: Fields) -> Constants:
    return Constants(tile, fields)


def constants(tile: Tile, **fields: Any) -> Constants:
    return _shared(tile, Fields(**fields))


def epilogue_fields(spec: Spec) -> dict[str, object]:
    """Return the constants for what follows x̂."""
    return {
        "activation": spec.activation or "none",
        "negative_slope": spec.negative_slope,
        "per_sample": spec.has_parameter_sets,
        "modulates": spec.modulates,
        "scale_offset": spec.modulates and spec.gate_activation == "one_plus",
    }


def storage_fields(spec: Spec, tile: Tile) -> dict[str, object]:
    """Return the constants that `storage` reads."""
    if spec.keep not in EIGHT_BIT:
        return {}
    block = min(scale_block(spec.geometry.length), tile.positions)
    return {
        "keep": spec.keep,
        "block": block,
        "blocks": tile.positions // block,
        "rounding": spec.scale_rounding,
        "largest_code": FORMATS[spec.keep].largest_code,
        "code_of_absmax": spec.code_of_absmax,
        "keeps_mask": spec.keeps_mask,
        "smallest_scale": smallest_scale(spec.scale_dtype),
    }
