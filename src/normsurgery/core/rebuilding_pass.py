"""Inductor's pass for `compile_options`: where backward reads a norm's output, it reads one rebuilt from the codes.

It runs on the joint graph, before that is cut into forward and backward. Forward is left as it is.
"""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import fx

from normsurgery._compat import graph_pass_base
from normsurgery.backends.custom_ops import revision
from normsurgery.spec import Inputs, Parameters, Saved, Spec

# These only move values, or cast them. Padding other than with a constant arrives as indexing, or as copies.
_CHEAP = set(
    """view _unsafe_view reshape permute t transpose squeeze unsqueeze expand slice select alias detach clone
    convert_element_type _to_copy constant_pad_nd _unsafe_index slice_scatter copy cat""".split()
)
# Only these may read values from the codes. Attention would repeat its softmax against a sum of the real ones.
_TOLERATES_ROUNDING = re.compile(r"mul|b?mm|addmm|baddbmm|convolution_backward|.*_(pool|pad)\dd.*_backward")
_FORWARD = torch.ops.normsurgery.forward.default
_FIELDS = (*Inputs._fields, *Parameters._fields, "backend", *Spec._fields)
_RESULTS = ("y", "values", "scales", "mean", "rstd")


class RebuildingPass(graph_pass_base()):  # type: ignore[misc]
    def __call__(self, graph: fx.Graph) -> None:
        in_backward: set[fx.Node] = set()
        rebuildable: set[fx.Node] = set()  # norms' outputs, and what cheap steps make of them
        rebuilt: dict[fx.Node, fx.Node] = {}
        for node in list(graph.nodes):
            inputs = node.all_input_nodes
            gradients = [each for each in inputs if each in in_backward and _is_tensor(each)]
            if node.op == "placeholder" and node.name.startswith("tangents"):
                in_backward.add(node)
            elif node.op == "call_function" and in_backward.intersection(inputs):
                in_backward.add(node)
                if not (gradients and _TOLERATES_ROUNDING.fullmatch(_name(node))):
                    continue
                for read in [each for each in inputs if each in rebuildable]:
                    with graph.inserting_before(node):
                        node.replace_input_with(read, _again(read, gradients[0], rebuildable, rebuilt))
            elif _is_output(node) or (_name(node) in _CHEAP and rebuildable.intersection(inputs)):
                rebuildable.add(node)
        graph.eliminate_dead_code()

    def uuid(self) -> str:
        return revision()


REBUILDING_PASS = RebuildingPass()


def _is_output(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else None
    if getattr(source, "target", None) is not _FORWARD or _RESULTS[node.args[1]] != "y":  # type: ignore[index]
        return False
    return dict(zip(_FIELDS, source.args))["is_rebuilt"]


def _is_blank(node: Any) -> bool:
    """Circular padding fills an empty tensor, which would be kept unless backward made its own."""
    return _name(node) == "empty" or (_name(node) == "slice" and _is_blank(node.args[0]))


def _again(
    node: fx.Node, gradient: fx.Node, rebuildable: set[fx.Node], rebuilt: dict[fx.Node, fx.Node]
) -> fx.Node:
    """Return the same value, made in backward once `gradient` exists. All its readers share it."""
    if node not in rebuildable and not _is_blank(node):
        return node
    if node not in rebuilt:
        if _is_output(node):
            made = _rebuild(node.args[0], gradient)
        else:
            made = node.graph.node_copy(node, lambda each: _again(each, gradient, rebuildable, rebuilt))
        # Anything else that the original's notes say is about its place in forward.
        made.meta = {"val": node.meta["val"], "partitioner_tag": "is_backward"}
        rebuilt[node] = made
    return rebuilt[node]


def _rebuild(forward: Any, gradient: fx.Node) -> fx.Node:
    given = dict(zip(_FIELDS, forward.args))
    results = {_RESULTS[user.args[1]]: user for user in forward.users}
    saved = Saved(results["values"], results["scales"], None, results["rstd"], given["weight"], given["bias"])
    settings = [given[name] for name in ("backend", *Spec._fields)]
    return forward.graph.call_function(
        torch.ops.normsurgery.rebuild_after.default, (*saved, gradient, *settings)
    )


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)
