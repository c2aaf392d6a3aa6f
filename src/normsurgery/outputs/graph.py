"""Under `torch.compile`, the graph shows the readers.

Dynamo records the norm twice, with stock's dtype and with 16 bits, and an operator that stands for either. Once the
graph is whole, and before a compiler gets it, that operator gives way to one of them. By itself it is stock's.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from normsurgery import _compat
from normsurgery.backends.custom_ops import LIBRARY
from normsurgery.outputs.readers import (
    AS_STOCK,
    MOST_READERS,
    OUTPUT,
    OutputForm,
    is_channels_last_weight,
    is_off,
    use_of,
)

LIBRARY.define(
    "either(Tensor wide, Tensor narrow, bool contiguous) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
)


def _as_stock(wide: Tensor, narrow: Tensor, contiguous: bool) -> Tensor:
    return wide.clone(memory_format=torch.contiguous_format if contiguous else torch.preserve_format)


LIBRARY.impl("either", _as_stock, "CompositeImplicitAutograd")


def either(wide: Tensor, narrow: Tensor, contiguous: bool) -> Tensor:
    """`contiguous` says that stock's output is so, and that these two are not."""
    _settle_later()
    return torch.ops.normsurgery.either(wide, narrow, contiguous)


@_compat.constant_while_compiling
def _settle_later() -> None:
    _compat.on_finished_graph(_settle)


def _settle(root: fx.GraphModule) -> None:
    """A checkpointed region is a graph of its own, whose results count as returned to the caller."""
    for module in root.modules():
        nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
        if choices := [node for node in nodes if node.target is torch.ops.normsurgery.either]:
            for node in choices:
                _replace(node, _form(node))
            module.recompile()  # type: ignore[operator]


def _form(choice: Any) -> OutputForm:
    narrow, readers, keeps_layout = _example(choice.args[1]).dtype, 0, True
    holders = [choice]

    def known(node: fx.Node) -> Any:
        return OUTPUT if node in holders else _example(node)

    for holder in holders:
        for user in holder.users:
            args, kwargs = fx.node.map_arg((user.args, user.kwargs), known)
            name = user.args[1] if user.target is getattr else getattr(user.target, "__name__", user.target)
            is_piece = user.target is operator.getitem and not isinstance(_example(holder), Tensor)
            use = use_of("clone" if is_piece else str(name), args, kwargs)
            is_on = use.if_any_is_off and not any(map(is_off, use.if_any_is_off))
            # Where autocast is off, a product returns fp32.
            if use.effect == "other" or is_on or (use.readers and _example(user).dtype is not narrow):
                return AS_STOCK
            holders += [user] if use.effect in ("passes", "splits") and user not in holders else []
            readers += use.readers
            keeps_layout &= not use.needs_layout and (
                use.weight is None or is_channels_last_weight(use.weight)
            )
    return OutputForm(True, keeps_layout) if 0 < readers <= MOST_READERS else AS_STOCK


def _replace(node: fx.Node, form: OutputForm) -> None:
    wide, narrow, contiguous = node.args
    chosen: Any = narrow if form.is_narrow else wide
    if contiguous and not form.keeps_layout:
        with node.graph.inserting_before(node):
            chosen = node.graph.call_method("contiguous", (chosen,))
            chosen.meta = node.meta
    node.replace_all_uses_with(chosen)
    _erase(node)


def _erase(node: fx.Node) -> None:
    """Erase the node, with all that was computed for it alone."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        if not each.users and each.op != "placeholder" and each in set(each.graph.nodes):
            _erase(each)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
