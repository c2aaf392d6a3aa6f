"""`recompute_output` frees the norm's output and changes no gradient."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from normsurgery import NormSurgeryWarning, apply_low_precision_norm, recomputing, restore_torch_norms
from normsurgery.core import recompute
from normsurgery.tools.memory import live_bytes
from normsurgery.tools.workloads import Workload
from support import DEVICE, assert_identical, assert_same, autocast, randomised, small_images, small_net, step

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
        y = self.norm(self.first(x))
        self.output = StorageWeakRef(y.untyped_storage())
        return self.use(self, y)


def pair(use, **options):
    """The same block with and without recompute, and its input."""
    plain = randomised(Block(use))
    recomputed = apply_low_precision_norm(copy.deepcopy(plain), recompute_output=True, **options)
    return recomputed, apply_low_precision_norm(plain, **options), torch.randn(2, 6, 32, device=DEVICE)


def one_linear(block, y):
    return block.a(y)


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
        consumer = y.sin()
    rebuilt = consumer.grad_fn._saved_self
    assert rebuilt.data_ptr() != y.data_ptr() and rebuilt.stride() == y.stride()
    assert_same([rebuilt], [y], 0 if save_format == "half" else 0.015)


def test_several_consumers_share_one_rebuild(kernels):
    recomputed, _, x = pair(lambda block, y: block.a(y) + block.b(y), backend="triton")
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
    assert not recompute._hooks_are_set()
    recomputed.use = one_linear
    assert_identical(step(recomputed, x), step(plain, x))


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x.detach().requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant, backend, recwarn):
    plain = apply_low_precision_norm(small_net(), backend=backend)
    model = apply_low_precision_norm(
        Checkpointed(copy.deepcopy(plain), reentrant), backend=backend, recompute_output=True
    )
    assert_identical(step(model, small_images(), dtype=BF16), step(plain, small_images(), dtype=BF16))
    # The reentrant kind builds an ordinary graph in backward, where recompute still applies.
    assert sum("checkpointing" in str(w.message) for w in recwarn) == (not reentrant)


def test_a_users_hooks_see_every_tensor(backend):
    recomputed, plain, x = pair(one_linear, backend=backend)
    shapes = {recomputed: [], plain: []}
    with pytest.warns(NormSurgeryWarning, match="saved-tensor hooks"):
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
