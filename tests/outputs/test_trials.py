"""After surgery an output has 16 bits only where every reader would round it. Stock follows CUDA's rules here."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from helpers.launches import dtypes_of
from helpers.models import DEVICE, autocast, randomised, step
from helpers.readers import NEED_FP32, ROUND, Reading, rows, through_torchscript
from helpers.results import assert_identical, assert_same, flat
from normsurgery import LowPrecisionLayerNorm, _compat, apply_low_precision_norm, functional, summary
from normsurgery.backends.on_triton.launch import recording
from normsurgery.kernel_tools.accuracy import relative_error
from normsurgery.tools.baselines import CudaNorms

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _cudas_rules():
    with CudaNorms():
        yield
        assert _compat.count_function_modes() == 1


def swapped(stock, **options):
    return apply_low_precision_norm(copy.deepcopy(stock), **options)


def written(model, *inputs, dtype=BF16, **keywords):
    """The dtype of each output that a kernel writes in one forward pass."""
    with dtypes_of("y_ptr") as dtypes, autocast(dtype):
        model(*inputs, **keywords)
    return dtypes


def assert_as_stock(model, stock, x, dtype=BF16):
    """On the first call, the second and the third."""
    expected = step(stock, x, dtype=dtype)
    for _ in range(3):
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
    assert summary(model)[0].output == f"fp32, for {reader}"


@pytest.mark.both_stacks("each torch names its functions in its own way")
@pytest.mark.parametrize("reader", ROUND)
def test_readers_that_round_get_16_bits_from_the_second_call(reader, kernels):
    stock = Reading(ROUND[reader])
    model = swapped(stock, backend="triton")
    assert not summary(model)[0].output and [written(model, rows()) for _ in range(2)] == [[FP32], [BF16]]
    assert summary(model)[0].output == "16 bits" and "16 bits" in str(summary(model))
    assert_as_stock(swapped(stock), stock, rows())


def test_a_reader_that_no_mode_sees_is_found_in_the_graph():
    stock = Reading(through_torchscript)
    model = swapped(stock)
    assert_as_stock(model, stock, rows())
    assert summary(model)[0].output.startswith("fp32")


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


class Switching(Reading):
    def forward(self, x, returns_features=False):
        h = self.norm(self.first(x))
        return h if returns_features or self.read(self) else self.linear(h)


@contextlib.contextmanager
def in_eval_mode(model):
    yield model.eval()
    model.train()


@pytest.mark.parametrize(
    ("returns_it", "other_mode"),
    [
        (lambda m: not m.training, in_eval_mode),
        (lambda m: not torch.is_grad_enabled(), lambda m: torch.no_grad()),
    ],
    ids=["eval", "no_grad"],
)
def test_each_mode_has_its_own_trial(returns_it, other_mode, kernels):
    model = swapped(Switching(returns_it), backend="triton")
    for in_training in (FP32, BF16, BF16):
        assert written(model, rows()) == [in_training]
        with other_mode(model):
            assert written(model, rows()) == [FP32]
    assert "16 bits (with gradients); fp32, for the caller (with" in summary(model)[0].output


def test_a_switch_a_hook_another_head_or_another_caller_gets_a_trial_of_its_own(kernels):
    inner = Switching(lambda m: False)
    model = swapped(nn.Sequential(nn.Sequential(inner.norm), inner.linear), backend="triton")
    switching, seen = swapped(inner, backend="triton"), []
    for each in (model, switching):
        assert [written(each, rows()) for _ in range(2)] == [[FP32], [BF16]]
    for _ in range(2):
        assert written(switching, rows(), returns_features=True) == written(model[0], rows()) == [FP32]
        assert written(model[0][0], rows()) == [FP32]
        for hooked in (model[0], model[0][0]):
            with hooked.register_forward_hook(lambda module, args, y: seen.append(y)):
                assert written(model, rows()) == [FP32]
    assert written(model, rows()) == [BF16] and {type(y) for y in seen} == {torch.Tensor}
    model[1] = nn.Identity()
    assert [written(model, rows()) for _ in range(2)] == [[FP32], [FP32]]


def test_a_switch_that_is_an_attribute_gets_a_trial_of_its_own(kernels):
    model = swapped(nn.Sequential(Switching(lambda m: m.wanted)), backend="triton")
    for value, dtypes in ((False, [FP32, BF16]), (True, [FP32, FP32]), (False, [BF16, BF16])):
        model[0].wanted = value
        assert written(model, rows()) + written(model, rows()) == dtypes


def test_a_switch_that_an_inner_call_gets_has_a_trial_of_its_own(kernels):
    class Counting(nn.Sequential):
        def forward(self, x, step):
            return self[0](x, returns_features=step > 1)

    model = swapped(Counting(Switching(lambda m: False)), backend="triton")
    assert [written(model, rows(), step) for step in range(4)] == [[FP32], [BF16], [FP32], [FP32]]


def test_an_output_that_is_put_aside_stays_as_stocks():
    kept = []
    model = swapped(Reading(lambda m, h, x: kept.append(h[:, 0].clone()) or m.linear(h)))
    for _ in range(2):
        step(model, rows(), dtype=BF16)
    assert [(type(h), h.dtype, vars(h)) for h in kept] == [(torch.Tensor, FP32, {})] * 2
    assert summary(model)[0].output == "fp32, for code that keeps it"


def test_a_shared_norm_is_wide_if_any_call_needs_it(kernels):
    model = swapped(Reading(lambda m, h, x: m.norm(m.linear(h)) + 1), backend="triton")
    assert [written(model, rows()) for _ in range(2)] == [[FP32, FP32]] * 2


def test_a_pass_that_raises_settles_nothing(kernels):
    failures = iter([True, False, False])
    model = swapped(Reading(lambda m, h, x: m.linear(h) / (1 / (not next(failures))) + h), backend="triton")
    with pytest.raises(ZeroDivisionError):
        written(model, rows())
    assert not summary(model)[0].output and [written(model, rows()) for _ in range(2)] == [[FP32], [FP32]]


def test_a_trial_is_off_the_stack_of_modes_once_its_output_is_gone_and_holds_nothing():
    class Probing(nn.Module):
        def forward(self, x):
            depths.append(_compat.count_function_modes())
            return x

    class Entering(nn.LayerNorm):
        def __call__(self, x):
            with torch.device(DEVICE), CudaNorms():  # left before the trial is over
                return super().__call__(x)

    depths, layers = [], [Entering(16), Probing(), nn.Linear(16, 16), Probing()]
    model = apply_low_precision_norm(nn.Sequential(*layers).to(DEVICE))
    with autocast():
        y = model(rows())
    assert depths == [2, 1] and summary(model)[0].output == "16 bits"
    gone = weakref.ref(y), weakref.ref(model)
    del y, model
    assert gone[0]() is None
    gc.collect()
    assert gone[1]() is None


@pytest.mark.parametrize("options", [{}, {"recompute_output": True, "save_format": "int8"}], ids=str)
@pytest.mark.parametrize("reader", [ROUND["linear"], NEED_FP32["add"]], ids=["narrow", "wide"])
def test_a_trial_gives_the_bits_of_later_steps(reader, options, backend):
    model = swapped(Reading(reader), backend=backend, **options)
    assert_identical(step(model, rows(), dtype=BF16), step(model, rows(), dtype=BF16))


def test_the_trials_backward_uses_the_kernels_of_later_steps(kernels):
    model = swapped(Reading(ROUND["linear"]), backend="triton")
    with dtypes_of("dy_ptr") as dtypes:
        step(model, rows(), dtype=BF16)
    assert dtypes == [BF16]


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
        lambda m, h, x: m.linear(h.view(2, -1, 16)),
        lambda m, h, x: h,
        lambda m, h, x: F.conv2d(h, m.linear.weight.view(8, 8, 2, 2)).view(2, -1),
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
        seen = model[3].register_forward_pre_hook(lambda conv, args: outputs.append(args[0]))
        outputs = []
        model(images())
    seen.remove()
    assert (
        launches[0].constants.fields.interleaved
        and outputs[0].data_ptr() == launches[0].operands["y_ptr"].data_ptr()
    )


# Checkpoints


@pytest.mark.parametrize("save_format", ["half", "int8"])
def test_a_checkpoint_repeats_a_trial_on_channels_last_input(save_format):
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
    """The pad keeps its input, whose dtype a checkpoint compares between the two runs."""

    def __init__(self, settings):
        super().__init__()
        self.norm, self.conv, self.settings = nn.GroupNorm(2, 8), nn.Conv1d(8, 8, 3), settings

    def block(self, x):
        h = self.norm(x)
        with torch.autocast(DEVICE, enabled=False):  # a CPU's would widen it
            h = F.pad(h, (1, 1), "replicate")
        return self.conv(h)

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
    """All three forward passes come before any backward pass, and only the first is a trial."""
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


# Caches


class Streaming(nn.Module):
    """As a video VAE: a method of the model hands the decoder one cache for all chunks."""

    class Decoder(Reading):
        def forward(self, x, cache):
            h = self.norm(x)
            result = self.linear(h) + (self.read(self, cache[0]) if cache else 0)
            cache[:] = [h[:, -1:].clone()]
            return result

    def __init__(self, read_cache):
        super().__init__()
        self.decoder = self.Decoder(read_cache)

    def decode(self, x):
        cache = []
        return [self.decoder(chunk, cache) for chunk in x.chunk(3, 1)]


@pytest.mark.parametrize(
    ("read_cache", "output"),
    [(lambda m, old: m.linear(old), "16 bits"), (lambda m, old: old * 2, "fp32, for mul")],
)
def test_a_cache_is_followed_into_the_next_call(read_cache, output):
    model = swapped(Streaming(read_cache))
    with autocast():
        model.decode(rows())
    assert summary(model)[0].output == output


def test_a_list_that_the_user_passes_is_no_cache():
    model, features = swapped(Streaming(lambda m, old: m.linear(old))), []
    with autocast():
        model.decoder(rows(), features)
    assert summary(model)[0].output == "fp32, for code that keeps it"


def test_wans_vae_gets_16_bits_through_encode_and_decode():
    vae = pytest.importorskip("diffusers").AutoencoderKLWan(
        base_dim=8, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]
    )
    apply_low_precision_norm(randomised(vae))
    with autocast(), torch.no_grad():
        vae.decode(vae.encode(torch.randn(1, 3, 9, 8, 8, device=DEVICE)).latent_dist.mode())
    assert {entry.output for entry in summary(vae)} == {"16 bits"}
