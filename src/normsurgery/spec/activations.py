"""The activations that a norm can run in its own kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

aten = torch.ops.aten


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]  # of the activation's input, from dy and that input
    module: type[nn.Module]
    settings: tuple[tuple[str, Any], ...] = ()  # attributes that the module must have
    is_smooth: bool = True  # otherwise 8-bit storage would put some elements on the wrong branch


ACTIVATIONS = {
    "silu": Activation(functional.silu, aten.silu_backward, nn.SiLU),
    "relu": Activation(
        functional.relu, lambda dy, z: aten.threshold_backward(dy, z, 0), nn.ReLU, is_smooth=False
    ),
    "gelu": Activation(functional.gelu, aten.gelu_backward, nn.GELU, (("approximate", "none"),)),
}


def activate(z: Tensor, name: str | None) -> Tensor:
    return z if name is None else ACTIVATIONS[name].function(z)
