"""The activations that a norm can run in its own kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

aten = torch.ops.aten


class Activation(NamedTuple):
    function: Callable[..., Tensor]  # of `torch.nn.functional`
    gradient: Callable[..., Tensor]  # of the activation's input, from dy and that input
    module: type[nn.Module]
    settings: tuple[tuple[str, object], ...] = ()  # keywords of both functions, and attributes of the module
    # Where this is false, the slope jumps at zero, and 8-bit codes have to stay on their side of that.
    is_smooth: bool = True
    has_slope: bool = False  # `negative_slope` is one more of those keywords


ACTIVATIONS = {
    "silu": Activation(functional.silu, aten.silu_backward, nn.SiLU),
    "relu": Activation(
        functional.relu, lambda dy, z: aten.threshold_backward(dy, z, 0), nn.ReLU, is_smooth=False
    ),
    "gelu": Activation(functional.gelu, aten.gelu_backward, nn.GELU, (("approximate", "none"),)),
    "gelu_tanh": Activation(functional.gelu, aten.gelu_backward, nn.GELU, (("approximate", "tanh"),)),
    "mish": Activation(functional.mish, aten.mish_backward, nn.Mish),
    "leaky_relu": Activation(
        functional.leaky_relu,
        lambda dy, z, negative_slope: aten.leaky_relu_backward(dy, z, negative_slope, False),
        nn.LeakyReLU,
        is_smooth=False,
        has_slope=True,
    ),
}


class Gate(NamedTuple):
    function: Callable[[Tensor], Tensor]
    # It gives the gate's gradient, from that of the function's result and from the gate.
    gradient: Callable[[Tensor, Tensor], Tensor]


GATES = {
    "silu": Gate(functional.silu, aten.silu_backward),
    "sigmoid": Gate(torch.sigmoid, lambda dy, gate: aten.sigmoid_backward(dy, gate.sigmoid())),
    # With these two, a gate is a scale for every element.
    "one_plus": Gate(lambda gate: 1 + gate, lambda dy, gate: dy),
    "identity": Gate(lambda gate: gate, lambda dy, gate: dy),
}
GATE_ACTIVATIONS = ("silu", "sigmoid")  # that a caller may ask for


def gated(values: Tensor, gate: Tensor, gate_activation: Any) -> Tensor:
    """Multiply by the activated gate, in fp32 or wider."""
    wide = torch.promote_types(torch.promote_types(values.dtype, gate.dtype), torch.float32)
    return values.to(wide) * GATES[gate_activation].function(gate.to(wide))


def activate(z: Tensor, chosen: Any) -> Tensor:
    """Apply the activation of `chosen`, which is a `Call` or a `Spec`."""
    return z if chosen.activation is None else ACTIVATIONS[chosen.activation].function(z, **_keywords(chosen))


def through_activation(dy: Tensor, z: Tensor, chosen: Any) -> Tensor:
    """Return the gradient of the activation's input `z`."""
    return ACTIVATIONS[chosen.activation].gradient(dy, z, **_keywords(chosen))


def _keywords(chosen: Any) -> dict[str, Any]:
    row = ACTIVATIONS[chosen.activation]
    return {"negative_slope": chosen.negative_slope} if row.has_slope else dict(row.settings)
