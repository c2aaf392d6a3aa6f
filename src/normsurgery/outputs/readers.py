"""Who reads a norm's output, and whether each of them would round it to the autocast dtype anyway.

It is told of each call of a torch function, by a trial or from a compiler's graph. Tensors are known by their storage,
so a view counts as the tensor itself.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from normsurgery._compat import has_storage, tree_leaves
from normsurgery.core.sites import OutputForm
from normsurgery.spec.geometry import CHANNELS_LAST

CALLER = "the caller"
# The answers do not depend on the dtype or the layout. `dtype` is not here, since models cast other tensors to it.
_QUESTIONS = set(
    """shape size dim ndim ndimension numel nelement len device get_device layout is_cuda is_cpu is_meta is_mps is_xpu
    is_nested is_sparse is_floating_point is_complex is_leaf requires_grad grad_fn output_nr hash""".split()
)
# Only the shape of their second argument counts.
_LIKE_ANOTHER = {"view_as", "reshape_as", "expand_as"}
_NEED_LAYOUT = {"view", "view_as", "stride", "is_contiguous"}
# These move values without arithmetic, or drop out or resample them.
_MOVES = _LIKE_ANOTHER | set(
    """view reshape flatten unflatten squeeze unsqueeze permute transpose t T mT swapaxes swapdims movedim moveaxis
    expand broadcast_to getitem narrow select index_select chunk split unbind contiguous clone detach
    cat concat concatenate stack pad repeat repeat_interleave tile roll flip unfold pixel_shuffle pixel_unshuffle
    dropout dropout1d dropout2d dropout3d interpolate""".split()
)
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_PRODUCTS = _CONVOLUTIONS | set(
    """linear bilinear matmul rmatmul mm bmm addmm baddbmm einsum
    scaled_dot_product_attention multi_head_attention_forward""".split()
)
_IN_PLACE = re.compile(r"[a-z]\w*[a-z0-9]_|(__)?(i(add|sub|mul|div|truediv|pow)|setitem)(__)?")


class Finding:
    """What the readers of one call's output have needed so far."""

    def __init__(self, narrow: torch.dtype) -> None:
        self.narrow = narrow
        self.is_read = self.needs_layout = False
        self.reader = ""  # the first that needs stock's dtype

    @property
    def form(self) -> OutputForm:
        """An output that nothing was seen to read may have a reader that cannot be seen."""
        reader = self.reader or ("" if self.is_read else "code that cannot be seen")
        return OutputForm(not reader, not (reader or self.needs_layout), reader)


class Followed(NamedTuple):
    """A storage with values from the outputs of these calls."""

    findings: tuple[Finding, ...]
    is_rounded: bool  # already, so that only its layout still matters, and that nothing changes it in place
    is_copy: bool = False


class Readers:
    def __init__(self) -> None:
        self.followed: dict[StorageWeakRef, Followed] = {}

    def follow(self, output: Tensor, finding: Finding) -> None:
        self.followed[storage_of(output)] = Followed((finding,), output.dtype is finding.narrow)

    def among(self, values: object) -> list[tuple[Tensor, Followed]]:
        found = [(tensor, self.followed.get(storage_of(tensor))) for tensor in tensors_in(values)]
        return [(tensor, followed) for tensor, followed in found if followed is not None]

    def note_call(self, name: str, args: tuple, kwargs: dict[str, object], result: object) -> list[Tensor]:
        """Return the results that hold values of an output."""
        read = self.among((args, kwargs))
        is_in_place = changes_in_place(name, kwargs)
        name, results = name.strip("_"), tensors_in(result)
        if name in _LIKE_ANOTHER:
            read = [(tensor, followed) for tensor, followed in read if tensor is args[0]]
        if not read or name in _QUESTIONS:
            return []
        findings = tuple(dict.fromkeys(finding for _, followed in read for finding in followed.findings))
        if name in _NEED_LAYOUT or (name in _CONVOLUTIONS and not _has_channels_last_weight(args, kwargs)):
            for finding in findings:
                finding.needs_layout = True
        is_narrow = bool(results) and all(results[0].dtype is finding.narrow for finding in findings)
        if not is_in_place and _only_moves(name, args, kwargs, read[0][0], results, is_narrow):
            is_rounded = is_narrow or all(followed.is_rounded for _, followed in read)
            for tensor in results:
                self.followed.setdefault(storage_of(tensor), Followed(findings, is_rounded, is_copy=True))
        elif name in ("stride", "is_contiguous"):
            return []
        elif is_in_place or not (name in _PRODUCTS and is_narrow):
            for _, followed in read:
                note_other_reader(followed._replace(is_rounded=followed.is_rounded and not is_in_place), name)
        for finding in findings:
            finding.is_read |= is_narrow
        return [tensor for tensor, _ in self.among(results)]


def changes_in_place(name: str, kwargs: dict[str, object]) -> bool:
    return bool(_IN_PLACE.fullmatch(name) or kwargs.get("inplace") or kwargs.get("out") is not None)


def note_other_reader(followed: Followed, name: str) -> None:
    for finding in followed.findings:
        finding.needs_layout = True
        if not followed.is_rounded:
            finding.reader = finding.reader or name


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def tensors_in(values: object) -> list[Tensor]:
    leaves = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return [leaf for leaf in leaves if leaf.layout == torch.strided and has_storage(leaf)]


def _only_moves(
    name: str, args: tuple, kwargs: dict[str, object], read: Tensor, results: list[Tensor], is_narrow: bool
) -> bool:
    """Return whether its results would round to the same values if the output had been rounded first."""
    if not results or results[0].device != read.device:
        return False
    if name in _CASTS:
        # As the second argument, the output lends its dtype to another tensor.
        return len(tensors_in((args[1:], kwargs))) <= (read is args[0]) and (is_narrow or _is_fp32(results))
    # A constant for padding may not fit fp16, and `view` with a dtype reads the bits.
    is_plain = not (name == "pad" and (kwargs.get("value") or any(args[3:])))
    has_its_dtype = results[0].dtype is read.dtype or (name != "view" and _is_fp32(results))
    return name in _MOVES and is_plain and has_its_dtype


def _is_fp32(results: list[Tensor]) -> bool:
    return results[0].dtype is torch.float32


def _has_channels_last_weight(args: tuple, kwargs: dict[str, object]) -> bool:
    """Then the convolution's output is channels-last whatever its input is."""
    weight = args[1] if len(args) > 1 else kwargs.get("weight")
    if not isinstance(weight, Tensor) or weight.dim() not in CHANNELS_LAST:
        return False
    return weight.stride(1) == 1 and weight.stride(-1) == weight.shape[1] > 1
