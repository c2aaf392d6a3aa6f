"""Surgery is three passes over a model: swap, fuse and recompute.

A swapped module works after the first. A call such as `F.layer_norm` is only marked then, and the second replaces it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from torch import nn

from normsurgery.options import Options, SurgeryKeywords
from normsurgery.surgery.finding import all_norms
from normsurgery.surgery.fuse import fuse_parent, fuse_steps
from normsurgery.surgery.recompute import install_recompute, recompute_in_parent
from normsurgery.surgery.swap import parents, restore_norms, swap_norms
from normsurgery.surgery.swap.selection import require_module, resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack

Model = TypeVar("Model", bound=nn.Module)
parents.LATER_PASSES += [fuse_parent, recompute_in_parent]


def apply_low_precision_norm(model: Model, **options: Unpack[SurgeryKeywords]) -> Model:
    """Swap the model's norms for low-precision ones, in place, and return it.

    Parameters, hooks and optimizers stay valid. Applying again replaces the options. docs/options.md describes
    them; a bad one is refused before anything changes.
    """
    parsed = Options.parse(options)
    target = resolve(require_module(model), parsed.attribute)
    swap_norms(target, all_norms(target), parsed)
    fuse_steps(target)
    install_recompute(target)
    return model


def restore_torch_norms(model: Model) -> Model:
    """Undo surgery, and nothing that other libraries have done, in place, and return the model.

    A `LowPrecisionLayerNorm` or the like that was built directly becomes torch's class too.
    """
    restore_norms(require_module(model))
    return model
