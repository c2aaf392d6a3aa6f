"""The backend for fake tensors: it allocates what the kernels return, and computes nothing."""

from __future__ import annotations

from torch import Tensor

from normsurgery.backends.allocation import Allocator
from normsurgery.backends.contract import Backend
from normsurgery.listeners import LISTENERS
from normsurgery.spec import Gradients, Inputs, Outputs, Parameters, Saved, Spec


class OnFake(Backend):
    def __init__(self, spec: Spec, like: Tensor) -> None:
        # A tensor that is fake makes fake ones even outside its mode. An empty one holds no memory meanwhile.
        self.spec, self.like = spec, like.new_empty(0)
        self.new = Allocator(spec, self.like.new_empty_strided)

    def forward(self, inputs: Inputs, parameters: Parameters) -> tuple[Outputs, Saved]:
        total = self.new.like_input() if self.spec.has_residual else None
        source = self.new.source(inputs.x if total is None else total, inputs, parameters)
        saved = self.new.saved(source)
        if total is not None:
            _move(inputs.x, inputs.residual)
        if saved is not source:
            _move(source.values)
        return Outputs(self.rebuild(saved), total), saved

    def backward(self, saved: Saved, arriving: Outputs) -> Gradients:
        gradients = self.new.gradients()
        _move(*saved, *arriving, *gradients)
        return gradients

    def rebuild(self, saved: Saved) -> Tensor:
        y = self.new.y()
        _move(*saved, y)
        return y


def _move(*tensors: Tensor | None) -> None:
    for listener in LISTENERS:
        listener.moved(*tensors)
