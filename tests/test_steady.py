"""A steady call is short, and a plan that was kept for one call never serves another that it does not fit."""

from unittest import mock

import pytest
import torch
from torch import nn

from helpers import compiled_work, module_series
from helpers.launches import forget_plans
from helpers.models import DEVICE, small_images, small_net, step
from helpers.module_series import CHANGES, OwnNorm, mismatches
from helpers.results import assert_identical
from helpers.selection import long
from normsurgery import _compat, apply_low_precision_norm, dispatch, functional, steady
from normsurgery.core import kept, routes
from normsurgery.spec import layouts

UNDER_HOOKS = {"saved layout": "dense"}  # it leaves the plans that misaligned saved tensors must not find
MISALIGNED = [{f"{tensor} layout": "misaligned"} for tensor in ("weight", "added", "gradient", "saved")]


@pytest.mark.both_stacks("each torch has its own guards on tensors")
def test_each_call_of_a_series_matches_a_fresh_models():
    assert mismatches("torch") == []


@pytest.mark.parametrize(
    "changes", [[UNDER_HOOKS, *MISALIGNED, {"eps": 0.5}], *long(CHANGES)], ids=["some", "all"]
)
def test_the_series_on_the_compiled_kernels(changes, uninterpreted):
    if DEVICE == "cuda":
        assert mismatches("triton", changes) == []
    else:
        found, launches = uninterpreted(module_series.mismatches_as_ptx, changes)
        assert found == [] and launches


def forgetting(is_forgotten):
    """The keys lack each setting for which this holds."""
    find = kept.find

    def blanked(key):
        return tuple(
            None if is_forgotten(part) else blanked(part) if type(part) is tuple else part for part in key
        )

    return mock.patch.object(kept, "find", lambda table, key, *operands: find(table, blanked(key), *operands))


def forgetting_the_steps():
    """A norm keeps one plan for all the steps that may follow it."""

    class Plans(dict):
        def get(self, key):
            return super().get(key[1:])

        def __setitem__(self, key, plan):
            super().__setitem__(key[1:], plan)

    def be_kept(known, keep):
        known.plans = Plans()
        keep(known)

    return mock.patch.object(steady.KnownCall, "be_kept", be_kept)


def guarding_only(*facts):
    def guard(tensors):
        def described(given):
            return [[fact(tensor) for fact in facts] for tensor in given]

        known = described(tensors)
        return lambda *given: described(given) == known

    return mock.patch.object(_compat, "tensor_guard", guard)


def as_seen_by_kept(**replaced):
    return mock.patch.object(kept, "torch", mock.Mock(wraps=torch, **replaced))


FACTS = {
    "dtype": lambda tensor: tensor.dtype,
    "strides": lambda tensor: tensor.is_contiguous(),
    "shape": lambda tensor: tensor.shape,
    "gradient": lambda tensor: tensor.requires_grad,
    "sign": lambda tensor: tensor.is_neg(),
    "autocast": lambda tensor: torch.is_autocast_enabled(DEVICE),
}
# Each takes one guard out, and names the change that then has to be noticed.
WITHOUT_A_GUARD = {
    **{
        name: (lambda name=name: guarding_only(*(f for other, f in FACTS.items() if other != name)), changed)
        for name, changed in {
            "dtype": "dtype",
            "strides": "layout",
            "shape": "shape",
            "gradient": "is trained",
            "sign": "layout",
        }.items()
    },
    "grad mode": (lambda: as_seen_by_kept(is_grad_enabled=lambda: True), "grad"),
    "autocast dtype": (lambda: as_seen_by_kept(get_autocast_dtype=lambda device: torch.bfloat16), "autocast"),
    "eps": (lambda: forgetting(lambda part: type(part) is float), "eps"),
    "groups": (lambda: forgetting(lambda part: type(part) is int), "groups"),
    "activation": (forgetting_the_steps, "activation"),
    "patches": (lambda: forgetting(callable), "patch"),
    "hooks": (
        lambda: mock.patch("normsurgery.surgery.fuse.waiting.has_hooks_or_wrapper", lambda module: False),
        "hook",
    ),
}


@pytest.mark.parametrize("guard", WITHOUT_A_GUARD)
def test_the_series_fails_without_any_one_guard(guard):
    without, changed = WITHOUT_A_GUARD[guard]
    assert mismatches("torch", [change for change in CHANGES if changed in change], without)


@pytest.mark.skipif(DEVICE == "cuda", reason="a misaligned access would end the CUDA context")
def test_the_series_fails_without_the_guard_on_alignment(uninterpreted):
    """Only a compiled kernel minds."""
    assert uninterpreted(module_series.mismatches_as_ptx, [UNDER_HOOKS, *MISALIGNED], 1)[0] == MISALIGNED


def test_a_plan_is_not_used_on_another_device():
    model = apply_low_precision_norm(nn.Sequential(nn.LayerNorm(8), nn.SiLU()).to(DEVICE))
    model(torch.randn(2, 8, device=DEVICE))
    assert model.to("meta")(torch.empty(2, 8, device="meta")).is_meta


def test_a_steady_step_plans_nothing(monkeypatch, backend):
    model = apply_low_precision_norm(small_net(), backend=backend)
    expected = [step(model, small_images()) for _ in range(2)][-1]
    for module, name in (
        (routes, "choose"),
        (dispatch, "plan_of"),
        (steady.KnownCall, "__init__"),
        (layouts, "dense_saved"),
    ):
        monkeypatch.setattr(module, name, None)
    assert_identical(step(model, small_images()), expected)


class CallsTorch(nn.Module):
    def forward(self, x):
        return nn.functional.layer_norm(x, (16,))


WAYS_TO_CALL = {
    "module": lambda backend: apply_low_precision_norm(nn.LayerNorm(16).to(DEVICE), backend=backend),
    "hand-written class": lambda backend: apply_low_precision_norm(OwnNorm().to(DEVICE), backend=backend),
    "torch's function": lambda backend: apply_low_precision_norm(CallsTorch(), backend=backend),
    "functional": lambda backend: lambda x: functional.layer_norm(x, (16,), backend=backend),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_each_way_to_call_a_norm_keeps_its_plan(way, mode, backend, monkeypatch):
    norm, x = WAYS_TO_CALL[way](backend), torch.randn(4, 16, device=DEVICE, requires_grad=True)
    forget_plans()
    with mode(), mock.patch.object(routes, "choose", wraps=routes.choose) as choose:
        expected = norm(x)
        assert choose.called
        choose.reset_mock()
        # A norm that kept nothing would still find its route in the table of `dispatch`.
        monkeypatch.setattr(steady.KnownCall, "__init__", None)
        assert torch.equal(norm(x), expected)
        assert not choose.called


def test_ever_new_shapes_do_not_fill_the_memory():
    norm = apply_low_precision_norm(nn.LayerNorm(8).to(DEVICE), backend="torch")
    with torch.no_grad():
        for rows in range(1, kept.MOST_KEYS + 50):
            norm(torch.ones(rows, 8, device=DEVICE))
    assert 0 < len(norm.low_precision.record.calls) <= kept.MOST_KEYS


def test_a_fused_group_norm_makes_few_python_calls(uninterpreted):
    assert 10 < len(uninterpreted(compiled_work.python_calls_of_a_fused_group_norm)) <= 30
