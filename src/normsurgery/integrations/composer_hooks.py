"""Moving the hooks of Composer's automatic microbatching to where they cost no memory.

Under FSDP, Composer gives every module a backward hook in which the ranks ask each other whether one has run out of
memory. Such a hook ends fusion and recompute. The question only has to come before each of FSDP's collectives.
"""

from __future__ import annotations

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.hooks import RemovableHandle

from normsurgery._compat import backward_hooks, flat_parameter


def move_memory_checks(model: nn.Module, handles: list[RemovableHandle]) -> None:
    """Add the handles of any new hooks to `handles`, so that Composer removes them with its own."""
    by_id = {handle.id: handle for handle in handles}
    units = {id(unit.module): unit for unit in model.modules() if isinstance(unit, FullyShardedDataParallel)}
    for module in model.modules():
        for key in backward_hooks(module).keys() & by_id.keys():
            weights = flat_parameter(units[id(module)]) if id(module) in units else None
            if weights is not None and not weights.requires_grad:
                continue  # FSDP frees a frozen unit once its inputs have their gradients, which is when this runs
            if weights is not None:
                # This runs just before FSDP reduces the gradient, and so after all the unit's backward pass.
                handles.append(weights.register_hook(backward_hooks(module)[key]))
            by_id[key].remove()
