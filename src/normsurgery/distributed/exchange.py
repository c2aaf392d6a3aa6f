"""The two messages of a sharded GroupNorm: statistics in forward, and sums in backward."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normsurgery._compat import assert_on_device
from normsurgery.backends.moments import merge_moments


class Header(NamedTuple):
    """What the ranks of one call must agree on. It travels with the statistics."""

    arguments_are_valid: int = 0
    batch: int = 0
    num_groups: int = 0
    eps: float = 0.0
    activation: int = 0
    needs_gradients: int = 0
    reduced_gradients: int = 0


def share_moments(
    x: Tensor,
    header: Header,
    count: int,
    moments: tuple[Tensor, Tensor] | None,
    group: dist.ProcessGroup | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and M2 of whole groups, the same to the bit on every rank.

    An empty shard has no `moments`.
    """
    messages = _gather(x, header, count, moments, group)
    _check_agreement(messages[:, : len(header)])
    counts, groups = messages[:, len(header), None], header.batch * header.num_groups
    means, m2s = messages[:, len(header) + 1 :][:, : 2 * groups].tensor_split(2, dim=1)
    return counts.sum(), *merge_moments(counts, means, m2s, dims=(0,))


def report_failure(x: object, group: dist.ProcessGroup | None) -> None:
    """Join the forward collective with bad arguments, so that the other ranks fail too and do not wait."""
    if isinstance(x, Tensor) and x.dim() >= 2:
        _gather(x, Header(), 0, None, group)


def sum_over_ranks(tensors: list[Tensor], group: dist.ProcessGroup | None) -> list[Tensor]:
    """Add up several fp32 tensors over the ranks, in one collective."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors)]


def _gather(
    x: Tensor,
    header: Header,
    count: int,
    moments: tuple[Tensor, Tensor] | None,
    group: dist.ProcessGroup | None,
) -> Tensor:
    # Room for one group per channel: ranks that disagree on num_groups still send the same length,
    # and so can tell each other.
    parts = [_on_device((*header, count), x.device), *(moments or ())]
    length = len(header) + 1 + 2 * x.shape[0] * x.shape[1]
    message = torch.cat([*parts, parts[0].new_zeros(length - sum(map(len, parts)))])
    messages = message.new_empty(dist.get_world_size(group), length)
    dist.all_gather(list(messages), message, group=group)
    return messages


@functools.lru_cache(maxsize=256)
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Keep them on the device, because a copy from the host would make every call wait for the GPU."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def _check_agreement(headers: Tensor) -> None:
    agreed = (headers == headers[0]).all()
    if not headers.is_cpu:
        assert_on_device(agreed, "sharded_group_norm: ranks disagree on the arguments, or one has bad ones")
    elif not agreed:
        for field, values in zip(Header._fields, headers.T.tolist()):
            if field == "arguments_are_valid" and 0 in values:
                raise ValueError(
                    f"sharded_group_norm: rank {values.index(0)} of the group has bad arguments."
                )
            if len(set(values)) > 1:
                by_rank = ", ".join(f"{value:g}" for value in values)
                raise ValueError(f"sharded_group_norm: ranks disagree on {field} (by rank: {by_rank}).")
