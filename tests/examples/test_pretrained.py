"""Real weights from Hugging Face."""

import pytest
import torch

pytest.importorskip("diffusers")
pytest.importorskip("transformers")

import pretrained
from helpers.launches import kernels_run
from helpers.quick_bf16 import QuickBf16
from normsurgery import apply_low_precision_norm, audit, summary
from normsurgery.tools.accuracy import relative_error

pytestmark = pytest.mark.network


@pytest.mark.parametrize(
    ("name", "size", "norms", "backend_name"),
    [
        ("unet", 1, 51, "auto"),
        ("distilgpt2", 24, 13, "triton"),
        ("bert", 24, 26, "auto"),
        ("t5", 24, 32, "auto"),
        ("smollm2", 24, 61, "auto"),
    ],
)
def test_every_norm_is_taken_and_the_function_is_kept(name, size, norms, backend_name):
    model, loss_fn = getattr(pretrained, name)(size)
    loss, exact = pretrained.loss_and_gradient(model, loss_fn)
    with kernels_run() as launched:
        our_loss, ours = pretrained.loss_and_gradient(model, loss_fn, "normsurgery", backend=backend_name)
    assert backend_name == "auto" or len(launched) >= 3 * norms
    assert relative_error(our_loss, loss) < 1e-5 and relative_error(ours, exact) < 2e-4
    with QuickBf16():
        errors = pretrained.bf16_errors(model, loss_fn, exact)
    assert errors["normsurgery"] < 2 * errors["stock autocast"], errors
    report = summary(apply_low_precision_norm(model))
    assert len(report) == norms and not report.counts["skipped"]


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


@pytest.mark.parametrize(("name", "size"), [("bert", 24), ("gpt2", 24), ("unet", 1)])
def test_audit_clears_them(name, size):
    model, loss_fn = getattr(pretrained, name)(size)
    with QuickBf16():
        report = audit(model, loss_fn, progress=False)
    assert not report.exclude and not report.not_audited and report.passes == 4
    assert report.comparisons["surgery"].live_bytes < report.comparisons["stock autocast"].live_bytes
