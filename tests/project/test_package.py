"""The package as users install it."""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import typing
import zipfile

import pytest

from helpers.processes import ROOT, python
from helpers.selection import long
from normsurgery.options import CHOICES, NAMES, SurgeryKeywords

USE = """
import sys, torch, normsurgery
assert "installed" in normsurgery.__file__
assert not {"normsurgery.tools", "composer", "triton", "timm", "diffusers", "transformers"} & set(sys.modules)
model = normsurgery.apply_low_precision_norm(torch.nn.LayerNorm(4), backend="triton")
model.to("cuda" if torch.cuda.is_available() else "cpu")(torch.randn(2, 4).to(model.weight)).sum().backward()
print(normsurgery.summary(model).headline())
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree's package."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m source"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.network
@pytest.mark.parametrize("route", ["wheel", *long("git")])
def test_it_installs_and_runs_outside_the_checkout(route, source, tmp_path):
    requirement, installed = f"git+{source.as_uri()}", tmp_path / "installed"
    if route == "wheel":
        python("-m", "build", "--wheel", "--outdir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
        data = list((ROOT / "src").rglob("*.typed"))
        assert {str(p.relative_to(ROOT / "src")) for p in data} < set(zipfile.ZipFile(requirement).namelist())
    python("-m", "pip", "install", "--no-deps", "--target", installed, requirement)
    assert "1 of 1 norms taken" in python("-c", USE, cwd=tmp_path, PYTHONPATH=str(installed))
    (distribution,) = importlib.metadata.distributions(path=[str(installed)])
    points = {point.group: point for point in distribution.entry_points}
    assert (
        callable(points["console_scripts"].load())
        and points["llmfoundry_algorithms"].name == "low_precision_norm"
    )
    if importlib.util.find_spec("composer"):
        assert (
            repr(points["llmfoundry_algorithms"].load()(rmsnorm=False)) == "LowPrecisionNorm(rmsnorm=False)"
        )


def test_without_composer_the_error_says_what_to_install():
    pytest.importorskip("charset_normalizer")  # `import *` includes `load_recipe`
    script = "import sys; sys.modules['composer'] = None\n"
    script += "from normsurgery import *\nfrom normsurgery import LowPrecisionNorm"
    assert "pip install composer" in python("-c", script, status=1).splitlines()[-1]


def test_editors_see_every_option_with_its_choices():
    hints = typing.get_type_hints(SurgeryKeywords)
    assert sorted(hints) == sorted(NAMES)
    for name, choices in CHOICES.items():
        literal = typing.get_args(hints[name])[0] if name == "scale_dtype" else hints[name]
        assert typing.get_args(literal) == choices
