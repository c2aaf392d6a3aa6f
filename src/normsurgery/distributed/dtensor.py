"""Norms of DTensors and of PhysicsNeMo's ShardTensors: each rank works on its shard, and the placements are kept."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from normsurgery._compat import eager_unless_inlined, shard_shapes
from normsurgery.core import rebuilding
from normsurgery.core.arguments import checked
from normsurgery.core.rearranging import Route
from normsurgery.distributed.exchange import sum_over_ranks
from normsurgery.distributed.sharded import run_sharded
from normsurgery.options import ComputeOptions
from normsurgery.spec import Call, Inputs, Outputs, Parameters

# For each default process group, the groups that span several dimensions of a mesh, by their ranks.
_joined: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def run_on_dtensor(
    again: Route, call: Call, inputs: Inputs, parameters: Parameters, options: ComputeOptions
) -> Outputs:
    # From the global shape, so that every rank raises or none does.
    spec = checked(call, inputs, parameters, options)
    if options.recompute_output:
        rebuilding.warn_not_applied("to DTensors", options)
        options = dataclasses.replace(options, recompute_output=False)
    grouped = call.kind == "groupnorm"
    x = _settled(inputs.x, len(spec.shape) - (0 if grouped else spec.size))
    mesh = x.device_mesh
    # The tensor dimension that each mesh dimension shards.
    shards = {d: p.dim for d, p in enumerate(x.placements) if not p.is_replicate() and mesh.size(d) > 1}  # type: ignore[attr-defined]
    by_channel = [d for d, dim in shards.items() if grouped and dim == 1]
    by_position = [d for d, dim in shards.items() if grouped and dim > 1]

    channels = _local_channels(x, by_channel, spec.size) if by_channel else slice(None)
    local = x.to_local()
    parameters = _local_parameters(x, parameters, list(shards), by_channel, channels)
    if by_channel:
        call = call._replace(groups_or_shape=max(1, local.shape[1] * spec.size // x.shape[1]))
    if by_position and local.shape[0] * local.shape[1]:
        y = run_sharded(
            call, local, parameters, options, _process_group(mesh, by_position), reduce_param_grads=False
        )
    else:
        y = again(call, Inputs(local), parameters, options).y
    if not isinstance(x, DTensor):
        return Outputs(type(x).from_local(y, mesh, x.placements, shard_shapes(x)))
    strides = torch.empty(x.shape, device="meta", memory_format=spec.layout).stride()
    return Outputs(DTensor.from_local(y, mesh, x.placements, run_check=False, shape=x.shape, stride=strides))


def _settled(x: DTensor, shardable: int) -> DTensor:
    """Finish pending sums as torch does, and gather any shards beyond the first `shardable` dimensions."""
    placements = tuple(p if getattr(p, "dim", shardable) < shardable else Replicate() for p in x.placements)
    if placements == tuple(x.placements):
        return x
    return x.redistribute(placements=placements)


def _local_channels(x: DTensor, mesh_dims: list[int], groups: int) -> slice:
    """This rank's channels. Raises on every rank unless all hold whole groups."""
    group, coordinate = x.shape[1] // groups, x.device_mesh.get_coordinate()
    assert coordinate is not None
    start, size, sizes = 0, x.shape[1], {x.shape[1]}
    for d in mesh_dims:
        parts = x.device_mesh.size(d)
        sizes = {part for whole in sizes for part in _chunk_sizes(whole, parts)}
        if type(x.placements[d]) is not Shard or any(part % group for part in sizes):
            raise ValueError(
                f"sharding {x.shape[1]} channels into runs of {sorted(sizes)} splits a group of {group}. "
                "Give each rank whole groups, or shard the batch or a spatial dimension."
            )
        mine = _chunk_sizes(size, parts)
        start, size = start + sum(mine[: coordinate[d]]), mine[coordinate[d]]
    return slice(start, start + size)


def _chunk_sizes(whole: int, parts: int) -> list[int]:
    step = -(-whole // parts)
    return [max(0, min(step, whole - index * step)) for index in range(parts)]


def _local_parameters(
    x: DTensor, parameters: Parameters, sharded: list[int], by_channel: list[int], channels: slice
) -> Parameters:
    """This rank's weight and bias, whose gradients come back summed over the mesh dimensions that shard x."""
    mesh = x.device_mesh
    present: list[Any] = [p for p in parameters if p is not None]
    like_x = tuple(Shard(0) if d in by_channel else Replicate() for d in range(mesh.ndim))
    if all(isinstance(p, DTensor) and p.device_mesh == mesh and p.placements == like_x for p in present):
        present, channels = [p.to_local() for p in present], slice(None)
        sharded = [d for d in sharded if d not in by_channel]
    else:
        present = [_whole(p) for p in present]
    if sharded and present:
        present = list(_SumGradients.apply(_process_group(mesh, sharded), *present))
    return Parameters._make(None if p is None else present.pop(0)[channels] for p in parameters)


def _whole(parameter: Tensor) -> Tensor:
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


class _SumGradients(torch.autograd.Function):
    """Parameters in at least fp32, whose gradients are summed over a group in one collective."""

    @staticmethod
    def forward(ctx: Any, group: object, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        widened = tuple(p.to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in parameters)
        ctx.mark_non_differentiable(*(w for w, p in zip(widened, parameters) if not p.requires_grad))
        return widened

    @staticmethod
    @eager_unless_inlined
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a norm of a sharded DTensor has no second derivative: drop create_graph=True."
            )
        return None, *(total.clone() for total in sum_over_ranks(list(gradients), ctx.group))


def _process_group(mesh: DeviceMesh, dims: list[int]) -> Any:
    """Return the ranks that differ from this one only along `dims`."""
    if len(dims) == 1:
        return mesh.get_group(dims[0])
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    members = mesh.mesh[tuple(slice(None) if d in dims else at for d, at in enumerate(coordinate))]
    ranks = tuple(sorted(members.flatten().tolist()))
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    known = _joined.setdefault(dist.group.WORLD, {})
    if ranks not in known:
        known[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
    return known[ranks]
