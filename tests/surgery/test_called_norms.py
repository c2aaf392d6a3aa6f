"""Norms that a model calls as functions."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from helpers.launches import dtypes_of, kernels_run
from helpers.models import DEVICE, randomised, step
from helpers.results import assert_same
from normsurgery import (
    NormSurgeryWarning,
    apply_low_precision_norm,
    audit,
    estimate,
    restore_torch_norms,
    summary,
)
from normsurgery.backends.on_triton.launch import recording
from normsurgery.tools.memory import live_bytes

BF16 = torch.bfloat16


def norm(x):
    return functional.rms_norm(x, (x.size(-1),))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)
        self.weight, self.bias = nn.Parameter(torch.ones(64)), nn.Parameter(torch.zeros(64))


class Helper(Base):
    def forward(self, x):
        return self.last(norm(self.first(x)))


class Method(Base):
    def normalised(self, x):
        return torch.layer_norm(x, [64], bias=self.bias, weight=self.weight)

    def forward(self, x):
        h = self.normalised(x + self.first(x))
        return self.last(functional.gelu(h))


class AutocastOff(Base):
    def forward(self, x):
        h = self.first(x)
        with torch.autocast(x.device.type, enabled=False):
            h = functional.layer_norm(h, (64,), self.weight.to(h.dtype), self.bias.to(h.dtype))
        return self.last(h)


class Held(Base):
    def __init__(self):
        super().__init__()
        self.normalise, self.act = functional.group_norm, functional.silu

    def forward(self, x):
        h = self.first(x).transpose(1, 2).contiguous()
        if self.training:
            h = self.normalise(input=h, num_groups=4, weight=self.weight, bias=self.bias)
        return self.last(self.act(h).transpose(1, 2))


class Checkpointed(Base):
    def forward(self, x):
        def inner(h):
            """It runs again in backward."""
            h = functional.layer_norm(h, (64,)) * (1 + gain) + self.bias
            return self.last(h)

        gain = x[:, :1].tanh()
        return checkpoint(inner, self.first(x), use_reentrant=False)


class Addcmul(Base):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)

    def forward(self, x, shift_is_a_number=False):
        shift = x.new_ones(()) if shift_is_a_number else x[:, 1:2]
        return self.last(functional.silu(torch.addcmul(shift, self.norm(self.first(x)), x[:, :1] + 1)))


def batch():
    return torch.randn(4, 16, 64, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def pair(cls, **options):
    stock = randomised(cls())
    return apply_low_precision_norm(copy.deepcopy(stock), **options), stock


@pytest.mark.slow
@pytest.mark.each_value_once
@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
@pytest.mark.parametrize(
    ("cls", "name", "fused_with"),
    [
        (Helper, "rms_norm()", ()),
        (Method, "layer_norm()", ("gelu",)),
        (AutocastOff, "layer_norm()", ()),
        (Held, "group_norm()", ("silu",)),
        (Checkpointed, "layer_norm()", ("scale", "shift")),
        (Addcmul, "norm", ("scale", "shift", "silu")),
    ],
)
def test_they_run_on_the_kernels_and_give_stocks_results(cls, name, fused_with, dtype):
    model, stock = pair(cls, backend="triton")
    (entry,) = summary(model)
    assert (entry.name, entry.fused_with) == (name, fused_with) and entry.reason
    for _ in range(2):
        with recording() as launches:
            found = step(model, batch(), dtype=dtype)
        assert_same(found, step(stock, batch(), dtype=dtype), 0.02 if dtype else 1e-4)
        fields = launches[0].constants.fields
        assert fields.activation == next((step for step in fused_with if step.endswith("lu")), "none")
        assert (fields.modulates or fields.per_sample) == ("scale" in fused_with)


def test_an_addcmul_that_does_not_fit_runs_as_written(kernels):
    model, stock = pair(Addcmul, backend="triton")
    assert_same(step(model, batch(), True), step(stock, batch(), True))


def test_a_branch_without_the_call_is_stocks():
    model, stock = pair(Held, backend="triton")
    with kernels_run() as launched:
        assert torch.equal(model.eval()(batch()), stock.eval()(batch())) and not launched


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({}, [True, True]),
        ({"fuse_activation": False}, [True, True]),
        ({"rmsnorm": False}, [False, True]),
        ({"exclude": "1"}, [True, False]),
        ({"include": "*.layer_norm()"}, [False, True]),
    ],
    ids=str,
)
def test_the_options_select_them(options, taken):
    model = apply_low_precision_norm(
        nn.Sequential(Helper(), Method()).to(DEVICE), backend="triton", **options
    )
    assert [entry.status != "skipped" for entry in summary(model)] == taken
    with recording() as launches:
        model(batch())
    assert [launch.constants.fields.centred for launch in launches] == [
        kind for kind in (0, 1) if taken[kind]
    ]
    assert all(launch.constants.fields.activation == "none" for launch in launches) == (
        not taken[1] or "fuse_activation" in options
    )


def test_with_int8_and_recompute_a_linear_layer_after_one_keeps_a_byte():
    x = torch.randn(64, 64, 64, device=DEVICE, dtype=BF16)
    model, stock = (each.bfloat16() for each in pair(Helper, save_format="int8", recompute_output=True))
    model(x).sum().backward()
    ours, stocks = (live_bytes(lambda each=each: each(x).sum())[1] / x.numel() for each in (model, stock))
    assert ours <= 1.25 and stocks >= 4


def test_an_output_has_16_bits_only_where_its_readers_round():
    class Stream(Base):
        def forward(self, x):
            return self.last(functional.layer_norm(x, (64,))) + norm(x)

    model, _ = pair(Stream, backend="triton")
    step(model, batch(), dtype=BF16)
    with dtypes_of("y_ptr") as dtypes:
        step(model, batch(), dtype=BF16)
    assert dtypes == [BF16, torch.float32]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_keep_them_and_restoring_leaves_nothing(copied, kernels):
    model, stock = pair(Method, backend="triton")
    assert_same(step(copied(model), batch()), step(stock, batch()))
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert vars(restore_torch_norms(model)).keys() == vars(stock).keys()


@pytest.mark.both_stacks("each Dynamo traces other Python")
@pytest.mark.parametrize("cls", [Method, Checkpointed])
def test_they_compile_into_one_graph(cls, kernels):
    model, stock = pair(cls, backend="triton")
    torch.compiler.reset()
    assert_same(
        step(torch.compile(model, fullgraph=True, backend="aot_eager"), batch()), step(stock, batch()), 1e-4
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripts_and_exports_hold_stock_operators():
    model, stock = pair(Helper, backend="triton")
    with kernels_run() as launched:
        for exported in (torch.jit.script(model), torch.export.export(model, (batch(),)).module()):
            assert torch.equal(exported(batch()), stock(batch())) and not launched


def test_arguments_that_torch_refuses_get_its_error():
    class Wrong(Base):
        def forward(self, x):
            return functional.layer_norm(x, 64)

    with pytest.raises(TypeError, match="normalized_shape"):
        pair(Wrong)[0](batch())


def test_code_without_source_is_listed_with_the_reason():
    space = {"nn": nn, "functional": functional}
    exec("class Typed(nn.Module):\n def forward(self, x): return functional.rms_norm(x, (64,))", space)
    with pytest.warns(NormSurgeryWarning, match="No norm"):
        (entry,) = summary(apply_low_precision_norm(space["Typed"]()))
    assert (entry.status, entry.reason) == ("skipped", "Typed.forward has no source that can be rewritten")


def test_a_hook_that_costs_nothing_gets_no_warning():
    model = apply_low_precision_norm(nn.Sequential(nn.LayerNorm(64), nn.SiLU(), nn.Linear(64, 64)).to(DEVICE))
    model[2].register_forward_pre_hook(lambda *_: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(model, batch())
    assert not [w for w in caught if w.category is NormSurgeryWarning]


def test_group_offloading_after_surgery_gets_one_warning():
    vae = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=[32]).eval()
    apply_low_precision_norm(vae).enable_group_offload(torch.device(DEVICE), offload_type="leaf_level")
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        for _ in range(2):
            vae.decode(torch.randn(1, 4, 4, 4, device=DEVICE))
    (message,) = [str(w.message) for w in caught if w.category is NormSurgeryWarning]
    assert "a wrapper around its forward" in message and not summary(vae).counts["fused"]


def test_estimate_and_audit_cover_them():
    report = estimate(Helper(), lambda model: model(torch.randn(8, 64)).sum(), progress=False)
    assert [(norm.name, norm.on_kernels) for norm in report.norms] == [
        ("rms_norm()", 1)
    ] and not report.functional_calls
    checked = audit(Helper().to(DEVICE), lambda model: model(batch()).square().mean(), progress=False)
    assert not checked.exclude and "surgery" in checked.comparisons


@pytest.mark.parametrize("hooked", [0, 1, 2], ids=["norm", "activation", "consumer"])
def test_a_hook_that_costs_the_saving_gets_one_warning(hooked):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU(), nn.Linear(64, 64)).to(DEVICE)
    apply_low_precision_norm(model, recompute_output=True)[1 + hooked].register_full_backward_hook(
        lambda *_: None
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(model, batch()), step(model, batch())
    assert [str(w.message)[:16] for w in caught if w.category is NormSurgeryWarning] == ["A hook on a norm"]
