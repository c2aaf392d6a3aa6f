"""Under `torch.compile` there is no trial, because the graph shows the readers.

Dynamo records the norm twice, with stock's dtype and with 16 bits, and an operator that stands for either. Once the
graph is whole, and before a compiler gets it, that operator gives way to one of them. By itself it is stock's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from normsurgery import _compat
from normsurgery.backends.custom_ops import LIBRARY
from normsurgery.outputs.readers import CALLER, Finding, Readers, note_other_reader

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
        if isinstance(module, fx.GraphModule) and (findings := _findings(module.graph)):
            for node, finding in findings.items():
                _replace(node, finding)
            module.recompile()


def _findings(graph: fx.Graph) -> dict[fx.Node, Finding]:
    readers, findings = Readers(), {}
    for node in graph.nodes:
        if node.target is torch.ops.normsurgery.either:
            findings[node] = Finding(_example(node.args[1]).dtype)
            readers.follow(_example(node), findings[node])
        elif findings:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), _example)
            name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
            if node.op == "output":
                for _, followed in readers.among(args):
                    note_other_reader(followed, CALLER)
            else:
                readers.note_call(str(name), args, dict(kwargs), _example(node))
    return findings


def _replace(node: fx.Node, finding: Finding) -> None:
    wide, narrow, contiguous = node.args
    chosen: Any = narrow if finding.form.is_narrow else wide
    if contiguous and not finding.form.keeps_layout:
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
