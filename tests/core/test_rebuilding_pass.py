"""With `compile_options`, a compiled model keeps 8-bit codes and rebuilds its outputs from them."""

import copy
import functools

import pytest
import torch
from torch import nn

from helpers.models import DEVICE, autocast, randomised, step
from helpers.results import assert_same
from helpers.selection import long
from normsurgery import NormSurgeryWarning, apply_low_precision_norm, compile_options
from normsurgery.backends import custom_ops
from normsurgery.tools.memory import live_bytes

BF16 = torch.bfloat16
LEANEST = {"save_format": "int8", "recompute_output": True}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def convolution(mode="zeros", activation=nn.SiLU):
    return nn.Sequential(
        nn.GroupNorm(4, 32), activation(), nn.Conv2d(32, 32, 3, padding=1, padding_mode=mode)
    )


def linear():
    return nn.Sequential(nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8))


def padded():
    return nn.Sequential(nn.GroupNorm(4, 32), nn.ReLU(True), nn.ZeroPad2d((2, 0, 2, 0)), nn.Conv2d(32, 32, 3))


class Resnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = convolution(), convolution()

    def forward(self, x):
        return x + self.second(self.first(x))


def images(batch=4, dtype=BF16):
    return torch.randn(batch, 32, 16, 64, device=DEVICE, dtype=dtype, requires_grad=True)


def bytes_per_element(compiled, x):
    """Of what the graph saves, but for the weights."""
    with autocast():
        y = compiled(x)
    kept = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in y.grad_fn.saved_tensors}
    weights = sum(parameter.numel() for parameter in compiled.parameters() if parameter.dim() > 1)
    return (sum(kept.values()) - 2 * weights) / x.numel()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "dtype", "most"),
    [
        (linear, BF16, 1.25),
        *long(
            (padded, torch.float32, 1.25),
            (Resnet, BF16, 2.5),
            *(
                (functools.partial(convolution, mode), BF16, 1.25)
                for mode in ("zeros", "replicate", "reflect", "circular")
            ),
        ),
    ],
)
def test_one_graph_of_any_batch_keeps_one_byte_for_each_element(build, dtype, most):
    model = apply_low_precision_norm(randomised(build()), **LEANEST)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options=compile_options())
    assert 1 < bytes_per_element(compiled, images(5, dtype)) <= most
    x = images(7, dtype)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(step(compiled, x, dtype=BF16), step(model, x, dtype=BF16), 0.01)


@pytest.mark.long
@pytest.mark.skipif(
    torch.__version__ < "2.8", reason="torch 2.7 traces again, and may rightly reuse equal code"
)
def test_a_warm_cache_tells_options_and_versions_apart(monkeypatch):
    model = apply_low_precision_norm(randomised(linear()), **LEANEST)

    def kept_and_misses(options):
        torch.compiler.reset()
        counts = torch._dynamo.utils.counters["inductor"]
        counts.clear()
        compiled = torch.compile(model, options=options)
        step(compiled, images(), dtype=BF16)
        return round(bytes_per_element(compiled, images())), counts["fxgraph_cache_miss"]

    assert kept_and_misses(compile_options())[0] == 1
    with pytest.warns(NormSurgeryWarning, match="compile_options"):
        assert kept_and_misses(None)[0] == 2
    assert kept_and_misses(compile_options()) == (1, 0)
    monkeypatch.setattr(custom_ops, "_digest_of_source", functools.cache(lambda: str(torch.seed())))
    assert kept_and_misses(compile_options())[1] > 0


def test_without_the_options_one_warning_names_them():
    model = apply_low_precision_norm(randomised(Resnet()), **LEANEST)
    with pytest.warns(NormSurgeryWarning, match="compile_options") as caught:
        assert bytes_per_element(torch.compile(model, backend="aot_eager", fullgraph=True), images()) > 4
    assert len([each for each in caught if each.category is NormSurgeryWarning]) == 1


ACTIVATIONS = [nn.GELU, nn.Tanh, nn.PReLU] + [
    functools.partial(cls, inplace=inplace)
    for cls in (nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.ELU)
    for inplace in (False, True)
]


@pytest.mark.parametrize(
    ("activation", "is_compiled"),
    [
        *((each, False) for each in ACTIVATIONS),
        *long((functools.partial(nn.LeakyReLU, inplace=True), True), (nn.Tanh, True)),
    ],
)
@pytest.mark.filterwarnings("ignore:recompute_output does not apply to an output that is changed")
def test_adding_a_memory_option_never_keeps_more(activation, is_compiled):
    stock, leaf = randomised(convolution(activation=activation)), images()

    def kept(**options):
        model = apply_low_precision_norm(copy.deepcopy(stock), **options)
        if is_compiled:
            return bytes_per_element(torch.compile(model, options=compile_options()), leaf)
        with autocast():
            return live_bytes(lambda: model(leaf * 1))[1]

    neither, codes, both = kept(), kept(save_format="int8"), kept(**LEANEST)
    # With both, each group's mean is kept too, for any layer that shares the input.
    assert both <= 1.001 * codes and both <= kept(recompute_output=True) <= neither
    assert codes < neither
