"""The memory targets, counted at full size."""

import pytest

pytest.importorskip("diffusers")

import stable_diffusion_memory as counted

pytestmark = pytest.mark.slow
MODES = ["normsurgery", "normsurgery int8", "normsurgery recompute", "normsurgery int8 recompute"]


@pytest.mark.parametrize(
    ("build", "targets"),
    [(counted.vae, (0.72, 0.61, 0.42, 0.25)), (counted.unet, (0.94, 0.90, 0.78, 0.70))],
    ids=["vae", "unet"],
)
def test_activation_bytes_over_composers_method(build, targets):
    kept = counted.bytes_per_sample(build, ["stock autocast", "Composer's method", *MODES])
    for mode, target in zip(MODES, targets):
        assert target - 0.06 < kept[mode] / kept["Composer's method"] <= target, mode
    assert kept[MODES[-1]] / kept["stock autocast"] <= (0.155 if build is counted.vae else 0.525)


@pytest.mark.parametrize(
    ("build", "targets"),
    [(counted.wan, {MODES[0]: 0.55, MODES[-1]: 0.30}), (counted.hunyuan, {MODES[-1]: 0.25})],
)
def test_video_vaes_over_stock_autocast(build, targets):
    kept = counted.bytes_per_sample(build, ["stock autocast", *targets])
    for mode, target in targets.items():
        assert 0.1 < kept[mode] / kept["stock autocast"] <= target, mode


def test_the_comparison_with_checkpointing():
    import against_checkpointing as compared

    stock, checkpointed, ours = (
        compared.eager(counted.vae, *compared.CASES[index], batch=1) for index in (0, 1, 3)
    )
    assert ours[0] < stock[0] / 3 and checkpointed[0] < stock[0]
    assert ours[1] == stock[1] < checkpointed[1]
