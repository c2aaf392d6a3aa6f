"""What users wrote or stored with a release keeps working. `stored_models.py` made the files."""

import inspect
import json
import pickle
import pickletools
import pkgutil
import re

import pytest
import torch

import normsurgery
import stored_models
from helpers.results import assert_same
from normsurgery import pickles, restore_torch_norms, summary
from normsurgery.backends.on_triton import tuned
from normsurgery.kernel_tools.bench import report
from normsurgery.tools.memory import live_bytes
from stored_models import STORED, images

OPTIONS = "**options"
LIBRARIES = ["diffusers", "timm", "transformers"]
RELEASES = ["0.1.0", "format2", "format3", "format4"]
# As the manual gave them, with the parameters of each.
PUBLIC = {
    "normsurgery.apply_low_precision_norm": f"model {OPTIONS}",
    "normsurgery.restore_torch_norms": "model",
    "normsurgery.summary": "model",
    "normsurgery.audit": f"model loss_fn autocast_dtype progress {OPTIONS}",
    "normsurgery.estimate": f"model loss_fn autocast_dtype progress {OPTIONS}",
    "normsurgery.what_fits": f"model loss_fn sizes budget autocast_dtype optimizer margin progress {OPTIONS}",
    "normsurgery.load_recipe": "path",
    "normsurgery.recomputing": "",
    "normsurgery.register_norm": "cls describe",
    "normsurgery.NormSpec": "kind eps weight bias num_groups normalized_shape unit_offset channels_first then",
    "normsurgery.LowPrecisionGroupNorm": "*args **kwargs",
    "normsurgery.LowPrecisionLayerNorm": "*args **kwargs",
    "normsurgery.LowPrecisionRMSNorm": "*args **kwargs",
    "normsurgery.functional.group_norm": f"input num_groups weight bias eps activation {OPTIONS}",
    "normsurgery.functional.layer_norm": f"input normalized_shape weight bias eps {OPTIONS}",
    "normsurgery.functional.rms_norm": f"input normalized_shape weight eps {OPTIONS}",
    "normsurgery.distributed.sharded_group_norm": f"local num_groups weight bias eps group reduce_param_grads activation {OPTIONS}",  # noqa: E501
    "normsurgery.tools.memory.live_bytes": "forward",
    "normsurgery.tools.baselines.stock_autocast": "",
    "normsurgery.compile_options": "",
    "normsurgery.tools.baselines.running_as": "model method",
}


@pytest.mark.parametrize("path", PUBLIC)
def test_public_names_keep_their_parameters(path):
    found = inspect.signature(pkgutil.resolve_name(path)).parameters.values()
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    released = PUBLIC[path].split()
    assert [name for p in found if (name := stars.get(p.kind, "") + p.name) in released] == released
    positional = [p.name for p in found if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional[: len(released)] == released[: len(positional)]


@pytest.mark.both_stacks("some of the pickles need Composer, and others the model libraries")
@pytest.mark.parametrize(
    ("name", "needs", "statuses"),
    [
        ("own-classes-0.1.0", [], "fused taken taken"),
        ("own-classes-format2", [], "fused taken taken"),
        ("default-format2", [], "taken taken taken"),
        ("fused-format2", [], "fused fused fused"),
        ("int8-recompute-format2", [], "fused fused fused"),
        ("adapted-format2", [], "taken fused taken"),
        ("libraries-0.1.0", LIBRARIES, "fused fused fused taken"),
        ("libraries-format2", LIBRARIES, "fused fused fused taken"),
        ("library-norms-format2", LIBRARIES, "taken " * 6 + "fused taken taken"),
        *[
            (f"{name}-{release}", needs, statuses)
            for release in RELEASES[2:]
            for name, needs, statuses in [
                ("own-classes", [], "fused taken taken"),
                ("default", [], "taken taken taken"),
                ("fused", [], "fused fused fused"),
                ("int8-recompute", [], "fused fused fused"),
                ("adapted", [], "taken fused taken"),
                ("recognised", [], "fused taken"),
                ("gated", [], "fused"),
                ("libraries", LIBRARIES, "fused fused fused taken"),
                ("library-norms", LIBRARIES, "taken " * 6 + "fused taken taken"),
            ]
        ],
    ],
)
def test_pickled_models_open_whole(name, needs, statuses):
    for library in needs:
        pytest.importorskip(library)
    model, expected = torch.load(STORED / f"{name}.pt", weights_only=False)
    assert [entry.status for entry in summary(model)] == statuses.split()
    y, recomputing = live_bytes(lambda: model(images()))
    assert_same([y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))], expected)
    recomputes = any(m.low_precision.recompute_output for m in model.modules() if hasattr(m, "low_precision"))
    normsurgery.apply_low_precision_norm(model, instancenorm=True)
    assert (recomputing < live_bytes(lambda: model(images()))[1]) == recomputes
    restore_torch_norms(model)
    assert all(
        pkgutil.resolve_name(f"{type(m).__module__}:{type(m).__name__}") is type(m) for m in model.modules()
    )


@pytest.mark.parametrize("name", ["own-classes", "int8-recompute", "adapted", "recognised", "gated"])
def test_a_new_pickle_names_only_the_loader(name):
    model, expected = torch.load(STORED / f"{name}-format3.pt", weights_only=False)
    pickled = pickle.dumps(model, protocol=2)
    names = {name for step, name, _ in pickletools.genops(pickled) if step.name == "GLOBAL"}
    assert [name for name in names if "normsurgery" in name] == ["normsurgery.pickles load"]
    again = pickle.loads(pickled)
    assert list(summary(again)) == list(summary(model))
    assert_same([again(images())], expected[:1])


def test_a_pickle_of_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 99, which needs a later version"):
        pickles.load(99, "norm")


@pytest.mark.older_stack("it needs Composer")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("release", RELEASES)
def test_a_composer_checkpoint_resumes_with_its_algorithm(release):
    pytest.importorskip("composer")
    algorithm = normsurgery.LowPrecisionNorm(layernorm=False)
    resumed = stored_models.trainer(load_path=str(STORED / f"composer-{release}.pt"), max_duration="2ep")
    assert list(map(repr, resumed.state.algorithms)) == [repr(algorithm)]
    assert summary(resumed.state.model).counts == {"fused": 1, "skipped": 1}
    saved = torch.load(STORED / f"composer-{release}.pt", weights_only=False)["state"]["model"]
    torch.testing.assert_close(resumed.state.model.state_dict(), saved, rtol=0, atol=0)
    resumed.fit()
    assert resumed.state.timestamp.epoch == 2


@pytest.mark.parametrize("release", ["0.1.0", "format4"])
def test_benchmark_results_give_the_same_report(release):
    now = report.markdown(report.read(STORED / f"bench-{release}.json"))
    then = (STORED / f"bench-{release}.md").read_text()
    assert re.sub(r"-{3,}| ", "", now) == re.sub(r"-{3,}| ", "", then)  # the tables' padding may differ


@pytest.mark.parametrize("release", RELEASES)
def test_an_audit_has_the_same_json(release):
    stored = json.loads((STORED / f"audit-{release}.json").read_text())
    today = json.loads(stored_models.audited().to_json())
    assert today.keys() >= stored.keys() and today["format"] == stored["format"] == 1
    assert [norm.keys() for norm in today["norms"]] == [norm.keys() for norm in stored["norms"]]
    assert (
        today["comparisons"].keys() == stored["comparisons"].keys() and today["exclude"] == stored["exclude"]
    )


@pytest.mark.parametrize("release", RELEASES[1:])
def test_an_estimate_keeps_every_field(release):
    stored = json.loads((STORED / f"estimate-{release}.json").read_text())
    today = json.loads(stored_models.estimated().to_json())
    assert today.keys() >= stored.keys() and today["format"] == 1 and today["norms"] == stored["norms"]


@pytest.mark.parametrize("release", RELEASES[2:])
def test_what_fits_keeps_every_field(release):
    stored = json.loads((STORED / f"what-fits-{release}.json").read_text())
    today = json.loads(stored_models.fitted().to_json())
    assert today.keys() >= stored.keys() and today["format"] == stored["format"] == 1
    for part in ("fixed_bytes", "largest", "counts"):
        assert today[part].keys() >= stored[part].keys()
    assert today["counts"]["stock"][0].keys() >= stored["counts"]["stock"][0].keys()


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_tuning_file_is_read_and_written_back_unchanged(release, tmp_path):
    path, again = STORED / f"tuning-{release}.json", tmp_path / "again.json"
    stored = json.loads(path.read_text())
    tuned.write(again, stored["gpu"], tuned.read(path))
    assert json.loads(again.read_text())["plans"] == stored["plans"] and len(stored["plans"]) == 2
