"""The audit finds planted harm, clears harmless norms, and leaves no trace."""

import functools
import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normsurgery
from helpers.models import DEVICE, randomised, small_images, small_net
from helpers.readers import NEED_FP32, OWN_CASTS, Reading, rows
from helpers.results import assert_identical
from normsurgery import apply_low_precision_norm, summary
from normsurgery.cli import main

# The default would do these models no harm.
audit = functools.partial(normsurgery.audit, output_dtype="autocast")


class Block(nn.Module):
    """With an `offset`, the norm's output is accurate in 16 bits, but its signal lies in the bits that are lost."""

    def __init__(self, offset=0.0, harmless=False):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32)
        self.offset, self.harmless = offset, harmless
        nn.init.constant_(self.norm.bias, offset)

    def forward(self, x):
        if self.harmless:  # stock autocast rounds this output too, on its way into the linear layer
            return x + self.last(self.norm(self.first(x))).tanh() * 0.01
        return x + self.last(self.norm(self.first(x)) - self.offset).tanh()


def blocks(count, planted=(), offset=1000.0):
    return nn.Sequential(*(Block(offset * (index in planted)) for index in range(count))).to(DEVICE)


def block_loss(model):
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return (model(x) - x.roll(1, 1)).square().mean()


def net_loss(model):
    return (model(small_images()).float() - 1).square().mean()


@pytest.mark.parametrize("planted", [(), (0,), (7,), (2, 5)])
def test_exactly_the_planted_norms_are_listed(planted, tmp_path):
    model = blocks(8, planted)
    report = audit(model, block_loss, progress=False)
    assert report.exclude == [f"{index}.norm" for index in planted]
    assert max(norm.output_error for norm in report.norms) < 0.003  # none is wrong in itself
    errors = {name: comparison.gradient_error for name, comparison in report.comparisons.items()}
    if planted:
        assert errors["surgery"] > 10 * errors["stock autocast"] > 5 * errors["surgery with exclude"]
        worst = sorted(report.norms, key=lambda norm: -norm.gradient_effect)[: len(planted)]
        assert {norm.name for norm in worst} == set(report.exclude)
    pytest.importorskip("charset_normalizer")
    from normsurgery import load_recipe

    (tmp_path / "recipe.yaml").write_text(report.recipe)
    apply_low_precision_norm(model, **load_recipe(tmp_path / "recipe.yaml"))
    assert [entry.name for entry in summary(model) if entry.status == "skipped"] == report.exclude


def test_the_default_needs_no_norm_excluded():
    report = normsurgery.audit(blocks(4, (1, 3)), block_loss, progress=False)
    errors = {name: comparison.gradient_error for name, comparison in report.comparisons.items()}
    assert not report.exclude and errors["surgery"] < 1.1 * errors["stock autocast"]


@pytest.mark.parametrize("output_dtype", ["auto", "autocast"])
@pytest.mark.parametrize("reader", [*NEED_FP32, *OWN_CASTS])
def test_it_reports_on_any_model_that_stock_autocast_trains(reader, output_dtype):
    if reader == "a reentrant checkpoint" and torch.__version__ < "2.8":
        pytest.skip("this torch's autocast keeps the checkpoint's cast of a weight, which has no gradient")
    model = Reading((NEED_FP32 | OWN_CASTS)[reader])
    report = audit(
        model, lambda m: m(rows()).float().square().mean(), output_dtype=output_dtype, progress=False
    )
    assert report.comparisons["stock autocast"].gradient_error < 0.05
    assert output_dtype == "autocast" or not (report.exclude or report.failures)
    assert report.exclude == ["norm"] or not report.failures


def test_the_estimated_effect_is_near_the_measured_one():
    report = audit(blocks(4, (1,), offset=40.0), block_loss, progress=False)
    assert 1 / 3 < report.norms[1].gradient_effect / report.comparisons["surgery"].gradient_error < 3


def test_a_large_offset_that_stock_autocast_loses_too_is_harmless():
    model = nn.Sequential(Block(), Block(30.0, harmless=True)).to(DEVICE)
    assert not audit(model, block_loss, progress=False).exclude


def test_harm_in_a_branch_with_a_small_gradient_is_found():
    model = nn.ModuleList([Block(), Block(1000.0)]).to(DEVICE)
    report = audit(model, lambda m: block_loss(m[0]) + 0.01 * block_loss(m[1]), progress=False)
    assert report.exclude == ["1.norm"] and report.comparisons["surgery"].gradient_error < 0.02


def test_an_output_beyond_fp16_is_found_only_in_fp16():
    model = blocks(3)
    with torch.no_grad():
        model[1].norm.weight.fill_(1e5)
    model[1].norm.register_forward_hook(lambda module, args, y: y / 1e5)
    assert not audit(model, block_loss, progress=False).exclude
    report = audit(model, block_loss, autocast_dtype=torch.float16, progress=False)
    assert report.exclude == ["1.norm"]
    assert json.loads(report.to_json())["comparisons"]["surgery"]["gradient_error"] is None


def test_a_norm_whose_16_bit_output_makes_the_model_raise_is_found():
    model = blocks(4)
    linear = model[2].last
    linear.forward = torch.autocast(DEVICE, enabled=False)(linear.forward)
    report = audit(model, block_loss, progress=False)
    assert (
        report.exclude == ["2.norm"] and "dtype" in report.failures[0] and "the model raised" in str(report)
    )


def test_the_number_of_passes_does_not_grow_with_the_norms(capsys):
    for count in (2, 40):
        calls = []
        audit(blocks(count), lambda model, calls=calls: calls.append(1) or block_loss(model))
        assert len(calls) == 4
    assert "surgery on 40 of 40 norms" in capsys.readouterr().err


def test_the_figures_for_each_norm(kernels):
    model = small_net()
    report = audit(model, net_loss, backend="triton", exclude="7", progress=False)
    x = model[0](small_images())
    group, layer = report.norms
    assert (group.input_min, group.input_max) == pytest.approx((x.min().item(), x.max().item()))
    rows = x.view(8, -1)
    assert group.mean_over_spread == pytest.approx(
        (rows.mean(1).abs() / rows.std(1, correction=0)).max().item()
    )
    # From an fp32 input and an fp32 pre-activation to the 16-bit input alone.
    assert (group.bytes_saved, layer.bytes_saved) == (6 * x.numel(), 2 * 4 * 144)
    assert 1e-3 < group.output_error < 3e-3 and group.loss_effect > 0
    assert report.not_audited == {"7": "excluded by '7'"}
    assert report.comparisons["surgery"].live_bytes < report.comparisons["stock autocast"].live_bytes
    assert 0.999 < report.comparisons["surgery"].gradient_cosine < 1


def test_dropout_checkpointing_and_in_place_followers_are_no_noise():
    model = randomised(
        nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.5), nn.LayerNorm(32), nn.ReLU(True), Block())
    )

    def loss(model):
        return block_loss(lambda x: checkpoint(model, x + torch.randn_like(x), use_reentrant=False))

    report = audit(model, loss, progress=False)
    assert not report.exclude and report.comparisons["surgery"].gradient_error < 0.05
    assert all(norm.gradient_effect > 0 for norm in report.norms) and model[1].p == 0.5


@pytest.mark.parametrize("fails_at", [None, 1, 4])
def test_everything_is_left_as_it_was(fails_at):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.1), small_net()).to(DEVICE)
    apply_low_precision_norm(model, save_format="int8", exclude="*.5")
    net_loss(model).backward()
    model[0].weight.grad, calls = None, []

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters() if p.grad is not None)]
        modules = [(type(m), dict(vars(m)), len(m._forward_hooks)) for m in model.modules()]
        rest = (
            modules,
            [t.data_ptr() for t in tensors],
            summary(model),
            random.getstate(),
            np.random.get_state()[2],
        )
        return [*(t.clone() for t in tensors), torch.get_rng_state()], rest

    def loss(model):
        calls.append(random.random() + np.random.rand() + torch.rand(()).item())
        model[0].bias.data += 1
        result = net_loss(model)
        if len(calls) == fails_at:
            raise KeyError("planted")
        return result

    before = state()
    if fails_at:
        with pytest.raises(KeyError, match="planted"):
            audit(model, loss, progress=False)
    else:
        audit(model, loss, progress=False)
    assert_identical(state()[0], before[0])
    assert state()[1] == before[1] and len(set(calls)) == 1


def test_the_users_matmul_precision_survives():
    torch.set_float32_matmul_precision("high")
    try:
        audit(small_net(), net_loss, progress=False)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_bf16_model_gets_an_fp32_reference():
    model = nn.Sequential(nn.Embedding(9, 32), Block()).to(DEVICE, torch.bfloat16)
    report = audit(model, lambda m: m(torch.arange(9, device=DEVICE)).float().square().mean(), progress=False)
    assert 0 < report.comparisons["stock autocast"].gradient_error < 0.02
    x = torch.randn(2, 32, device=DEVICE).bfloat16().requires_grad_()
    report = audit(model[1], lambda m: m(x).float().square().sum(), progress=False)
    assert 0 < report.comparisons["stock autocast"].gradient_error < 0.02 and x.grad is None
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("loss", "settings", "message"),
    [
        (lambda model: model(small_images()), {}, "scalar tensor, not a tensor of shape"),
        (lambda model: net_loss(model).item(), {}, "scalar tensor, not float"),
        (lambda model: net_loss(model) / 0, {}, "finite loss"),
        (net_loss, {"autocast_dtype": torch.float32}, "autocast_dtype must be"),
        (net_loss, {"layernrom": False}, "Did you mean"),
    ],
)
def test_bad_input(loss, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit(small_net(), loss, progress=False, **settings)


def factory():
    return blocks(3, (1,)), block_loss


def test_from_the_shell(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = tmp_path / "audit.json", tmp_path / "audit.png"
    pytest.importorskip("charset_normalizer")
    (tmp_path / "recipe.yaml").write_text("output_dtype: autocast")
    flags = ["--recipe", str(tmp_path / "recipe.yaml"), "--json", str(files[0]), "--plot", str(files[1])]
    assert main(["audit", f"{__name__}:factory", *flags]) == 0
    assert '"autocast"\n    exclude: ["1.norm"]' in capsys.readouterr().out
    assert json.loads(files[0].read_text())["exclude"] == ["1.norm"] and files[1].read_bytes().startswith(
        b"\x89PNG"
    )
    for bad, message in (
        (__name__, "package.module:function"),
        (f"{__name__}:missing", "no function"),
        ("os:getcwd", "must return"),
    ):
        assert main(["audit", bad]) == 2 and message in capsys.readouterr().err


def test_in_a_notebook():
    assert "<td>1.norm (exclude)" in audit(*factory(), progress=False)._repr_html_()


def test_a_model_that_sets_cudnn_flags():
    def loss(model):
        with torch.backends.cudnn.flags(enabled=False):
            torch.get_float32_matmul_precision()
            return model(small_images()).float().square().mean()

    def switches():
        cudnn = torch.backends.cudnn
        return (
            cudnn.allow_tf32,
            torch.get_float32_matmul_precision(),
            hasattr(cudnn, "conv") and cudnn.conv.fp32_precision,
        )

    with torch.backends.cudnn.flags(allow_tf32=True):
        before = switches()
        assert len(audit(small_net(), loss, progress=False).norms) == 3
        assert switches() == before


@pytest.mark.parametrize("output_dtype", ["auto", "autocast"])
def test_inference_is_judged_by_its_outputs(output_dtype):
    """The second norm takes away an offset that leaves a 16-bit output no digits."""
    model = nn.Sequential(nn.LayerNorm(32), nn.LayerNorm(32)).requires_grad_(False)
    model[0].bias += 300
    x = torch.randn(8, 32)
    report = audit(model, lambda model: {"sample": model(x)}, progress=False, output_dtype=output_dtype)
    assert report.exclude == ["0"] * (output_dtype == "autocast") and "output error" in str(
        report.sections()[1]
    )
