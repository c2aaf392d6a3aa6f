"""Surgery changes how norms compute, and nothing else."""

import copy
import functools
import io
import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import normsurgery
from helpers.models import DEVICE, autocast, randomised, small_images, small_net, step
from helpers.processes import ROOT
from helpers.results import assert_identical, assert_same
from normsurgery import (
    LowPrecisionLayerNorm,
    NormSurgeryWarning,
    OptionError,
    apply_low_precision_norm,
    restore_torch_norms,
    summary,
)


def statuses(model):
    return {entry.name: entry.status for entry in summary(model)}


def taken(model):
    return {name for name, status in statuses(model).items() if status != "skipped"}


def state(model):
    return [(type(module), dict(vars(module))) for module in model.modules()]


def two_parts():
    return nn.ModuleDict({"unet": small_net(), "vae": small_net()})


def test_same_function_and_same_objects(backend):
    model = small_net().eval()
    model[1].note, model[5].weight.requires_grad = "kept", False
    expected, modules, parameters = (
        step(model, small_images()),
        list(model.modules()),
        model.state_dict(keep_vars=True),
    )
    assert apply_low_precision_norm(model, backend=backend) is model
    assert_same(step(model, small_images()), expected)
    assert statuses(model) == {"1": "fused", "5": "taken", "7": "taken"}
    assert list(model.modules()) == modules and not any(module.training for module in modules)
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [
        (k, id(v)) for k, v in parameters.items()
    ]
    assert model[1].note == "kept" and model[5].weight.grad is None


def test_restore_leaves_no_trace():
    model = small_net()
    before = state(model)
    apply_low_precision_norm(model, recompute_output=True, exclude="7")
    assert state(model) != before
    assert state(restore_torch_norms(model)) == before


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"attribute": "unet"}, "unet.1 unet.5 unet.7"),
        ({"attribute": "unet", "groupnorm": False}, "unet.5 unet.7"),
        ({"layernorm": False, "rmsnorm": False}, "unet.1 vae.1"),
        ({"include": "*.5"}, "unet.5 vae.5"),
        ({"include": ["vae"], "exclude": ("*.[17]",)}, "vae.5"),
        ({"attribute": "vae", "exclude": ["1", "vae.5"]}, "vae.7"),
        ({"attribute": "vae.7"}, "vae.7"),
        ({"enabled": False}, ""),
    ],
)
def test_selection(options, expected):
    assert taken(apply_low_precision_norm(two_parts(), **options)) == set(expected.split())


def test_applying_again_replaces_the_options():
    model = apply_low_precision_norm(two_parts(), save_format="int8")
    apply_low_precision_norm(model, attribute="unet", layernorm=False, fuse_activation=False)
    assert type(model.unet) is nn.Sequential and type(model.unet[5]) is nn.LayerNorm
    assert (model.unet[1].low_precision.save_format, model.vae[1].low_precision.save_format) == (
        "half",
        "int8",
    )
    assert summary(model)["unet.5"].reason == "layernorm is off"
    assert not taken(apply_low_precision_norm(model, enabled=False))


def test_shared_norms_and_tied_weights(backend):
    norm, twin = nn.LayerNorm(8), nn.LayerNorm(8)
    twin.weight = norm.weight
    model = randomised(nn.Sequential(norm, nn.Linear(8, 8), norm, nn.Tanh(), twin))
    x = torch.randn(3, 8, device=DEVICE)
    expected = step(model, x)
    assert taken(apply_low_precision_norm(model, exclude="2")) == {"4"}  # by its second name
    assert_same(step(apply_low_precision_norm(model, backend=backend), x), expected)
    assert model[0] is model[2] and model[4].weight is norm.weight


def test_hooks_keep_firing(backend):
    model, calls = small_net(), []
    model[1].register_forward_hook(lambda module, args, y: y + 1)
    model[5].register_forward_pre_hook(lambda module, args: args[0].flip(-1))
    model[7].register_full_backward_hook(lambda *_: calls.append("module"))
    model[7].weight.register_hook(lambda _: calls.append("weight"))
    expected = step(model, small_images())
    assert_same(step(apply_low_precision_norm(model, backend=backend), small_images()), expected)
    assert sorted(calls) == ["module", "module", "weight", "weight"]


def test_an_optimizer_with_groups_and_state_needs_no_repair(backend):
    def train(swap):
        torch.manual_seed(0)
        model = small_net()
        groups = [
            {"params": [p for p in model.parameters() if p.dim() == 1], "lr": 0.01},
            {"params": [p for p in model.parameters() if p.dim() > 1]},
        ]
        optimizer = torch.optim.SGD(groups, 0.001, momentum=0.9)
        for index in range(4):
            if swap and index == 2:
                apply_low_precision_norm(model, backend=backend)
            step(model, small_images())
            optimizer.step()
        return [model[1].weight, *model.parameters()]

    assert_same(train(True), train(False), 1e-6)


def test_a_bf16_model(backend):
    model = small_net().bfloat16()
    expected = step(copy.deepcopy(model).float(), small_images().bfloat16().float())
    found = step(apply_low_precision_norm(model, backend=backend), small_images().bfloat16())
    assert {t.dtype for t in found} == {torch.bfloat16}
    assert_same(found, expected, 0.02)


def test_a_model_on_the_meta_device():
    model, real = apply_low_precision_norm(small_net().to("meta")), small_net()
    assert model(small_images().to("meta")).shape == (4, 5)
    model.to_empty(device=DEVICE).load_state_dict(real.state_dict())
    assert_same(step(model, small_images()), step(real, small_images()))


@pytest.mark.parametrize(
    ("norm", "keyword"),
    [
        (nn.GroupNorm(2, 6), "input"),
        (nn.GroupNorm(2, 6, affine=False), "input"),
        (nn.LayerNorm((6, 4), bias=False), "input"),
        (nn.RMSNorm(4), "x"),
    ],
    ids=repr,
)
def test_a_norm_as_the_root_called_by_keyword(norm, keyword, backend):
    norm, x = randomised(copy.deepcopy(norm)), torch.randn(3, 6, 4, device=DEVICE)
    expected = norm(**{keyword: x})
    assert apply_low_precision_norm(norm, backend=backend) is norm and taken(norm) == {""}
    assert_same([norm(**{keyword: x})], [expected])
    with autocast():
        assert norm(x).dtype == torch.float32


class Clamped(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.clamp(-1e6, 1e6))


class ThirtyTwoWide(nn.LayerNorm):
    def __init__(self):
        super().__init__(32)


def test_what_is_not_the_stock_norm_is_skipped_with_the_reason():
    model = nn.Sequential(
        Clamped(32),
        nn.LayerNorm(32),
        nn.LayerNorm(32),
        torch.jit.script(nn.LayerNorm(32)),
        ThirtyTwoWide(),
    )
    parametrize.register_parametrization(model[1], "weight", nn.Softplus())
    model[2].forward = torch.tanh
    x = torch.randn(2, 32, 32)
    expected = model(x)
    reasons = [entry.reason for entry in summary(apply_low_precision_norm(model))]
    assert all(
        word in reason
        for word, reason in zip(("uses clamp", "parametrized", "instance", "scripted"), reasons)
    )
    assert taken(model) == {"4"} and isinstance(model[4], ThirtyTwoWide)
    assert_same([model(x)], [expected])
    assert type(restore_torch_norms(pickle.loads(pickle.dumps(model[4])))) is ThirtyTwoWide


@pytest.mark.parametrize(
    "change", [restore_torch_norms, lambda model: apply_low_precision_norm(model, rmsnorm=False)]
)
def test_a_wrapper_that_holds_the_swapped_forward_outlives_restoring(change):
    model = small_net()
    expected = step(model, small_images())
    apply_low_precision_norm(model)
    for module in (model, model[1], model[7]):  # as accelerate's hooks do
        module.forward = functools.partial(module.forward)
    assert_same(step(change(model), small_images()), expected)


def test_a_parents_init_subclass_is_not_run():
    registry = []

    class Registered(nn.Sequential):
        def __init_subclass__(cls, name):
            registry.append(name)

    class Net(Registered, name="net"):
        pass

    model = apply_low_precision_norm(Net(nn.GroupNorm(2, 8), nn.SiLU()), recompute_output=True)
    assert statuses(model) == {"0": "fused"} and registry == ["net"]


def test_a_graph_module_keeps_its_own_class():
    traced = torch.fx.symbolic_trace(small_net())
    cls = type(traced)
    assert type(apply_low_precision_norm(traced, recompute_output=True)) is cls and len(taken(traced)) == 3


def test_changing_the_kept_input_in_place_is_explained(backend):
    x = torch.randn(2, 8, device=DEVICE, requires_grad=True).bfloat16()
    x += apply_low_precision_norm(nn.RMSNorm(8, device=DEVICE), backend=backend, output_dtype="autocast")(x)
    with pytest.raises(RuntimeError, match="keeps its input itself"):
        x.sum().backward()


def test_parametrizing_after_surgery():
    norm = apply_low_precision_norm(nn.LayerNorm(4))
    parametrize.register_parametrization(norm, "weight", nn.Softplus())
    x = torch.randn(2, 4)
    assert_same([norm(x)], [restore_torch_norms(norm)(x)])
    assert type(parametrize.remove_parametrizations(norm, "weight")) is nn.LayerNorm


def through_torch_save(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_copies_are_swapped_and_independent(duplicate, backend):
    model = apply_low_precision_norm(small_net(), backend=backend, save_format="int8")
    twin, expected = duplicate(model), step(model, small_images())
    restore_torch_norms(model)
    assert statuses(twin)["1"] == "fused"
    assert_identical(step(twin, small_images()), expected)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2), {}, "has no GroupNorm"),
        (nn.LayerNorm(2), {"layernorm": False}, "was swapped: layernorm is off"),
        (nn.Sequential(nn.LayerNorm(2)), {"exclude": "head.*"}, "'head.*' matches no norm"),
    ],
)
def test_warnings(model, options, message):
    with pytest.warns(NormSurgeryWarning, match=message):
        apply_low_precision_norm(model, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupnrom": True}, "Did you mean 'groupnorm'"),
        ({"layernorm": "false"}, "layernorm must be true or false"),
        ({"backend": "cuda"}, "Choose from: auto, triton, torch"),
        ({"scale_dtype": torch.float64}, "scale_dtype cannot be"),
        ({"exclude": [1]}, "exclude must be a glob"),
        ({"attribute": "unte"}, "Did you mean 'unet'"),
        ({"attribute": "unet.1.weight"}, "no submodule 'weight'"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    model = apply_low_precision_norm(two_parts(), rmsnorm=False)
    before = state(model)
    with pytest.raises(OptionError, match=message):
        apply_low_precision_norm(model, **options)
    assert state(model) == before


def test_a_model_pickled_by_the_first_release_opens_whole():
    model, x, expected = torch.load(ROOT / "tests/stored/model-0.1.0.pt", weights_only=False)
    assert statuses(model) == {"0": "fused", "2": "taken", "4": "taken"}
    assert (model[2].low_precision.save_format, model[2].low_precision.recompute_output) == ("int8", True)
    assert_same([model(x)], [expected])


def test_something_that_is_not_a_model():
    with pytest.raises(TypeError, match="not OrderedDict"):
        apply_low_precision_norm(small_net().state_dict())


def test_modules_can_be_built_directly(backend):
    norm, x = (
        normsurgery.LowPrecisionGroupNorm(2, 4, eps=0.1, backend=backend, device=DEVICE),
        torch.randn(2, 4, 3, device=DEVICE),
    )
    assert_same([norm(x)], [torch.group_norm(x, 2, eps=0.1)])


def test_a_subclass_of_ours_gets_its_own_options_back():
    class Lean(normsurgery.LowPrecisionLayerNorm):
        pass

    model = nn.Sequential(Lean(8, save_format="int8"), nn.LayerNorm(8))
    for _ in range(2):
        assert apply_low_precision_norm(model)[0].low_precision.save_format == "half"
        assert apply_low_precision_norm(model, exclude="0")[0].low_precision.save_format == "int8"
    assert type(normsurgery.restore_torch_norms(model)[0]) is Lean
    assert model[0].low_precision.save_format == "int8"


def test_summary_prints_a_table():
    report = summary(apply_low_precision_norm(small_net(), exclude="7"))
    assert "| 7 | RMSNorm | skipped | excluded by '7' |" in " ".join(str(report).split())
    assert str(report).endswith("2 of 3 norms taken, 1 of them fused; 1 skipped")
    assert re.search("<td>with silu *</td>", report._repr_html_())


def test_summary_prints_equal_norms_in_one_row_with_the_skipped_first():
    blocks = [nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()) for _ in range(5)]
    report = summary(apply_low_precision_norm(nn.Sequential(*blocks), exclude="4"))
    _, _, first, second, _ = str(report).splitlines()
    assert "4.0" in first and "skipped" in first and "0.0 and 3 more" in second and "fused" in second
    assert [entry.name for entry in report] == ["0.0", "1.0", "2.0", "3.0", "4.0"]
    assert report[-1] is report["4.0"]


def test_options_that_are_not_the_default_can_be_seen():
    model = apply_low_precision_norm(small_net())
    assert "save_format" not in repr(model) and "options" not in str(summary(model))
    apply_low_precision_norm(model, save_format="int8", output_dtype="autocast")
    shown = "save_format='int8', output_dtype='autocast'"
    assert repr(model).count(shown) == str(summary(model)).count(shown) == 3
    assert summary(model)[0].options == shown
    assert repr(LowPrecisionLayerNorm(4, recompute_output=True)).endswith("True, recompute_output=True)")
