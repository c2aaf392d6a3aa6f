"""What a launch does, worked out from its arguments. Tests check both counts against real runs."""

from __future__ import annotations

from normsurgery.backends.on_triton.launch import Launch
from normsurgery.backends.on_triton.merge_kernels import LANES
from normsurgery.backends.on_triton.parameter_sums import SUMMED_AT_ONCE
from normsurgery.backends.plans import ceil_div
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
    if launch.name == "group_backward" and launch.constants.tile.packed and "values_scale_ptr" in moved:
        moved["values_scale_ptr"] *= 2
    if launch.name == "row_backward" and "sums_ptr" in moved:
        moved["sums_ptr"] *= fields.column_tiles
    return moved


def trips(launch: Launch) -> int:
    """Round the kernel's main loop, over all programs. A kernel without one has no use for the answer."""
    scalars, tile, fields = launch.scalars, launch.constants.tile, launch.constants.fields
    if "span_length" in scalars:
        whole_lines = (launch.programs - scalars.get("summers", 0)) // scalars["splits"]
        return whole_lines * ceil_div(scalars["length"], tile.chunks * tile.positions)
    if "rows" in scalars:
        return scalars["samples"] * ceil_div(scalars["rows"], tile.lines) * fields.column_tiles
    if launch.name.startswith("merge"):
        groups = scalars.get("groups", launch.programs)
        total = groups * ceil_div(scalars["reach"] * scalars["splits"], LANES.value)
        if groups < launch.programs:
            rows_at_once = SUMMED_AT_ONCE.value // fields.summed_columns
            total += (launch.programs - groups) * ceil_div(scalars["part_rows"], rows_at_once)
        return total
    return launch.programs
