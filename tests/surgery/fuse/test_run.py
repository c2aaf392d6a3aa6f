"""Fusion happens where it is provably the same function, and nowhere else."""

import copy
import pickle

import pytest
import torch
from torch import nn

from helpers.launches import fused_in_kernels
from helpers.models import DEVICE, randomised, step
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm, restore_torch_norms, summary
from normsurgery.backends.on_triton.launch import recording


def images():
    return torch.randn(2, 8, 4, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def swapped_copy(model):
    return apply_low_precision_norm(copy.deepcopy(model), backend="triton")


class LeakySiLU(nn.SiLU):
    def forward(self, x):
        return super().forward(x) + 0.1 * x


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (nn.SiLU(), "silu"),
        (nn.ReLU(True), "relu"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.Mish(), "mish"),
        (nn.LeakyReLU(0.3, True), "leaky_relu"),
        (LeakySiLU(), "none"),
        (nn.Tanh(), "none"),
    ],
    ids=str,
)
def test_sequential_neighbours(activation, fused):
    stock = randomised(nn.Sequential(nn.GroupNorm(2, 8), activation, nn.Conv2d(8, 8, 1), activation))
    model = swapped_copy(stock)
    assert fused_in_kernels(model, images()) == [fused]
    assert summary(model)[0].status == ("taken" if fused == "none" else "fused")
    assert_same(step(model, images()), step(stock, images()))


def test_the_norm_and_the_activation_on_their_own_are_unchanged(kernels):
    stock = randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()))
    model = swapped_copy(stock)
    for part in (0, 1, slice(0, 1), slice(1, 2)):
        assert_same([model[part](images())], [stock[part](images())])


def test_a_sequential_that_is_edited_after_surgery(kernels):
    stock = randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()))
    model = swapped_copy(stock)
    for each in (stock, model):
        each.insert(1, nn.Softplus())
    assert_same(step(model, images()), step(stock, images()))
    assert "not go straight to an activation" in summary(model)[0].reason
    del model[1]
    assert summary(model)[0].status == "fused" and fused_in_kernels(model, images()) == ["silu"]


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_a_hook_on_either_module_suspends_fusion(kind, index, kernels):
    stock = randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()))
    model, x = swapped_copy(stock), images().requires_grad_()

    def double(module, first, output=None):
        return 2 * output if kind == "forward_hook" else (2 * first[0] + 1,)

    handles = [getattr(each[index], f"register_{kind}")(double) for each in (stock, model)]
    assert_same(step(model, x), step(stock, x))
    assert fused_in_kernels(model, x) == ["none"] and "hooks" in summary(model)[0].reason
    handles[1].remove()
    assert fused_in_kernels(model, x) == ["silu"]


def test_a_global_hook_sees_both_modules(kernels):
    model, seen = swapped_copy(randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()))), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(images())
    assert seen == [*model, model]


@pytest.mark.parametrize("activation", [nn.ReLU(True), nn.LeakyReLU(0.1, True)], ids=str)
@pytest.mark.parametrize("save_format", ["int8", "fp8"])
def test_a_relu_is_fused_with_8_bit_storage(activation, save_format):
    stock = randomised(nn.Sequential(nn.GroupNorm(2, 8), activation))
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton", save_format=save_format)
    assert fused_in_kernels(model, images()) == list(summary(model)[0].fused_with) != ["none"]
    assert_same(step(model, images()), step(stock, images()), 0.04)


class Reversed(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


def test_a_parent_with_nothing_to_fuse_is_left_alone():
    model = swapped_copy(randomised(Reversed(nn.GroupNorm(2, 8), nn.SiLU())))
    assert fused_in_kernels(model, images()) == ["none"]
    assert "not go straight to an activation" in summary(model)[0].reason
    assert "forward" not in vars(apply_low_precision_norm(model, output_dtype="autocast"))


@pytest.fixture
def resnet():
    block = pytest.importorskip("diffusers.models.resnet").ResnetBlock2D
    return lambda cls=block, **settings: randomised(cls(in_channels=8, temb_channels=6, groups=2, **settings))


@pytest.mark.parametrize(
    ("settings", "fused"),
    [
        ({}, ["silu", "silu"]),
        ({"time_embedding_norm": "scale_shift"}, ["silu", "silu"]),
        ({"non_linearity": "mish"}, ["mish", "mish"]),
        ({"non_linearity": "relu", "up": True}, ["relu", "relu"]),
    ],
    ids=str,
)
def test_diffusers_resnet_block(resnet, settings, fused):
    stock, inputs = resnet(**settings), (images(), torch.randn(2, 6, device=DEVICE))
    model = pickle.loads(pickle.dumps(swapped_copy(stock)))
    assert fused_in_kernels(model, *inputs) == fused
    assert [entry.status == "fused" for entry in summary(model)] == [name != "none" for name in fused]
    assert_same(step(model, *inputs), step(stock, *inputs))  # the shared SiLU still serves the time embedding
    assert_same([model.norm1(images())], [stock.norm1(images())])
    assert type(restore_torch_norms(model)) is type(stock)


def test_a_wrapper_that_holds_the_fusing_forward_outlives_restoring(resnet):
    stock = resnet()
    model = swapped_copy(stock)
    model.forward = model.forward
    assert_same(
        step(restore_torch_norms(model), images(), images()[:, :6, 0, 0]),
        step(stock, images(), images()[:, :6, 0, 0]),
    )


def other_forward(self, x, temb):
    h = self.norm1(x)
    return self.nonlinearity(h) + h


def test_versions_of_a_block_that_read_the_norms_output_twice(resnet, monkeypatch):
    cls = type(resnet())
    subclassed = resnet(type("Other", (cls,), {"forward": other_forward}))
    monkeypatch.setattr(cls, "forward", other_forward)
    for stock in (subclassed, resnet()):
        model = swapped_copy(stock)
        assert summary(model)["norm1"].status == "taken"
        assert_same(step(model, images(), None), step(stock, images(), None))


SOURCE = """
from torch import nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.GroupNorm(2, 8), nn.SiLU()
    def forward(self, x):
        g = x
        h = self.norm(x)
        {} = self.act(h)
        return g + h
"""


@pytest.mark.parametrize(
    ("running", "on_disk", "fused"), [("h", "h", "silu"), ("g", "g", "none"), ("g", "h", "none")]
)
def test_only_the_source_that_is_running_counts_as_proof(running, on_disk, fused, tmp_path):
    path, names = tmp_path / "block.py", {"__name__": "block"}
    path.write_text(SOURCE.format(on_disk))
    exec(compile(SOURCE.format(running), str(path), "exec"), names)
    stock = randomised(names["Block"]())
    model = swapped_copy(stock)
    assert fused_in_kernels(model, images()) == [fused]
    assert ("source of Block.forward is not available" in summary(model)[0].reason) == (running != on_disk)
    assert_same(step(model, images()), step(stock, images()))


def test_a_conditional_unet_with_checkpointing_and_its_decorated_forward(tmp_path):
    cls = pytest.importorskip("diffusers").UNet2DConditionModel
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    stock = randomised(
        cls(block_out_channels=[16], layers_per_block=1, norm_num_groups=4, cross_attention_dim=8, **blocks)
    )
    model = apply_low_precision_norm(copy.deepcopy(stock))
    model.enable_gradient_checkpointing()
    inputs = images()[:, :4], 3, torch.randn(2, 5, 8, device=DEVICE)
    assert summary(model)["conv_norm_out"].status == "fused"
    assert_same(step(model, *inputs), step(stock, *inputs))
    assert_same(model(*inputs, cross_attention_kwargs={"scale": 1.0})[:1], stock(*inputs)[:1])
    model.save_pretrained(tmp_path)
    assert (
        type(cls.from_pretrained(tmp_path)) is cls
        and f'"{cls.__name__}"' in (tmp_path / "config.json").read_text()
    )


@pytest.mark.parametrize("activation", [nn.Identity, nn.SiLU])
@pytest.mark.parametrize("affine", [True, False])
def test_a_scale_and_shift_are_fused_where_each_sample_is_one_row(affine, activation):
    class Adaptive(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.act = nn.LayerNorm(16, elementwise_affine=affine), activation()
            self.project = nn.Linear(16, 32)

        def forward(self, x):
            shift, scale = self.project(x).chunk(2, dim=-1)
            return self.act(self.norm(x) * (1 + scale) + shift)

    stock, x = randomised(Adaptive()), torch.randn(6, 16, device=DEVICE)
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton")
    with recording() as launches:
        assert_same(step(model, x), step(stock, x))
    assert {"gate_ptr", "shift_ptr"} <= set(launches[0].operands) and summary(model)[0].status == "fused"
    assert launches[0].constants.fields.activation == ("silu" if activation is nn.SiLU else "none")
