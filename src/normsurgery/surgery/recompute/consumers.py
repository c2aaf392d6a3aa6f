"""What an autograd node does in backward with a tensor that it has saved, and so how exact a rebuild it needs."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from normsurgery._compat import NODE_KINDS

PADDING_MODES = {
    f"{kind}Pad{rank}D": mode
    for kind, mode in (("Replication", "replicate"), ("Reflection", "reflect"))
    for rank in (1, 2, 3)
}
# These read their input only for their weight's gradient, where an error averages out as it does in the norm's own.
# Anything else, such as a ReLU's mask, would pass an 8-bit error on to every layer before it.
_WEIGHT_POSITIONS = {"Convolution": 1, "Mm": 1, "Addmm": 2}
# A small error in what these have saved changes their gradients a little, or in a few elements.
_TOLERANT = set(
    """Convolution Mm Addmm Bmm Baddbmm Mul Addcmul
    Silu Gelu Mish Glu Elu Celu Softplus Hardswish Hardtanh LeakyRelu PreluKernel""".split()
)


def reads_only_the_shape(node: Node) -> bool:
    return NODE_KINDS.get(type(node)) in PADDING_MODES


def tolerates_rounding(node: Node, saved: list[tuple[Any, Tensor]]) -> bool:
    """Return whether it may get back values that are only close to those in `saved`.

    Many may not. A maximum looks for the element that equals its result, and attention repeats its softmax against a
    sum that it saved. A custom Function can do neither if it has saved nothing else but weights.
    """
    if type(node) in NODE_KINDS:
        return NODE_KINDS[type(node)] in _TOLERANT or "Pool" in NODE_KINDS[type(node)]
    activations = [t for _, t in saved if not (isinstance(t, nn.Parameter) or _comes_from_weight(t.grad_fn))]
    return len(activations) == 1


def has_weight(node: Any) -> bool:
    """Return whether it is a product with a parameter, which reads the other factor for that gradient alone."""
    kind = NODE_KINDS.get(type(node), "")
    if kind not in _WEIGHT_POSITIONS:
        return False
    factor = node.next_functions[_WEIGHT_POSITIONS[kind]][0]
    # A frozen convolution saves its input too, though it reads only the shape.
    return _comes_from_weight(factor) or (factor is None and kind == "Convolution")


def _comes_from_weight(node: Any) -> bool:
    while NODE_KINDS.get(type(node)) in ("T", "ToCopy", "View"):
        node = node.next_functions[0][0]
    return NODE_KINDS.get(type(node)) == "AccumulateGrad"
