"""Subclasses of torch's norms that run on the backends, and script to stock operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from normsurgery.core.arguments import Call
from normsurgery.dispatch import dispatch
from normsurgery.options import KEYWORDS, ComputeOptions, compute_options

__all__ = ["LowPrecisionGroupNorm", "LowPrecisionLayerNorm", "LowPrecisionRMSNorm"]


class LowPrecision:
    """The mark of a norm that surgery has taken. Its only state is `low_precision`, the options."""

    __jit_ignored_attributes__ = ("low_precision",)
    low_precision = ComputeOptions()


class _TakesOptions(LowPrecision):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The arguments of torch's class, and the keyword options of `normsurgery.functional`."""
        options = compute_options({name: kwargs.pop(name) for name in KEYWORDS if name in kwargs})
        super().__init__(*args, **kwargs)
        self.low_precision = options


# TorchScript compiles only the `is_scripting` branch of each `forward`, so the live module is left alone.


class LowPrecisionGroupNorm(_TakesOptions, nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        else:
            return self.forward_with(input, None)

    def forward_with(self, input: Tensor, activation: str | None) -> Tensor:
        """The norm, and `activation` after it in the same kernel."""
        call = Call("groupnorm", self.num_groups, self.weight, self.bias, self.eps, activation)
        return dispatch(input, call, self.low_precision)


class LowPrecisionLayerNorm(_TakesOptions, nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        else:
            call = Call("layernorm", self.normalized_shape, self.weight, self.bias, self.eps)
            return dispatch(input, call, self.low_precision)


class LowPrecisionRMSNorm(_TakesOptions, nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        else:
            return dispatch(
                x, Call("rmsnorm", self.normalized_shape, self.weight, None, self.eps), self.low_precision
            )


SWAPS: dict[type, type] = {
    nn.GroupNorm: LowPrecisionGroupNorm,
    nn.LayerNorm: LowPrecisionLayerNorm,
    nn.RMSNorm: LowPrecisionRMSNorm,
}
