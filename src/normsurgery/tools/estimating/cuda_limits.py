"""What CUDA's operators need or refuse, beyond what fake tensors show. Each function takes one of aten's calls."""

from __future__ import annotations

from typing import Any

from normsurgery.spec.geometry import is_channels_last
from normsurgery.tools.memory import dense_tensors

_OF_ONE_DTYPE = {"mm", "addmm", "bmm", "baddbmm", "convolution", "native_layer_norm", "native_group_norm"}
_INDEXED_IN_32_BITS = ("reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d")


def require_one_dtype(name: str, args: tuple) -> None:
    operator = name.partition(".")[0]
    if operator in _OF_ONE_DTYPE and len(dtypes := {str(tensor.dtype) for tensor in dense_tensors(args)}) > 1:
        raise RuntimeError(f"on a GPU, {operator} refuses a mix of {' and '.join(sorted(dtypes))}.")


def why_too_large(name: str, args: tuple, result: object) -> str:
    if (
        name.startswith(_INDEXED_IN_32_BITS)
        and max(t.numel() for t in dense_tensors((args, result))) >= 2**31
    ):
        return f"{name.partition('.')[0]} gets 2³¹ elements or more, which CUDA refuses"
    return ""


def workspace_bytes(name: str, args: tuple, result: Any) -> int:
    """cuDNN's fast convolutions are channels-last, so it copies other tensors into a workspace."""
    if name == "convolution.default":
        x, weight, y, groups = args[0], args[1], result, args[8]
    elif name == "convolution_backward.default":
        y, x, weight, groups = args[0], args[1], args[2], args[9]
    else:
        return 0
    is_depthwise = groups > 1 and groups == x.shape[1]  # torch has its own kernels for that
    return 0 if is_depthwise or is_channels_last(x) else x.nbytes + weight.nbytes + y.nbytes
