"""The package as users install it, and the docs as they read them."""

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import typing
import zipfile

import pytest

import normsurgery
from normsurgery.options import CHOICES, NAMES, SurgeryKeywords
from support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(route, source, tmp_path):
    requirement, installed = f"git+{source.as_uri()}", tmp_path / "installed"
    if route == "wheel":
        python("-m", "build", "--wheel", "--outdir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
        data = [path for kind in ("typed", "cpp", "h") for path in (ROOT / "src").rglob(f"*.{kind}")]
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
    script = "import sys; sys.modules['composer'] = None\n"
    script += "from normsurgery import *\nfrom normsurgery import LowPrecisionNorm"
    assert "pip install composer" in python("-c", script, status=1).splitlines()[-1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def has_its_libraries(snippet):
    """One stack has Composer, and the other has the model libraries."""
    needed = re.findall(r"^from (diffusers|peft|transformers) ", snippet, re.MULTILINE)
    return all(map(importlib.util.find_spec, needed + ["composer"] * ("LowPrecisionNorm(" in snippet)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:python|yaml)")], ids=lambda page: page.name
)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    """A page's Python blocks run in order. `train.yaml` is its last YAML block."""
    from normsurgery import load_recipe

    monkeypatch.chdir(tmp_path)
    for recipe in blocks(page, "yaml"):
        (tmp_path / "train.yaml").write_text(recipe)
        assert isinstance(load_recipe("train.yaml"), dict)
    snippets = filter(has_its_libraries, blocks(page, "python"))
    (tmp_path / "snippets.py").write_text("\n".join([*snippets, "print('the end')"]))
    assert "the end" in python("snippets.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")


def test_links_lead_somewhere_and_every_option_is_documented():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
    assert all(f"`{name}`" in (ROOT / "docs/options.md").read_text() for name in NAMES)


def test_links_to_a_heading_find_it():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE
            )
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in slugs, f"{page.name}: {target}#{anchor}"


def test_editors_see_every_option_with_its_choices():
    hints = typing.get_type_hints(SurgeryKeywords)
    assert sorted(hints) == sorted(NAMES)
    for name, choices in CHOICES.items():
        literal = typing.get_args(hints[name])[0] if name == "scale_dtype" else hints[name]
        assert typing.get_args(literal) == choices


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    names = [*normsurgery.__all__, *normsurgery.functional.__all__, "LowPrecisionNorm"]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
