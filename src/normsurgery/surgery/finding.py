"""All the norms of a model: those that are modules, and those that its modules call as functions."""

from __future__ import annotations

from collections import defaultdict

from torch import nn
from torch.jit import ScriptModule

from normsurgery.modules import LowPrecision
from normsurgery.options import ComputeOptions
from normsurgery.patches import FUNCTION_NAMES
from normsurgery.surgery.fuse.follow import chains_of
from normsurgery.surgery.fuse.mentions import Mentions
from normsurgery.surgery.fuse.source import can_rewrite
from normsurgery.surgery.recognition import replaced
from normsurgery.surgery.recognition.probe import Recognition
from normsurgery.surgery.swap import parents
from normsurgery.surgery.swap.called import CalledNorm, called_norms
from normsurgery.surgery.swap.selection import LocatedNorm, find_norms, is_wrapper


def all_norms(model: nn.Module) -> list[LocatedNorm]:
    """A module that is a norm, but cannot be taken whole, is listed as its call of torch's function if it has one."""
    as_modules, mentions = {id(norm.module): norm for norm in find_norms(model)}, Mentions()
    modules, names = {}, defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        modules[id(module)] = module
        names[id(module)].append(name)
    norms = []
    for key, module in modules.items():
        whole = as_modules.get(key)
        is_settled = isinstance(module, LowPrecision | ScriptModule) or (
            whole and not whole.recognition.obstacle
        )
        kinds = [] if is_settled or is_wrapper(module) else _kinds_called(module, mentions)
        obstacle = _obstacle(module) if kinds else ""
        if whole and (obstacle or not kinds):
            norms.append(whole)
            continue
        for kind in kinds:
            is_the_module = whole is not None and len(kinds) == 1
            own = [
                name if is_the_module else f"{name}.{FUNCTION_NAMES[kind]}()".lstrip(".")
                for name in names[key]
            ]
            norms.append(LocatedNorm(module, Recognition(kind, obstacle), own, is_called=True))
    return norms


def _kinds_called(module: nn.Module, mentions: Mentions) -> list[str]:
    kinds = mentions.of_module(module)
    if kinds and can_rewrite(type(module).forward):
        stand_ins = {kind: CalledNorm(kind, ComputeOptions()) for kind in kinds}
        kinds = {
            chain.norm.kind for chain in chains_of(module, stand_ins) if isinstance(chain.norm, CalledNorm)
        }
    else:  # the name that it mentions may be a child's
        kinds = {kind for kind in kinds if FUNCTION_NAMES[kind] not in parents.children_of(module)}
    return sorted(kinds | called_norms(module).keys())


def _obstacle(module: nn.Module) -> str:
    if not can_rewrite(type(module).forward):
        return f"{type(module).__name__}.forward has no source that can be rewritten"
    if parents.has_foreign_forward(module) and parents.running_forward(module) is None:
        return replaced(module)
    return parents.why_no_forward(module)
