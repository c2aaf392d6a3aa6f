"""The sweep over other people's architectures."""

import pytest

pytest.importorskip("diffusers")

import architectures
import estimate_architectures
import shrunk_models
from helpers.processes import ROOT, python
from normsurgery import apply_low_precision_norm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::normsurgery.NormSurgeryWarning")]


@pytest.mark.parametrize(
    ("library", "name", "norms"),
    [
        ("transformers", "bert", {"fused": 5}),
        ("transformers", "mixtral", {"fused": 2, "taken": 3}),
        ("transformers", "t5", {"taken": 12}),
        ("timm", "convnext", {"taken": 14}),
        ("diffusers", "FluxTransformer2DModel", {"fused": 11, "taken": 12}),
    ],
)
def test_a_sample_matches_stock(library, name, norms):
    outcome = architectures.compare(shrunk_models.LIBRARIES[library]()[name])
    assert outcome[:2] == (norms, []) and len(outcome.ratios) == 4 and max(outcome.ratios) < 1.3


def test_a_seed_repeats_its_errors_and_another_gives_others():
    build = shrunk_models.transformers_builders()["bert"]
    first, again, other = (
        architectures.compare(build, precisions=["autocast"], seed=seed).ratios for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_wrong_norm_is_found_in_every_precision():
    def operate(model, **options):
        model.norm.variance_epsilon = 1e-3
        return apply_low_precision_norm(model, **options)

    assert (
        len(architectures.compare(shrunk_models.transformers_builders()["llama"], operate).differences) == 6
    )


@pytest.mark.long
@pytest.mark.parametrize(("library", "fewest"), [("transformers", 250), ("timm", 41), ("diffusers", 20)])
def test_every_architecture_matches_stock(library, fewest):
    output = python(ROOT / "benchmarks/architectures.py", library, minutes=180)
    assert output.count(f"\n{library}  ") >= fewest


@pytest.mark.long
@pytest.mark.parametrize(("name", "assumed"), [("jetmoe", "spread evenly"), ("m2m_100", "random number")])
def test_a_sample_gets_an_estimate_that_says_what_it_assumed(name, assumed):
    step = estimate_architectures.trainable(shrunk_models.transformers_builders()[name])
    outcome, assumptions = estimate_architectures.outcome(*step)
    assert outcome == estimate_architectures.REPORT and assumed in assumptions


@pytest.mark.long
def test_nine_in_ten_architectures_get_an_estimate():
    assert python(ROOT / "benchmarks/estimate_architectures.py", minutes=90).count("  a report") >= 300
