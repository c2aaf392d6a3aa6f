"""Seeing which kernels ran, and steering which do."""

import contextlib
import functools
from unittest import mock

import torch

from normsurgery import backends, dispatch
from normsurgery.backends import self_check
from normsurgery.backends.on_triton import constants
from normsurgery.backends.on_triton.launch import recording
from normsurgery.backends.variants import Variant

LOOPS = {"group_partial_moments", "group_apply", "group_partial_sums", "group_input_gradient", "row_backward"}


class _Names(list):
    def append(self, launch):
        super().append(launch.name)  # not the launch, which would keep its tensors alive


@contextlib.contextmanager
def kernels_run():
    with recording(_Names()) as names:
        yield names


class _Dtypes(list):
    def __init__(self, pointer):
        self.pointer = pointer

    def append(self, launch):
        if self.pointer in launch.operands:
            super().append(launch.operands[self.pointer].dtype)


def dtypes_of(pointer):
    """A context that yields the dtype of that operand in each launch which has it."""
    return recording(_Dtypes(pointer))


def forget_plans():
    """After a change to something that routes and plans take for fixed."""
    dispatch.known_plans.clear()
    backends._chosen.cache_clear()


@contextlib.contextmanager
def replanned(patch):
    try:
        with patch as patched:
            forget_plans()
            yield patched
    finally:
        forget_plans()


def with_variants_of_its_own():
    """For a planted fault, since a kernel that fails its first check is never used again."""
    return replanned(mock.patch.object(constants, "_shared", functools.cache(constants.Constants)))


@contextlib.contextmanager
def with_planted_fault(planner, of_dy=torch.clone, of_saved=torch.clone):
    """Its backward kernels get another gradient, or other saved values."""
    backward = planner.backward

    def faulty(self, saved, arriving):
        dy = self.on_operators(of_dy, (arriving.y,), arriving.y.dtype)
        values = self.on_operators(of_saved, (saved.values,), saved.values.dtype)
        return backward(self, saved._replace(values=values), arriving._replace(y=dy))

    with with_variants_of_its_own(), mock.patch.object(planner, "backward", faulty):
        yield


@contextlib.contextmanager
def checking_every_launch():
    """As if each launch were its kernel's first. Yields the verdicts."""
    verdicts, real = [], self_check.compare

    def compare(*arguments):
        verdicts.append(real(*arguments))
        return verdicts[-1]

    never = property(lambda variant: False, lambda variant, value: None)
    unproven = mock.patch.object(Variant, "is_proven", never)
    with replanned(unproven), mock.patch.object(self_check, "compare", compare):
        yield verdicts


def fused_in_kernels(model, *inputs, **keywords):
    """The activation of each GroupNorm launch in one forward pass."""
    with recording() as launches:
        model(*inputs, **keywords)
    return [n.constants.fields.activation for n in launches if n.name in ("group_forward", "group_apply")]
