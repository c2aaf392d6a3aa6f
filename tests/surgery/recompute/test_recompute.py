"""`recompute_output` frees the norm's output and changes no gradient."""

import contextlib
import copy
import gc
import inspect
import itertools
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from helpers.models import (
    DEVICE,
    autocast,
    randomised,
    small_images,
    small_net,
    step,
    with_and_without_recompute,
)
from helpers.results import assert_identical, assert_same
from normsurgery import (
    NormSurgeryWarning,
    apply_low_precision_norm,
    functional,
    recomputing,
    restore_torch_norms,
)
from normsurgery._compat import has_saved_tensor_hooks
from normsurgery.kernel_tools.workloads import Workload
from normsurgery.tools.baselines import CudaNorms
from normsurgery.tools.memory import live_bytes

BF16 = torch.bfloat16


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Block(nn.Module):
    """`use(self, y)` consumes the norm's output."""

    def __init__(self, use):
        super().__init__()
        self.first, self.norm, self.a, self.b = (
            nn.Linear(32, 32),
            nn.LayerNorm(32),
            nn.Linear(32, 32),
            nn.Linear(32, 32),
        )
        self.use = use

    def forward(self, x):
        with CudaNorms():
            y = self.norm(self.first(x))
        self.output = StorageWeakRef(y.untyped_storage())
        return self.use(self, y)


def pair(use, **options):
    """The same block with and without recompute, and its input. Its consumers read the output itself, and no cast."""
    recomputed, plain = with_and_without_recompute(randomised(Block(use)), output_dtype="autocast", **options)
    return recomputed, plain, torch.randn(2, 6, 32, device=DEVICE)


def one_linear(block, y):
    return block.a(y)


@pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")
@pytest.mark.parametrize(
    "use",
    [
        one_linear,
        lambda block, y: block.a(y) * block.b(y) + y.sin(),
        lambda block, y: y.transpose(1, 2)[:, 3:9] @ y[..., ::2],
        lambda block, y: Square.apply(y),
    ],
    ids=["linear", "several consumers", "views", "custom function"],
)
def test_the_output_is_freed_and_gradients_are_the_same_to_the_bit(use, backend):
    recomputed, plain, x = pair(use, backend=backend)
    for model, freed in ((recomputed, True), (plain, False)):
        with autocast():
            result = model(x)
        assert model.output.expired() == freed and result.requires_grad
    assert_identical(step(recomputed, x, dtype=BF16), step(plain, x, dtype=BF16))


@pytest.mark.parametrize("save_format", ["half", "int8"])
@pytest.mark.parametrize(
    "workload",
    [
        Workload("groupnorm", (2, 8, 6, 6), 2, "silu"),
        Workload("groupnorm", (1, 6, 82, 84), 2),
        Workload("groupnorm", (1, 72, 13, 23), 2, "gelu", channels_last=True),
        Workload("rmsnorm", (5, 96)),
        Workload("layernorm", (2, 20500)),
    ],
    ids=str,
)
def test_every_path_rebuilds_its_output(workload, save_format, backend):
    with recomputing():
        y = workload.ours(
            workload.random_tensors(DEVICE), backend=backend, recompute_output=True, save_format=save_format
        )
        consumer = nn.functional.silu(y)
    rebuilt = consumer.grad_fn._saved_self
    assert rebuilt.data_ptr() != y.data_ptr() and rebuilt.stride() == y.stride()
    assert_same([rebuilt], [y], 0 if save_format == "half" else 0.015)


def test_several_consumers_share_one_rebuild(kernels):
    recomputed, _, x = pair(lambda block, y: block.a(y) + block.b(y), backend="triton")
    step(recomputed, x, dtype=BF16)  # the first step checks each rebuild
    kernels.clear()
    step(recomputed, x, dtype=BF16)
    assert kernels.count("row_forward") == kernels.count("row_apply") == 1


def test_an_output_changed_in_place_is_kept(backend):
    recomputed, plain, x = pair(lambda block, y: block.a(y.mul_(2).relu_()), backend=backend)
    with pytest.warns(NormSurgeryWarning, match="changed in place") as caught:
        for _ in range(2):
            assert_identical(step(recomputed, x, dtype=BF16), step(plain, x, dtype=BF16))
    assert len(caught) == 1


def test_in_place_changes_to_other_saved_tensors_are_still_refused():
    recomputed, _, x = pair(lambda block, y: block.a(y).exp().add_(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(recomputed, x)


def test_retain_graph_accumulation_and_separate_backward_calls(backend):
    def gradients(model):
        for scale in (1, 2):
            with autocast():
                loss = model(x * scale).float().square().sum()
            loss.backward(retain_graph=True)
            loss.backward()
        with autocast():
            model(x)
        # The norm's own backward has freed its tensors before the second consumer runs.
        first = torch.autograd.grad(model.parts[0].sum(), model.first.weight)
        return [
            *(p.grad for p in model.parameters()),
            *first,
            *torch.autograd.grad(model.parts[1].sum(), model.b.weight),
        ]

    def use(block, y):
        block.parts = block.a(y), block.b(y)
        return sum(block.parts)

    recomputed, plain, x = pair(use, backend=backend)
    assert_identical(gradients(recomputed), gradients(plain))


def test_second_derivative():
    def penalty(model):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), model.a.weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [model.first.weight, model.norm.weight])

    recomputed, plain, x = pair(one_linear)
    assert_identical(penalty(recomputed), penalty(plain))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_forward_leaves_no_hooks_behind(error):
    def fail(block, y):
        raise error

    recomputed, plain, x = pair(one_linear)
    recomputed.use = fail
    with pytest.raises(error):
        recomputed(x)
    assert not has_saved_tensor_hooks()
    recomputed.use = one_linear
    assert_identical(step(recomputed, x), step(plain, x))


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x.detach().requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant, backend, recwarn):
    plain = apply_low_precision_norm(small_net(), backend=backend)
    model = apply_low_precision_norm(
        Checkpointed(copy.deepcopy(plain), reentrant), backend=backend, recompute_output=True
    )
    assert_identical(step(model, small_images(), dtype=BF16), step(plain, small_images(), dtype=BF16))
    # The reentrant kind builds an ordinary graph in backward, where recompute still applies.
    assert sum("checkpointing" in str(w.message) for w in recwarn) == (not reentrant)


@pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")
def test_a_users_hooks_see_every_tensor(backend):
    recomputed, plain, x = pair(one_linear, backend=backend)
    shapes = {recomputed: [], plain: []}
    with pytest.warns(
        NormSurgeryWarning, match="saved-tensor hooks.*as at 'norm'.*other norms still recompute"
    ):
        results = []
        for model, seen in shapes.items():
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t, seen=seen: seen.append(t.shape) or t.clone(), lambda t: t
            ):
                results.append(step(model, x, dtype=BF16))
    assert_identical(*results)
    assert shapes[recomputed] == shapes[plain] != []


def test_a_norm_called_outside_any_parent_says_so():
    recomputed, plain, x = pair(one_linear)
    with pytest.warns(NormSurgeryWarning, match="outside its parent"):
        assert torch.equal(recomputed.norm(x), plain.norm(x))


def test_torch_func_and_inference_need_no_scope():
    recomputed, plain, x = pair(lambda block, y: block.a(y))
    with torch.inference_mode():
        assert torch.equal(recomputed(x), plain(x))
    plain = small_net()
    recomputed = apply_low_precision_norm(copy.deepcopy(plain), recompute_output=True)
    found = torch.func.grad(lambda images: recomputed(images).sum())(small_images())
    images = small_images().requires_grad_()
    assert_same([found], torch.autograd.grad(plain(images).sum(), images))


def test_pickle_and_restore():
    model = apply_low_precision_norm(small_net(), recompute_output=True)
    kept = [live_bytes(lambda m=m: m(small_images()))[1] for m in (model, pickle.loads(pickle.dumps(model)))]
    assert type(restore_torch_norms(model)) is nn.Sequential
    assert kept[0] == kept[1] < live_bytes(lambda: model(small_images()))[1]


def test_memory_stays_flat_over_200_steps():
    model = apply_low_precision_norm(small_net(), backend="torch", recompute_output=True, save_format="int8")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def train(steps):
        for index in range(steps):
            with autocast():
                loss = model(small_images()).float().square().mean()
            if index % 5:  # some graphs are dropped without a backward pass
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    train(2)
    gc.disable()
    try:
        assert live_bytes(lambda: train(200))[1] == 0
    finally:
        gc.enable()


class Accumulating(torch.autograd.Function):
    """Adds the weight's gradient to an attribute of the weight, as Megatron does."""

    @staticmethod
    def forward(ctx, x, weight, others):
        ctx.save_for_backward(x, weight, others[0], None)
        ctx.expected = weight, others[0]
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight, other, _ = ctx.saved_tensors
        assert weight is ctx.expected[0] and other is ctx.expected[1]
        weight.main_grad += (gradient * x).sum((0, 1))
        return gradient * weight, None, None


@pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")
@pytest.mark.parametrize("scope", [contextlib.nullcontext, recomputing])
def test_other_saved_tensors_keep_their_identity_and_attributes(scope, backend):
    recomputed, plain, x = pair(
        lambda block, y: Accumulating.apply(y, block.a.bias, [y.exp()]), backend=backend
    )
    for model in (recomputed, plain):
        model.a.bias.main_grad = torch.zeros_like(model.a.bias)
        with scope():
            result = model(x)
        assert model.output.expired() == (model is recomputed)
        result.sum().backward()
    assert plain.a.bias.main_grad.any() and torch.equal(recomputed.a.bias.main_grad, plain.a.bias.main_grad)


def test_recomputing_reaches_a_custom_function_at_its_end():
    x = torch.randn(4, 32, device=DEVICE, requires_grad=True)
    with recomputing():
        y = functional.layer_norm(x, [32], recompute_output=True)
        result = Square.apply(y)
    output = StorageWeakRef(y.untyped_storage())
    del y
    assert output.expired()
    expected = torch.autograd.grad(Square.apply(functional.layer_norm(x, [32])).exp().sum(), x)
    assert_identical(torch.autograd.grad(result.exp().sum(), x), expected)


@pytest.mark.both_stacks("torch 2.7 shows less of a saved tensor")
@pytest.mark.parametrize("consumer", [torch.sin, Square.apply])
def test_a_consumer_under_hooks_is_not_unpacked(consumer):
    calls = []

    def counted(y):
        calls.append(1)
        return consumer(y)

    recomputed, plain, x = pair(lambda block, y: checkpoint(counted, y, use_reentrant=False) + block.a(y))
    tracer = sys.gettrace()
    recomputed(x)
    assert calls == [1] and sys.gettrace() is tracer and gc.isenabled()
    assert_identical(step(recomputed, x), step(plain, x))


@pytest.mark.parametrize(
    "wrap", [lambda y: {"a": [y]}, lambda y: SimpleNamespace(inner=torch.distributions.Normal(y, 1.0, False))]
)
def test_a_result_inside_other_objects(wrap):
    recomputed, _, x = pair(lambda block, y: wrap(block.a(y)))
    result = recomputed(x)
    assert result is not None and recomputed.output.expired()


def test_a_long_forward_frees_outputs_as_it_goes():
    layers = [layer for _ in range(8) for layer in (nn.LayerNorm(32), nn.Linear(32, 32))]
    model, outputs = apply_low_precision_norm(randomised(nn.Sequential(*layers)), recompute_output=True), []

    def note(module, args, y):
        outputs.append(StorageWeakRef(y.untyped_storage()))
        assert all(output.expired() for output in outputs[:-1])

    for norm in model[::2]:
        norm.register_forward_hook(note)
    model(torch.randn(4, 32, device=DEVICE))
    assert len(outputs) == 8


def test_an_output_or_a_loss_that_is_kept_does_not_keep_the_input():
    def use(block, y):
        block.features = y.detach()
        return block.a(y)

    recomputed, _, x = pair(use)
    inputs = []
    recomputed.first.register_forward_hook(
        lambda module, args, y: inputs.append(StorageWeakRef(y.untyped_storage()))
    )
    loss = recomputed(x).sum()
    loss.backward()
    assert inputs[0].expired()


@pytest.mark.parametrize("changed", ["input", "weight", "bias"])
def test_a_change_in_place_is_refused_when_the_output_is_rebuilt(changed):
    model = apply_low_precision_norm(
        randomised(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))), recompute_output=True
    )
    x = torch.randn(2, 8, device=DEVICE)
    loss = model(x).sum()
    getattr(model[0], changed, x).detach().add_(1)
    with pytest.raises(RuntimeError, match="needed to rebuild its output"):
        torch.autograd.grad(loss, model[1].weight)


def test_torch_func_inside_the_forward():
    recomputed, plain, x = pair(lambda block, y: block.a(y) + torch.func.grad(lambda t: t.sin().sum())(y))
    assert_identical(step(recomputed, x), step(plain, x))


def test_an_interrupt_at_any_point_arrives():
    """Raised on entering each Python function in turn. One that ran as a finaliser would swallow it."""
    model, x = apply_low_precision_norm(small_net(), backend="torch", recompute_output=True), small_images()
    expected = step(model, x)
    for target in itertools.count():
        entered = itertools.count()

        def interrupt(frame, event, argument, target=target, entered=entered):
            # Not at a generator, which Python also enters to close it.
            is_ours = (
                "normsurgery" in frame.f_code.co_filename and not frame.f_code.co_flags & inspect.CO_GENERATOR
            )
            if event == "call" and (is_ours or frame.f_code.co_name == "__del__") and next(entered) == target:
                raise KeyboardInterrupt

        gc.disable()
        try:
            sys.setprofile(interrupt)
            model(x)
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
            gc.enable()
        assert next(entered) == target > 100
        break
    assert_identical(step(model, x), expected)
