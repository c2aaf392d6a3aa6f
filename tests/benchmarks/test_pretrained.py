"""Real weights from Hugging Face."""

import copy

import pytest
import torch

pytest.importorskip("diffusers")
pytest.importorskip("sklearn")
pytest.importorskip("transformers")

import pretrained
from helpers.launches import kernels_run
from helpers.models import autocast
from helpers.quick_bf16 import QuickBf16
from helpers.selection import long
from normsurgery import apply_low_precision_norm, audit, summary
from normsurgery.kernel_tools.accuracy import relative_error

pytestmark = pytest.mark.network


@pytest.mark.long_if("triton")
@pytest.mark.parametrize(
    ("name", "size", "norms", "backend_name"),
    [
        ("distilgpt2", 24, 13, "triton"),
        ("t5", 24, 32, "auto"),
        *long(("unet", 1, 51, "auto"), ("bert", 24, 26, "auto"), ("smollm2", 24, 61, "auto")),
    ],
)
def test_every_norm_is_taken_and_the_function_is_kept(name, size, norms, backend_name):
    model, loss_fn = getattr(pretrained, name)(size)
    loss, exact = pretrained.loss_and_gradient(model, loss_fn)
    with kernels_run() as launched:
        our_loss, ours = pretrained.loss_and_gradient(model, loss_fn, "normsurgery", backend=backend_name)
    assert backend_name == "auto" or len(launched) >= 3 * norms
    assert relative_error(our_loss, loss) < 1e-5 and relative_error(ours, exact) < 2e-4
    if name != "t5":  # see the next test
        with QuickBf16():
            errors = pretrained.bf16_errors(model, loss_fn, exact, ["stock autocast", "normsurgery"])
        assert errors["normsurgery"] < 1.5 * errors["stock autocast"], errors
    report = summary(apply_low_precision_norm(model))
    assert len(report) == norms and not report.counts["skipped"]


def error_in_bf16(norm, x, change=lambda norm: None):
    """The largest of its output's and its gradients', against its own `forward` in fp32."""
    ours, results = apply_low_precision_norm(copy.deepcopy(norm), output_dtype="autocast"), []
    change(ours)
    for each, dtype in ((ours, torch.bfloat16), (norm, None)):
        with autocast(dtype):
            y = each(x)
        results.append(
            [y, *torch.autograd.grad(y, [x, each.weight], x.detach().cos().bfloat16().to(y.dtype))]
        )
    return max(map(relative_error, *results))


def test_each_norm_of_t5_is_within_one_rounding_on_its_real_input():
    """T5's whole gradient in bf16 moves severalfold with the last bit of a weight, so no bound on it means much."""
    (model, loss_fn), inputs = pretrained.t5(24), {}
    norms = [model.get_submodule(entry.name) for entry in summary(model)]
    hooks = [
        norm.register_forward_pre_hook(lambda norm, args: inputs.update({norm: args[0]})) for norm in norms
    ]
    loss_fn(model)
    for hook in hooks:
        hook.remove()
    assert len(inputs) == 32
    for norm, x in inputs.items():
        x = x.detach().requires_grad_()
        assert (
            error_in_bf16(norm, x) < 2**-8 < error_in_bf16(norm, x, lambda ours: ours.weight.data.mul_(1.005))
        )


def test_save_pretrained_and_from_pretrained(tmp_path):
    model, loss_fn = pretrained.t5(16)
    cls, expected = type(model), loss_fn(model)
    apply_low_precision_norm(model, recompute_output=True).save_pretrained(tmp_path)
    loaded = cls.from_pretrained(tmp_path).to(model.device)
    assert loaded.config.architectures == [cls.__name__] and torch.equal(loss_fn(loaded), expected)
    assert (
        len(
            model(
                input_ids=torch.ones(1, 3).long().to(model.device),
                labels=torch.ones(1, 3).long().to(model.device),
                output_hidden_states=True,
            ).decoder_hidden_states
        )
        == 7
    )


@pytest.mark.long
@pytest.mark.parametrize(("name", "size"), [("unet", 1), *long(("bert", 24), ("gpt2", 24))])
def test_audit_clears_them(name, size):
    model, loss_fn = getattr(pretrained, name)(size)
    with QuickBf16():
        report = audit(model, loss_fn, progress=False)
    assert not report.exclude and not report.not_audited and report.passes == 4
    assert report.comparisons["surgery"].live_bytes < report.comparisons["stock autocast"].live_bytes
