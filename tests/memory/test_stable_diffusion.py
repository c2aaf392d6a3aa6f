"""The memory targets, counted at full size."""

import pytest

pytest.importorskip("diffusers")

import stable_diffusion_memory as counted

MODES = ["normsurgery", "normsurgery int8", "normsurgery recompute", "normsurgery int8 recompute"]


@pytest.mark.parametrize(
    ("build", "targets"),
    [(counted.vae, (0.72, 0.61, 0.42, 0.31)), (counted.unet, (0.94, 0.90, 0.78, 0.73))],
    ids=["vae", "unet"],
)
def test_activation_bytes_over_composers_method(build, targets):
    kept = counted.bytes_per_sample(build, ["stock autocast", "Composer's method", *MODES])
    for mode, target in zip(MODES, targets):
        assert target - 0.06 < kept[mode] / kept["Composer's method"] <= target, mode
    if build is counted.vae:
        assert kept[MODES[-1]] < kept["stock autocast"] / 5
