"""The bytes that a launch moves, worked out from its arguments. Tests check them against real runs."""

from __future__ import annotations

from normsurgery.backends.on_triton.launch import Launch
from normsurgery.backends.plans.groups import overlap


def traffic(launch: Launch) -> dict[str, int]:
    """Return bytes through each pointer, assuming that no cache helps between launches.

    Activations and partial sums count on every access. Parameters and statistics, which many programs
    read, count once for each launch.
    """
    fields = launch.constants.fields
    moved = {name: tensor.nbytes for name, tensor in launch.operands.items()}
    for name in moved.keys() & {"moments_ptr", "group_parts_ptr"}:
        channels, group = launch.scalars["channels"], launch.scalars["group"]
        met = overlap(channels, group, fields.tile_channels)
        merges_itself = launch.name in ("group_apply", "group_input_gradient")
        accesses = met.read * launch.scalars["splits"] if merges_itself else met.written
        moved[name] = moved[name] * accesses // (channels // group * met.reach)
    if launch.name == "row_backward" and "sums_ptr" in moved:
        moved["sums_ptr"] *= fields.column_tiles
    return moved
