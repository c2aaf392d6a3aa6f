"""`recompute_output` also frees what cheap steps make of a norm's output, and with 8 bits, of its input."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

from helpers.models import DEVICE, autocast, randomised, step
from helpers.results import assert_identical, assert_same, flat
from normsurgery import apply_low_precision_norm
from normsurgery.kernel_tools.accuracy import relative_error
from normsurgery.tools.memory import live_bytes

BF16 = torch.bfloat16
WIDTHS = (1, 1, 1, 1, 2, 0)
# On CUDA their backward adds with atomics, so no gradient that has come through one repeats to the bit.
ATOMIC = ("replicate", "reflect") if DEVICE == "cuda" else ()


class Video(nn.Module):
    def __init__(self, between, channels=4):
        super().__init__()
        self.first, self.conv = nn.Conv3d(channels, channels, 1), nn.Conv3d(channels, channels, 3)
        self.norm, self.act, self.between = nn.GroupNorm(2, channels), nn.SiLU(), between

    def forward(self, x):
        y = self.act(self.norm(self.first(x)))
        padded = self.between(y, x)
        self.storages = [StorageWeakRef(t.untyped_storage()) for t in (y, padded)]
        return self.conv(padded)


def both(stock, **options):
    return [
        apply_low_precision_norm(
            copy.deepcopy(randomised(stock) if index == 0 else stock), recompute_output=not index, **options
        )
        for index in range(2)
    ]


def video(channels=4, frames=5, side=6):
    return torch.randn(2, channels, frames, side, side, generator=torch.Generator().manual_seed(0)).to(DEVICE)


STEPS = {
    "zeros": lambda y, x: functional.pad(y, WIDTHS),
    "a constant": lambda y, x: functional.pad(y, (0, 2, 1, 0), value=-2.5),
    "nothing": lambda y, x: functional.pad(y, (0, 0)),
    "cropping": lambda y, x: functional.pad(y, (-1, 0)),
    **{mode: lambda y, x, mode=mode: functional.pad(y, WIDTHS, mode) for mode in ("replicate", "reflect")},
    "casts": lambda y, x: functional.pad(y.float(), WIDTHS, value=0.3).to(y.dtype),
    "layout": lambda y, x: y.transpose(-1, 2).contiguous(memory_format=torch.channels_last_3d),
    "dropout": lambda y, x: functional.pad(functional.dropout(y, 0.0), WIDTHS),
    "cached frames": lambda y, x: functional.pad(
        torch.cat([x[:, :, :1].to(y.dtype)] * 2 + [y], -3), WIDTHS[:4]
    ),
    "frames with gradients": lambda y, x: torch.cat(
        [y[:, :, -2:].sum(1, True).expand(-1, 4, -1, -1, -1), y], 2
    ),
    "repeated frames": lambda y, x: torch.cat(
        [y[:, :, :1].repeat(1, 1, 2, 1, 1), y, y[:, :, -1].unsqueeze(2)], 2
    ),
}


@pytest.mark.each_value_once
@pytest.mark.both_stacks("each torch has its own autograd nodes")
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("dtype", [None, BF16])
def test_it_is_freed_and_gradients_are_the_same_to_the_bit(name, dtype, backend):
    recomputed, plain = both(Video(STEPS[name]), backend=backend)
    with autocast(dtype):
        result = recomputed(video())
    assert all(storage.expired() for storage in recomputed.storages) and result.requires_grad
    found, expected = step(recomputed, video(), dtype=dtype), step(plain, video(), dtype=dtype)
    if name in ATOMIC:
        assert_same(found, expected, 0.02 if dtype else 2e-5)
        found, expected = [found[0], recomputed.conv.weight.grad], [expected[0], plain.conv.weight.grad]
    assert_identical(found, expected)


def changed_without_autograd(which):
    def between(y, x):
        if which == "output":
            y.detach().mul_(2)
        padded = functional.pad(y, WIDTHS)
        if which == "padded":
            padded.detach().mul_(2)
        return padded

    return between


NOT_CHEAP = {
    "circular": lambda y, x: functional.pad(y, WIDTHS, "circular"),
    "output changed": changed_without_autograd("output"),
    "padded changed": changed_without_autograd("padded"),
    "changed in place": lambda y, x: functional.pad(y, WIDTHS).mul_(2),
    "dropout": lambda y, x: functional.pad(functional.dropout(y, 0.5), WIDTHS),
    "mostly other frames": lambda y, x: torch.cat([x.repeat(1, 1, 4, 1, 1), y], 2),
}


@pytest.mark.both_stacks("each torch has its own autograd nodes")
@pytest.mark.filterwarnings("ignore:recompute_output does not apply to an output that is changed")
@pytest.mark.parametrize("name", NOT_CHEAP)
def test_anything_else_is_kept(name):
    models, results = both(Video(NOT_CHEAP[name])), []
    result = models[0](video())
    assert not models[0].storages[1].expired() and result.requires_grad
    for model in models:
        torch.manual_seed(0)
        results.append(step(model, video()))
    assert_identical(*results)


@pytest.mark.parametrize("name", ["replicate", "cached frames"])
def test_second_derivatives_retained_graphs_and_no_leak(name):
    def penalty(model):
        loss = model(video()).square().sum()
        (gradient,) = torch.autograd.grad(loss, model.conv.weight, create_graph=True)
        loss.backward(retain_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [model.first.weight, model.norm.weight])

    recomputed, plain = both(Video(STEPS[name]))
    (assert_same if name in ATOMIC else assert_identical)(penalty(recomputed), penalty(plain))
    gc.disable()
    try:
        assert live_bytes(lambda: recomputed(video()).shape)[1] == 0
    finally:
        gc.enable()


def bytes_per_element(model, *inputs):
    """That one more sample keeps, for each of its elements."""

    def alive(batch):
        given = [t[:1].repeat(batch, *[1] * (t.dim() - 1)) for t in inputs]
        with autocast():
            return live_bytes(lambda: model(*given).sum())[1]

    alive(1)  # which may keep copies of inputs
    return (alive(3) - alive(2)) / inputs[0][0].numel()


class Fed(nn.Module):
    """Gives the block an input that nothing else holds."""

    def __init__(self, block):
        super().__init__()
        self.offset, self.block = nn.Parameter(torch.zeros((), dtype=BF16)), block

    def forward(self, x, *others):
        return self.block(x + self.offset.to(x.dtype), *others)


class Shortcut(nn.Module):
    def __init__(self, first=False, layer=nn.Conv2d, norm=None):
        super().__init__()
        self.norm, self.act, self.first = norm or nn.GroupNorm(4, 32), nn.SiLU(), first
        self.conv, self.shortcut = layer(32, 32, 1), layer(32, 32, 1)

    def forward(self, x):
        skipped = self.shortcut(x) if self.first else None
        h = self.conv(self.act(self.norm(x)))
        return h + (skipped if self.first else self.shortcut(x))


class Adaptive(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(256, elementwise_affine=False), nn.Linear(256, 256)

    def forward(self, x, scale):
        return self.linear(self.norm(x) * (1 + scale) + scale)


def padded_conv(mode):
    return nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv3d(8, 8, 3, padding=1, padding_mode=mode))


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda: padded_conv("replicate"), [(1, 8, 4, 8, 8)]),
        (
            lambda: nn.Sequential(
                nn.GroupNorm(2, 8), nn.SiLU(), nn.ConstantPad3d(WIDTHS, 0), nn.Conv3d(8, 8, 3)
            ),
            [(1, 8, 4, 8, 8)],
        ),
        (Shortcut, [(1, 32, 8, 8)]),
        (lambda: Shortcut(first=True), [(1, 32, 8, 8)]),
        (Adaptive, [(1, 64, 256), (1, 1, 256)]),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_one_byte_per_element_with_int8(build, shapes, dtype, backend):
    model = apply_low_precision_norm(
        randomised(Fed(build())), backend=backend, save_format="int8", recompute_output=True
    )
    inputs = [
        torch.randn(shape, device=DEVICE, dtype=BF16 if index else dtype)
        for index, shape in enumerate(shapes)
    ]
    assert 1 < bytes_per_element(model, *inputs) <= 1.25


@pytest.mark.parametrize("mean", [0, 10, 30, 100, 1000])
@pytest.mark.parametrize("save_format", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("build", "shape"),
    [(Shortcut, (4, 32, 16, 16)), (lambda: Shortcut(layer=nn.Linear, norm=nn.LayerNorm(32)), (1024, 32))],
    ids=["convolution", "linear"],
)
def test_a_shared_input_is_no_worse_for_its_layer_than_for_the_norm(build, shape, save_format, mean):
    stock = Fed(build())
    stock.block.act = nn.Identity()
    shared, _ = both(stock, save_format=save_format)
    exact = apply_low_precision_norm(copy.deepcopy(stock))
    x = (torch.randn(shape, device=DEVICE) + mean).to(BF16)
    # A gradient that adds up to zero, so that the mean hides no error.
    # There are several, because the error of one draw over 32 weights moves by a third.
    dys = [
        torch.cat([dy[: len(x) // 2], -dy[: len(x) // 2]])
        for dy in torch.randn(8, *shape, device=DEVICE).to(BF16)
    ]
    found = []
    for model in (shared, exact):
        with autocast():
            y, weights = model(x), [model.block.shortcut.weight, model.block.norm.weight]
        found.append(map(flat, zip(*(torch.autograd.grad(y, weights, dy, retain_graph=True) for dy in dys))))
    of_shortcut, of_norm = map(relative_error, *found)
    assert of_shortcut <= 1.5 * of_norm and (of_shortcut > 0 or mean >= 30)  # then it comes back exactly


@pytest.mark.parametrize("reader", [torch.relu, torch.sin, lambda x: x.flatten(0, 2) @ x.flatten(0, 2).t()])
def test_no_other_reader_of_the_input_gets_8_bits(reader):
    class Reading(Shortcut):
        def forward(self, x):
            self.result = reader(x)
            return self.norm(x), self.result

    model, x = Fed(Reading()), torch.randn(2, 32, 4, 4, device=DEVICE, requires_grad=True)
    found = [torch.autograd.grad(each(x)[1].square().sum(), x) for each in both(model, save_format="int8")]
    assert_identical(*found)


@pytest.mark.long
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_wan_block_shares_its_input_in_either_layout(channels_last, backend):
    block = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan").WanResidualBlock(32, 64)
    recomputed, plain = both(Fed(block), backend=backend, save_format="int8")
    x = video(32, 2, 4).contiguous(
        memory_format=torch.channels_last_3d if channels_last else torch.contiguous_format
    )
    assert_same(step(recomputed, x), step(plain, x), 0.02)
    assert bytes_per_element(recomputed, x) < 3 * 1.25


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("kind", ["convolution", "linear"])
@pytest.mark.filterwarnings("ignore:Under torch.compile, recompute_output keeps 16 bits")
def test_under_inductor(kind, dtype, save_format):
    torch.compiler.reset()
    layers = (
        [nn.GroupNorm(4, 64), nn.SiLU(), nn.Conv2d(64, 64, 3)]
        if kind == "convolution"
        else [nn.LayerNorm(64), nn.Linear(64, 64)]
    )
    stock, x = (
        randomised(nn.Sequential(*layers)),
        torch.randn(4, 64, 16, 64, device=DEVICE, dtype=dtype, requires_grad=True),
    )
    compiled = torch.compile(
        apply_low_precision_norm(copy.deepcopy(stock), save_format=save_format, recompute_output=True),
        fullgraph=True,
    )
    with autocast():
        y = compiled(x)
    kept = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in y.grad_fn.saved_tensors}
    assert 2 <= sum(size for size in kept.values() if size > x.numel() / 2) / x.numel() <= 2.25
    assert_same(step(compiled, x, dtype=BF16), step(apply_low_precision_norm(stock), x, dtype=BF16), 0.01)
