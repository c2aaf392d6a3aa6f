"""All that a taken class reads is known, and the real call has the last word."""

import copy
import threading
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

from helpers.launches import kernels_run
from helpers.models import DEVICE, randomised
from helpers.norm_classes import ROWS, globals_of, module_of, swapped
from helpers.results import assert_same
from normsurgery import NormSpec, NormSurgeryWarning, apply_low_precision_norm, register_norm, summary
from normsurgery.surgery.recognition import real_call

CENTRED_IF = "x = x - x.mean(-1, keepdim=True) if {} else x\nreturn rms(x) * self.w"


def is_on_kernels(model, stock, x=None):
    """It asserts stock's result either way."""
    x = torch.randn(ROWS, device=DEVICE) + 0.7 if x is None else x
    with kernels_run() as launched:
        assert_same([model(x)], [stock(x)], 1e-4)
    return bool(launched)


def test_an_attribute_that_hides_a_method_of_every_module():
    stock = nn.ModuleList([module_of(CENTRED_IF.format("self.type == 'layer'"))])
    stock.append(copy.deepcopy(stock[0]))
    stock[0].type, stock[1].type = "rms", "layer"
    model = swapped(stock)
    assert [entry.kind for entry in summary(model)] == ["rmsnorm", "layernorm"]
    assert all(map(is_on_kernels, model, stock))


@pytest.mark.parametrize(
    ("condition", "change"),
    [
        ("config.gain > 1", lambda names: setattr(names["config"], "gain", 2)),
        ("GAIN > 1", lambda names: names.update(GAIN=2)),
        ("SETTINGS['gain'] > 1", lambda names: names["SETTINGS"].update(gain=2)),
        ("hasattr(config, 'centred')", lambda names: setattr(names["config"], "centred", True)),
    ],
)
def test_no_verdict_outlives_the_global_that_it_rested_on(condition, change):
    stock = module_of(CENTRED_IF.format(condition))
    first = swapped(stock)
    assert is_on_kernels(first, stock)
    change(globals_of(stock))
    assert not is_on_kernels(first, stock) and "something that it reads" in summary(first)[0].reason
    second = swapped(stock)
    assert is_on_kernels(second, stock) and summary(second)[0].kind == "layernorm"


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        ("os.environ.get('CENTRED')", "os.environ.get"),
        ("os.getenv('CENTRED')", "environ"),
        ("VARIABLE.get() > 1", "VARIABLE.get"),
        ("torch.is_autocast_enabled()", "is_autocast_enabled"),
    ],
)
def test_a_class_that_reads_what_cannot_be_followed_is_left_alone(condition, reason):
    stock = module_of(CENTRED_IF.format(condition), name="RMSNorm")
    model = swapped(nn.Sequential(stock, nn.LayerNorm(16)))
    assert summary(model)[0].status == "skipped" and reason in summary(model)[0].reason
    assert type(model[0]) is type(stock)


def test_an_attribute_that_arrives_later():
    stock = module_of("return rms(x) * self.w * getattr(self, 'multiplier', 1)")
    model = swapped(stock)
    assert is_on_kernels(model, stock)
    stock.multiplier = model.multiplier = 0.5
    assert not is_on_kernels(model, stock)


@pytest.mark.filterwarnings("ignore:.*runs its own forward")
@pytest.mark.parametrize(
    ("body", "shape", "spread"),
    [
        (
            "f = x.flatten(1)\nreturn F.normalize(f - f.mean(1, keepdim=True), dim=1).view_as(x)",
            (2, 3, 32, 32),
            1,
        ),
        (
            "return (x - x.mean((1, 2), keepdim=True)) / (x.std((1, 2), keepdim=True) + 1e-12)",
            (2, 80, 100),
            1,
        ),
        ("return F.normalize(x, dim=-1)", (2, 3, 400), 1),
        ("return self.w * x / (x.norm(2, dim=-1, keepdim=True) * 0.25 + 1e-8)", ROWS, 1e-8),
    ],
    ids=["unit length of a sample", "unbiased", "unit length of a row", "eps outside the root"],
)
def test_the_size_and_the_scale_of_the_probe_mislead_nothing(body, shape, spread):
    stock, x = module_of(body), torch.randn(shape, device=DEVICE) * spread
    assert_same([swapped(nn.Sequential(stock, nn.LayerNorm(1)))[0](x)], [stock(x)], 1e-4)


def doubling_wide_rows():
    """A description is a claim, and this one is true for the probe's narrow rows only."""
    stock = module_of("return rms(x) * (2 if x.shape[-1] > 100 else 1)")
    register_norm(type(stock), lambda module: NormSpec("rmsnorm", 1e-6))
    return stock


def test_a_class_that_differs_on_a_real_call_runs_its_own_code_and_says_so_once():
    stock = doubling_wide_rows()
    model, wide = swapped(stock), torch.randn(3, 200, device=DEVICE)
    assert is_on_kernels(model, stock)
    with pytest.warns(NormSurgeryWarning, match="runs its own forward from now on") as caught:
        assert not any([is_on_kernels(model, stock, wide), is_on_kernels(model, stock, wide)])
        assert not is_on_kernels(model, stock)
    assert sum("from now on" in str(warning.message) for warning in caught) == 1
    assert summary(model)[0].status == "skipped" and "real input" in summary(model)[0].reason


def test_the_real_call_is_compared_once_for_each_mode_and_width():
    model = swapped(module_of("return rms(x)"))
    with mock.patch.object(real_call, "_compared", wraps=real_call._compared) as compared:
        for training, rows, width in (
            (True, 9, 8),
            (True, 50, 8),
            (False, 9, 8),
            (True, 9, 24),
            (False, 7, 8),
        ):
            model.train(training)(torch.randn(rows, width, device=DEVICE))
    assert [tuple(call.args[3].x.shape) for call in compared.call_args_list] == [(4, 8), (4, 8), (4, 24)]


def test_a_class_that_names_itself_to_super():
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return super(self.__class__, self).forward(x)

    stock = randomised(nn.Sequential(Shifted(16), nn.LayerNorm(16)))
    model = swapped(stock)
    assert is_on_kernels(model, stock) and "super()" in summary(model)[0].reason


def test_the_random_state_of_the_process_is_never_set():
    """Restoring it would make another thread draw the same numbers again."""
    draws, stop = [], threading.Event()

    def prefetch():
        while not stop.wait(0.0005):
            draws.append(torch.randint(2**62, ()).item())

    model = nn.Sequential(*(module_of("return rms(x) * self.w") for _ in range(4)))
    thread = threading.Thread(target=prefetch)
    thread.start()
    try:
        apply_low_precision_norm(model)(torch.ones(ROWS, device=DEVICE))
    finally:
        stop.set()
        thread.join()
    assert summary(model).counts == {"taken": 4} and len(set(draws)) == len(draws) > 3


def test_surgery_under_init_empty_weights():
    accelerate = pytest.importorskip("accelerate")
    stock = module_of("return rms(x) * self.w")
    empty = copy.deepcopy(stock).to("meta")
    with accelerate.init_empty_weights():
        assert summary(apply_low_precision_norm(empty))[0].status == "taken"
    assert is_on_kernels(swapped(stock), stock)


def test_an_attribute_that_is_read_for_some_inputs_only():
    stock = module_of("return rms(x) * self.w * (getattr(self, 'gain', 1) if x.dim() == 2 else 1)")
    model, x = swapped(stock), torch.randn(3, 16, device=DEVICE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NormSurgeryWarning)
        is_on_kernels(model, stock, x)
        stock.gain = model.gain = 3
        assert not is_on_kernels(model, stock, x)
