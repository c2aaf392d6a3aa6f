"""Rebuilding a saved tensor that cheap steps have made from a norm's output or input.

The steps are read from the tensor's own autograd nodes. All of them only move values, or cast them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional

from normsurgery._compat import NODE_KINDS, output_of_node, saved_attribute
from normsurgery.spec.geometry import CHANNELS_LAST, is_channels_last
from normsurgery.surgery.recompute.consumers import PADDING_MODES, has_weight, reads_only_the_shape
from normsurgery.surgery.recompute.sources import SOURCE_KEY, Replay, Source, source_of_input

MOST_STEPS = 12
MOST_REBUILT = 8  # elements that norms rebuild, for each element that is freed
MOST_COPIED = 0.7  # of a joined tensor's bytes, in pieces that cannot be rebuilt
_PADS = {"ConstantPadNd", *PADDING_MODES}
# No step replays these. What is saved of their results lies in the output's own storage, and is known by that.
_OTHER_VIEWS = {"Split", "SplitWithSizes", "Unbind", "AsStrided", "Unfold", "Diagonal"}


def way_to_rebuild(tensor: Tensor, consumer: Node) -> Replay | None:
    if not tensor.numel() or 0 in tensor.stride():
        return None
    reader = _Reader(tensor, reads_only_the_shape(consumer) or has_weight(consumer))
    replay = reader.replay((tensor.grad_fn, tensor.output_nr), tensor.detach(), MOST_STEPS)
    if replay is None or replay.copied > MOST_COPIED * tensor.nbytes:
        return None
    if sum(math.prod(kept.source.spec.shape) for kept in replay.kept_by) > MOST_REBUILT * tensor.numel():
        return None
    blank, make, strides = blank_like(tensor), replay.make, tensor.stride()
    device = "cpu" if tensor.is_meta else tensor.device.type

    def remake() -> Tensor:
        with torch.no_grad(), torch.autocast(device, enabled=False):
            made = make()
            # Other strides could send the consumer to another kernel, with other last bits.
            return made if made.stride() == strides else blank().copy_(made)

    return replay._replace(make=remake)


def blank_like(tensor: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device)


class _Reader:
    """`actual` is the part of the saved tensor that a node's output became, where that is known."""

    def __init__(self, saved: Tensor, takes_input: bool) -> None:
        self.device, self.dtype, self.takes_input = saved.device, saved.dtype, takes_input

    def replay(self, edge: tuple[Any, int], actual: Tensor | None, depth: int) -> Replay | None:
        node, index = edge
        if node is None or depth == 0 or SOURCE_KEY not in node.metadata:
            return None
        kind, replay = NODE_KINDS.get(type(node), ""), None
        if isinstance(source := node.metadata[SOURCE_KEY], Source):
            replay = self._from_output(source) if index == 0 else None
        elif kind in _SIMPLE:
            replay = self._simple(kind, node, actual, depth - 1)
        elif kind == "Cat":
            replay = self._joined(node, actual, depth - 1)
        elif kind in _PADS:
            replay = self._padded(kind, node, actual, depth - 1)
        # An output is rebuilt more exactly than an input, unless pieces of it would have to be copied.
        return replay if replay is not None and not replay.copied else self._from_input(node, index) or replay

    def _from_output(self, source: Source) -> Replay | None:
        kept = source.kept() if source.device == self.device and source.is_output_unchanged else None
        return None if kept is None else Replay(kept.output, source.version, (kept,), ("output",))

    def _from_input(self, node: Node, index: int) -> Replay | None:
        source, dims = source_of_input(node, index) if self.takes_input else (None, None)
        if source is None or source.device != self.device or not source.is_input_unchanged:
            return None
        if (kept := source.kept()) is None:
            return None
        replay = Replay(kept.input, source.input_version, (kept,), ("input",))
        return replay if dims is None else replay.then("Permute", lambda x: x.permute(dims), True)

    def _simple(self, kind: str, node: Node, actual: Tensor | None, depth: int) -> Replay | None:
        step, attributes, is_view = _SIMPLE[kind]
        shape, dtype = output_of_node(node, 0)
        # A piece can be taken from the saved tensor only if the last cast has left it as it is.
        keeps_place = kind in ("Clone", "Alias") or (kind == "ToCopy" and dtype == self.dtype)
        before = self.replay(node.next_functions[0], actual if keeps_place else None, depth)
        if before is None:
            return None
        values = [saved_attribute(node, attribute) for attribute in attributes]
        return before.then(kind, lambda t: step(t, shape, dtype, *values), is_view)

    def _padded(self, kind: str, node: Node, actual: Tensor | None, depth: int) -> Replay | None:
        edge, mode = node.next_functions[0], PADDING_MODES.get(kind)
        widths = saved_attribute(node, "padding" if mode else "pad")
        padded = actual if min(widths, default=0) >= 0 else None
        before = self.replay(edge, None if padded is None else _inside(padded, widths), depth)
        if before is None:
            return None
        if mode is not None or max(widths, default=0) <= 0:
            return before.then(kind, lambda t: functional.pad(t, widths, mode or "constant"), False)
        if padded is None:
            return None
        # Autograd does not keep the value. The first element has it, or else the last one does.
        corner = (
            0 if any(widths[::2]) else sum((n - 1) * step for n, step in zip(padded.shape, padded.stride()))
        )
        value = padded.as_strided((), (), padded.storage_offset() + corner).clone()
        return before.then(kind, lambda t: _pad_with(t, widths, value), False)

    def _joined(self, node: Node, actual: Tensor | None, depth: int) -> Replay | None:
        (shape, dtype), dim = output_of_node(node, 0), saved_attribute(node, "dim")
        shapes = [
            None if earlier is None else output_of_node(earlier, index)[0]
            for earlier, index in node.next_functions
        ]
        if any(each is not None and len(each) != len(shape) for each in shapes):
            return None
        sizes = [None if each is None else each[dim] for each in shapes]
        unknown = [position for position, size in enumerate(sizes) if size is None]
        if unknown and unknown[-1] - unknown[0] >= len(unknown):
            return None
        # Neighbours without gradients count as one piece.
        rest = shape[dim] - sum(size or 0 for size in sizes)
        lengths = [
            size if size is not None else rest * (position == unknown[0])
            for position, size in enumerate(sizes)
        ]
        pieces: Any = [None] * len(sizes) if actual is None else actual.split(lengths, dim)
        replays = [self.replay(edge, piece, depth) for edge, piece in zip(node.next_functions, pieces)]
        if not any(replays) or (actual is None and not all(replays)):
            return None
        if (
            sum(piece.nbytes for replay, piece in zip(replays, pieces) if not replay)
            > MOST_COPIED * math.prod(shape) * self.dtype.itemsize
        ):
            return None
        parts = [replay or _copy_of(piece) for replay, piece in zip(replays, pieces)]
        return Replay(
            lambda: torch.cat([part.make().to(dtype) for part in parts], dim),
            0,
            tuple(kept for part in parts for kept in part.kept_by),
            (*(kind for part in parts for kind in part.path), "Cat"),
            sum(part.copied for part in parts),
        )


def _copy_of(piece: Tensor) -> Replay:
    copy = piece.clone()
    return Replay(lambda: copy, 0, (), (), copy.nbytes)


def _pad_with(tensor: Tensor, widths: Sequence[int], value: Tensor) -> Tensor:
    """Pad without reading `value` on the host, which would wait for the device."""
    shape = list(tensor.shape)
    for dim, (left, right) in enumerate(zip(widths[::2], widths[1::2])):
        shape[-1 - dim] += left + right
    layout = CHANNELS_LAST[tensor.dim()] if is_channels_last(tensor) else torch.contiguous_format
    padded = torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=layout).copy_(value)
    _inside(padded, widths).copy_(tensor)
    return padded


def _inside(padded: Tensor, widths: Sequence[int]) -> Tensor:
    shape, offset = list(padded.shape), padded.storage_offset()
    for dim, (left, right) in enumerate(zip(widths[::2], widths[1::2])):
        shape[-1 - dim] -= left + right
        offset += left * padded.stride(-1 - dim)
    return padded.as_strided(shape, padded.stride(), offset)


def _sliced(
    tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, dim: int, start: int, end: int, step: int
) -> Tensor:
    return torch.ops.aten.slice(tensor, dim, start, end, step)


_RESHAPE = (lambda t, shape, dtype: t.reshape(shape), (), True)
# By the kind of a node: its forward, the attributes that this takes, and whether it shares its input's version.
_SIMPLE: dict[str, tuple[Callable[..., Tensor], tuple[str, ...], bool]] = {
    **dict.fromkeys(("View", "ReshapeAlias", "Unsqueeze", "Squeeze", "Alias"), _RESHAPE),
    "UnsafeView": (*_RESHAPE[:2], False),
    "Clone": (lambda t, shape, dtype: t, (), False),
    "ToCopy": (lambda t, shape, dtype: t.to(dtype), (), False),
    "Expand": (lambda t, shape, dtype: t.expand(shape), (), True),
    "T": (lambda t, shape, dtype: t.t(), (), True),
    "Transpose": (lambda t, shape, dtype, first, second: t.transpose(first, second), ("dim0", "dim1"), True),
    "Permute": (lambda t, shape, dtype, dims: t.permute(dims), ("dims",), True),
    "Select": (lambda t, shape, dtype, dim, index: t.select(dim, index), ("dim", "index"), True),
    "Slice": (_sliced, ("dim", "start", "end", "step"), True),
    "Repeat": (lambda t, shape, dtype, repeats: t.repeat(repeats), ("repeats",), False),
}
CHEAP_NODES = {cls for cls, kind in NODE_KINDS.items() if kind in ("Cat", *_SIMPLE, *_PADS, *_OTHER_VIEWS)}
