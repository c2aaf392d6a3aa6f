"""After surgery an output has 16 bits only where every reader would round it. Stock follows CUDA's rules here."""

import copy
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from helpers import readers
from helpers.launches import dtypes_of
from helpers.models import DEVICE, autocast, randomised, step
from helpers.quick_bf16 import QuickBf16
from helpers.readers import NEED_FP32, ROUND, Reading, rows
from helpers.results import assert_identical, assert_same, flat
from normsurgery import LowPrecisionLayerNorm, apply_low_precision_norm, functional, summary
from normsurgery.backends.on_triton.launch import recording
from normsurgery.core.function import NormFunction
from normsurgery.kernel_tools.accuracy import relative_error
from normsurgery.spec import operators
from normsurgery.tools.baselines import CudaNorms

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _cudas_rules():
    with CudaNorms():
        yield


def swapped(stock, **options):
    return apply_low_precision_norm(copy.deepcopy(stock), **options)


def written(model, *inputs, dtype=BF16, **keywords):
    """The dtype of each output that a kernel writes in one forward pass."""
    with dtypes_of("y_ptr") as dtypes, autocast(dtype):
        model(*inputs, **keywords)
    return dtypes


def assert_as_stock(model, stock, x, dtype=BF16):
    """On the first call and the second."""
    expected = step(stock, x, dtype=dtype)
    for _ in range(2):
        found = step(model, x, dtype=dtype)
        assert found[0].dtype == expected[0].dtype and found[0].stride() == expected[0].stride()
        assert relative_error(found[0], expected[0]) < (2e-3 if expected[0].dtype is not FP32 else 3e-4)
        assert_same(found, expected, 6e-3)


@pytest.mark.both_stacks("each torch names its functions in its own way")
@pytest.mark.parametrize("reader", NEED_FP32)
def test_a_reader_that_does_not_round_gets_stocks_output(reader):
    stock = Reading(NEED_FP32[reader])
    model = swapped(stock)
    assert_as_stock(model, stock, rows())
    assert summary(model)[0].output == f"fp32, for {reader.partition(':')[0]}"


@pytest.mark.both_stacks("each torch names its functions in its own way")
@pytest.mark.parametrize("reader", ROUND)
def test_readers_that_round_get_16_bits(reader):
    stock = Reading(ROUND[reader])
    model = swapped(stock)
    assert summary(model)[0].output == "16 bits" and "16 bits" in str(summary(model))
    assert_as_stock(model, stock, rows())
    assert written(swapped(stock, backend="triton"), rows()) == [BF16]


def test_values_beyond_fp16_stay_finite():
    stock = Reading(lambda m, h, x: m.linear(h) + (300 * h).square().masked_fill(x > 0, -1e9) * 1e-9)
    assert_as_stock(swapped(stock), stock, rows(), FP16)


def test_a_post_norm_stack_is_as_accurate_as_stock():
    stock = nn.Sequential(*[Reading(lambda m, h, x: h + 0.2 * m.linear(h)) for _ in range(24)])
    for block in stock:
        block.first = nn.Identity()
    exact, of_stock = step(stock, rows()), step(stock, rows(), dtype=BF16)

    def errors(results):
        return torch.tensor(
            [relative_error(results[0], exact[0]), relative_error(flat(results[1:]), flat(exact[1:]))]
        )

    model = swapped(stock)
    assert all((errors(step(model, rows(), dtype=BF16)) < 1.1 * errors(of_stock)).all() for _ in range(3))
    assert (
        errors(step(swapped(stock, output_dtype="autocast"), rows(), dtype=BF16))[0] > 2 * errors(of_stock)[0]
    )


def test_our_functions_and_classes_and_the_option_give_the_autocast_dtype():
    built = nn.Sequential(LowPrecisionLayerNorm(16, device=DEVICE))
    asked = swapped(Reading(NEED_FP32["the caller"]), output_dtype="autocast")
    with autocast():
        assert built(rows()).dtype == asked(rows()).dtype == functional.layer_norm(rows(), 16).dtype == BF16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.resample, self.drop = nn.LayerNorm(16), None, nn.Dropout(0.0)
        self.head = nn.Sequential(nn.Identity(), nn.Linear(16, 16), nn.Tanh())

    def forward(self, x):
        h = F.silu(self.norm(x))
        if self.resample is not None:
            h = self.resample(h)
        return self.head(self.drop(h)) + self.head(h)


class Quantised(nn.Parameter):
    pass


def wrap(layer, patches):
    patches.setattr(layer, "forward", lambda x: type(layer).forward(layer, x))


CHANGES = {
    "a hook": lambda m, patches: m.head[1].register_forward_pre_hook(lambda *_: None),
    "a hook on the way": lambda m, patches: m.head.register_forward_hook(lambda *_: None),
    "a hook on the norm": lambda m, patches: m.norm.register_forward_hook(lambda *_: None),
    "a wrapper": lambda m, patches: wrap(m.head[1], patches),
    "another child": lambda m, patches: m.head.insert(0, nn.Tanh()),
    "a child in place of None": lambda m, patches: setattr(m, "resample", nn.Tanh()),
    "a function in place of None": lambda m, patches: setattr(m, "resample", torch.tanh),
    "a rate": lambda m, patches: setattr(m.drop, "p", 0.1),
    "a patched class": lambda m, patches: patches.setattr(nn.Linear, "forward", lambda self, x: x.tanh()),
    "a patched call": lambda m, patches: patches.setattr(nn.Identity, "__call__", lambda self, x: x.tanh()),
    "a patched function": lambda m, patches: patches.setattr(F, "linear", lambda x, *rest: x.tanh()),
    "edited code": lambda m, patches: patches.setattr(
        nn.Identity.forward, "__code__", nn.Tanh.forward.__code__
    ),
    "a weight of a subclass": lambda m, patches: setattr(m.head[1].weight, "__class__", Quantised),
}


@pytest.mark.filterwarnings("ignore:A hook on a norm")
@pytest.mark.parametrize("change", CHANGES)
def test_a_reader_that_appears_later_gets_stocks_dtype(change, monkeypatch):
    model = swapped(randomised(Block()), backend="triton")
    assert written(model, rows()) == [BF16] and summary(model)[0].output == "16 bits"
    CHANGES[change](model, monkeypatch)
    assert written(model, rows()) == [FP32] and summary(model)[0].output.startswith("fp32")


@pytest.mark.parametrize("fuses", [True, False])
@pytest.mark.parametrize("is_sequential", [True, False])
def test_dropout_is_a_reader_while_it_is_on(is_sequential, fuses):
    stock = nn.Sequential(nn.LayerNorm(16), nn.Dropout(), nn.Linear(16, 16))
    if not is_sequential:
        stock = Reading(readers.written("m.linear(m.drop(h))"))
        stock.drop = nn.Dropout()
    model = swapped(randomised(stock), backend="triton", fuse_activation=fuses)
    for training in (True, False, True):
        is_narrow = not training and (fuses or not is_sequential)
        assert written(model.train(training), rows()) == [BF16 if is_narrow else FP32]
        assert (summary(model)[0].output == "16 bits") == is_narrow


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(16) for _ in range(3)])
        self.layers = nn.ModuleList([nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)])

    def forward(self, x):
        for index, norm in enumerate(self.norms):
            x = x + self.layers[index](norm(x))
        return x


def test_in_a_loop_each_trip_has_its_own_reader():
    assert written(swapped(randomised(Pairs()), backend="triton"), rows()) == [BF16, FP32, BF16]
    chosen = swapped(
        Reading(readers.written("layer = m.linear", "if x.dim(): layer = torch.tanh", "layer(h)"))
    )
    assert summary(chosen)[0].output == "16 bits; or fp32, for tanh"
    assert written(apply_low_precision_norm(chosen, backend="triton"), rows()) == [FP32]
    norm = nn.LayerNorm(16)
    shared = randomised(nn.Sequential(norm, nn.Linear(16, 16), norm, nn.Tanh(), norm))
    assert written(swapped(shared, backend="triton"), rows()) == [BF16, FP32, FP32]


def test_what_was_read_keeps_no_replaced_layer_alive():
    model = swapped(randomised(Block()))
    step(model, rows(), dtype=BF16)
    old = weakref.ref(model.head[1].weight)
    model.head = nn.Identity()
    gc.collect()
    assert old() is None


def test_only_a_parent_that_gains_has_a_forward_of_ours():
    inner = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16))
    model = swapped(nn.Sequential(nn.Sequential(inner), Reading(NEED_FP32["add"])))
    assert [name for name, module in model.named_modules() if "forward" in vars(module)] == ["0.0"]


@pytest.mark.parametrize("options", [{}, {"recompute_output": True, "save_format": "int8"}], ids=str)
@pytest.mark.parametrize("reader", [ROUND["linear"], NEED_FP32["add"]], ids=["narrow", "wide"])
def test_the_first_step_has_the_bits_and_the_dtypes_of_later_ones(reader, options, backend):
    model, results = swapped(Reading(reader), backend=backend, **options), []
    for _ in range(2):
        with recording() as launches:
            found = step(model, rows(), dtype=BF16)
        results.append((found, [each.constants for each in launches if each.name == "row_forward"]))
        results[-1][1].extend(each.operands["y_ptr"].dtype for each in launches if each.name == "row_forward")
    assert_identical(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]


def test_a_recursive_model_gets_as_deep_as_stock():
    class Tree(Block):
        def forward(self, x, depth):
            return self(x + self.head(self.norm(x)), depth - 1) if depth else x

    def deepest(model):
        for depth in range(100, 1000, 10):
            try:
                model(rows(), depth)
            except RecursionError:
                return depth

    stock = randomised(Tree()).requires_grad_(False)
    model = swapped(stock)
    assert "forward" in vars(model) and deepest(model) >= deepest(stock) - 10


def test_running_out_of_memory_while_asking_for_stocks_dtype_is_no_answer():
    model, x = swapped(randomised(nn.LayerNorm(16))), rows().bfloat16()
    failing = mock.patch.object(operators, "stock", side_effect=torch.OutOfMemoryError("CUDA out of memory."))
    with autocast():
        with failing, pytest.raises(torch.OutOfMemoryError):
            model(x)
        assert model(x).dtype is FP32


def test_a_first_call_leaves_the_filters_of_warnings_alone():
    """They belong to the process, so threads that set and restored them could leave all warnings off."""
    model = swapped(randomised(Block()))
    with mock.patch.object(warnings, "catch_warnings", None), autocast():
        assert model(rows()).dtype is BF16


# Layout


def images():
    return torch.randn(2, 8, 4, 4, device=DEVICE).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize(
    "build", [lambda: nn.GroupNorm(2, 8), lambda: nn.InstanceNorm2d(8)], ids=["group", "instance"]
)
@pytest.mark.parametrize(
    "read",
    [
        readers.written("m.linear(h.view(2, -1, 16))"),
        readers.written("h"),
        readers.written("F.conv2d(h, m.linear.weight.view(8, 8, 2, 2)).view(2, -1)"),
    ],
    ids=["view", "caller", "view after a contiguous convolution"],
)
def test_a_reader_gets_stocks_layout(read, build, dtype):
    stock = Reading(read, build())
    stock.first = nn.Identity()
    assert_as_stock(swapped(stock, instancenorm=True), stock, images().requires_grad_(), dtype)


@pytest.mark.parametrize("dtype", [None, BF16])
def test_a_channels_last_model_stays_so(dtype, kernels):
    layers = nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3)
    stock = randomised(nn.Sequential(*layers)).to(memory_format=torch.channels_last)
    model = swapped(stock, backend="triton")
    assert_as_stock(model, stock, images(), dtype)
    with recording() as launches, autocast(dtype):
        read = swapped(stock, backend="triton")(images()).grad_fn._saved_input
    assert launches[0].constants.fields.interleaved
    assert read.data_ptr() == launches[0].operands["y_ptr"].data_ptr()


# Checkpoints


@pytest.mark.parametrize("save_format", ["half", "int8"])
def test_a_checkpoint_on_channels_last_input(save_format):
    """The scales of 8-bit codes have another shape in each layout."""
    stock = randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3)))
    model = swapped(stock, save_format=save_format)
    x = (
        torch.randn(2, 8, 12, 12, device=DEVICE)
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
    )

    def results(each):
        with autocast():
            y = checkpoint(each, x, use_reentrant=False)
        return [y, *torch.autograd.grad(y.float().square().sum(), [x, *each.parameters()])]

    for _ in range(2):
        assert_same(results(model), results(stock), 0.03)


def keeping_casts():
    def policy(context, operator, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE
            if "_to_copy" in operator.__name__
            else CheckpointPolicy.PREFER_RECOMPUTE
        )

    return create_selective_checkpoint_contexts(policy)


class Padded(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.norm, self.conv, self.settings = nn.GroupNorm(2, 8), nn.Conv1d(8, 8, 3), settings

    def block(self, x):
        return self.conv(F.pad(self.norm(x), (1, 1)))

    def forward(self, x):
        return checkpoint(self.block, x, **self.settings) if self.settings else self.block(x)


@pytest.mark.both_stacks("each torch repeats a forward pass in its own way")
@pytest.mark.parametrize("is_outside", [False, True], ids=["inside the model", "around it"])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": keeping_casts},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_a_checkpoint_repeats_what_its_own_forward_pass_got(settings, is_outside):
    """All three forward passes come before any backward pass."""
    stock = randomised(Padded({} if is_outside else settings))
    model, x = swapped(stock), rows().requires_grad_()

    def gradients(model):
        with torch.autocast(DEVICE, BF16, cache_enabled=False):
            outputs = [checkpoint(model, x, **settings) if is_outside else model(x) for _ in range(3)]
        for y in outputs:
            y.float().square().sum().backward()
        return [outputs[-1], *(parameter.grad for parameter in model.parameters())]

    assert_same(gradients(model), gradients(stock), 6e-3)
    assert summary(model)[0].output == "16 bits"


# Models that nobody here wrote


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    cls = pytest.importorskip("diffusers").AutoencoderKL
    model = cls(block_out_channels=[8] * 4, layers_per_block=2, norm_num_groups=2, **blocks)
    return model, [torch.randn(1, 3, 16, 16)]


def unets_block():
    cls = pytest.importorskip("diffusers.models.resnet").ResnetBlock2D
    return cls(in_channels=8, out_channels=16, temb_channels=4, groups=2), [images(), torch.randn(2, 4)]


def vit_block():
    return pytest.importorskip("timm.models.vision_transformer").Block(16, 2), [rows()]


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, **sizes))
    model.norm = nn.Identity()
    return model, [torch.arange(8)[None]]


def outputs_of(model, inputs):
    """Each output that a norm's backend makes in the first call."""
    outputs, forward = [], NormFunction.forward

    def noting(*arguments):
        result = forward(*arguments)
        outputs.append(result[0] if isinstance(result, tuple) else result)
        return result

    with mock.patch.object(NormFunction, "forward", noting), autocast():
        model(*[tensor.to(DEVICE) for tensor in inputs])
    return outputs


@pytest.mark.parametrize("build", [vae, unets_block, vit_block, llama])
def test_real_models_get_16_bits_on_the_first_call(build):
    model, inputs = build()
    entries = summary(apply_low_precision_norm(model.to(DEVICE)))
    narrow = [output.dtype is BF16 for output in outputs_of(model, inputs)]
    assert sum(narrow) == sum(entry.output == "16 bits" for entry in entries) >= 0.95 * len(entries)


def test_a_resnet_block_stays_channels_last_from_the_first_call():
    model, inputs = unets_block()
    apply_low_precision_norm(model.to(DEVICE, memory_format=torch.channels_last))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        saved = []
        outputs = outputs_of(model, inputs)
    assert all(y.stride(1) == 1 and y.data_ptr() in [t.data_ptr() for t in saved] for y in outputs)


@pytest.mark.parametrize("name", ["nnU-Net", "Wan", "attention"])
def test_the_option_gives_16_bits_and_channels_last_where_the_source_cannot(name):
    diffusers, monai = pytest.importorskip("diffusers"), pytest.importorskip("monai")
    clip = torch.randn(2, 3, 5, 8, 8)  # for one small clip, a CPU's convolution drops the layout
    model, x = {
        "nnU-Net": lambda: (monai.networks.nets.DynUNet(3, 3, 2, [3] * 3, [1] * 3, [1] * 2, [8] * 3), clip),
        "Wan": lambda: (diffusers.AutoencoderKLWan(8, None, 4, [1, 1], 1, temperal_downsample=[True]), clip),
        "attention": lambda: (diffusers.models.attention.BasicTransformerBlock(16, 2, 8), rows()),
    }[name]()
    if name == "nnU-Net":
        model, x = (each.to(memory_format=torch.channels_last_3d) for each in (model, x))
    apply_low_precision_norm(model.to(DEVICE), instancenorm=True, output_dtype="autocast")
    # Some CPUs have no bf16 convolution that keeps the layout.
    with (
        QuickBf16(),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t),
    ):
        saved = []
        outputs = outputs_of(model, [x])
    assert len(outputs) >= len(summary(model)) and {y.dtype for y in outputs} == {BF16}
    if name == "nnU-Net":
        assert all(y.stride(1) == 1 for y in outputs)
        assert sum(y.data_ptr() not in saved for y in outputs) <= 2  # those two are joined
