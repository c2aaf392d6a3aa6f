"""The memory targets, counted at full size."""

import pytest
import torch

from helpers.processes import ROOT
from normsurgery import estimate

pytest.importorskip("diffusers")

import against_checkpointing as compared
import largest_sizes
import real_models
import stable_diffusion_memory as counted

pytestmark = pytest.mark.slow
MODES = ["normsurgery", "normsurgery int8", "normsurgery recompute", "normsurgery int8 recompute"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("factory", "targets", "over_stock"),
    [
        (real_models.sd_vae, (0.72, 0.61, 0.42, 0.25), 0.155),
        (real_models.sd_unet, (0.98, 0.94, 0.78, 0.70), 0.525),  # its attention reads fp32
    ],
    ids=["vae", "unet"],
)
def test_activation_bytes_over_composers_method(factory, targets, over_stock):
    kept = counted.bytes_per_sample(factory)
    for mode, target in zip(MODES, targets):
        assert target - 0.06 < kept[mode] / kept[counted.COMPOSER] <= target, mode
    assert kept[MODES[-1]] / kept["stock"] <= over_stock


@pytest.mark.long
@pytest.mark.parametrize(
    ("factory", "targets"),
    [(real_models.wan_vae, {MODES[0]: 0.55, MODES[-1]: 0.30}), (real_models.hunyuan_vae, {MODES[-1]: 0.25})],
    ids=["wan", "hunyuan"],
)
def test_video_vaes_over_stock_autocast(factory, targets):
    kept = estimate(*factory(), progress=False).kept_bytes
    for mode, target in targets.items():
        assert 0.1 < kept[mode] / kept["stock"] <= target, mode


@pytest.mark.filterwarnings("ignore::normsurgery.NormSurgeryWarning")
def test_nnunet_over_stock_autocast():
    options = {"instancenorm": True, "save_format": "int8", "recompute_output": True}
    kept = estimate(*real_models.nnunet(), torch.float16, progress=False, **options).kept_bytes
    assert 0.2 < kept["normsurgery"] / kept["stock"] <= 0.36


@pytest.mark.long
def test_the_manuals_first_row_of_what_fits_is_current():
    label, case = next(iter(largest_sizes.CASES.items()))
    published = (ROOT / "docs/counting-memory.md").read_text()
    assert f"| {' | '.join([label, *largest_sizes.row(*case)])} |" in published


@pytest.mark.long
def test_the_comparison_with_checkpointing(counting_in_new_processes):
    """It runs backward on fake tensors, after which autograd refuses to work in a fork."""
    plain, work = compared.eager(real_models.sd_vae, False, 1)
    with pytest.warns(match="recompute_output does not apply where activation checkpointing"):
        checkpointed, more_work = compared.eager(real_models.sd_vae, True, 1)
    assert plain[MODES[-1]] < plain["stock"] / 3
    assert checkpointed[MODES[0]] < checkpointed["stock"] < plain["stock"]
    assert work[MODES[-1]] == work["stock"] < more_work["stock"]
