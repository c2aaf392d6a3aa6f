"""Norms over tensors that are sharded across devices."""

from normsurgery.distributed.sharded import sharded_group_norm

__all__ = ["sharded_group_norm"]
