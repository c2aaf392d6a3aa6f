"""The docs as users read them."""

import importlib.metadata
import importlib.util
import re

import pytest

import normsurgery
from helpers.processes import ROOT, python
from normsurgery.options import NAMES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def has_its_libraries(snippet):
    """One stack has Composer, and the other has the model libraries."""
    needed = re.findall(
        r"^from (diffusers|monai|nnunetv2|peft|physicsnemo|transformers)[ .]", snippet, re.MULTILINE
    )
    return all(map(importlib.util.find_spec, needed + ["composer"] * ("LowPrecisionNorm(" in snippet)))


def with_its_stacks(page):
    needs_composer = any("LowPrecisionNorm(" in snippet for snippet in blocks(page, "python"))
    marks = [pytest.mark.both_stacks("a snippet needs Composer")] if needs_composer else []
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.slow
@pytest.mark.parametrize("page", [with_its_stacks(page) for page in PAGES if blocks(page, "(?:python|yaml)")])
def test_the_snippets_run(page, tmp_path, monkeypatch):
    """A page's Python blocks run in order. `train.yaml` is its last YAML block."""
    monkeypatch.chdir(tmp_path)
    for recipe in blocks(page, "yaml"):
        pytest.importorskip("charset_normalizer")
        (tmp_path / "train.yaml").write_text(recipe)
        assert isinstance(normsurgery.load_recipe("train.yaml"), dict)
    snippets = filter(has_its_libraries, blocks(page, "python"))
    (tmp_path / "snippets.py").write_text("\n".join([*snippets, "print('the end')"]))
    assert "the end" in python("snippets.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")


def test_links_lead_somewhere_and_every_option_is_documented():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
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


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    names = [*normsurgery.__all__, *normsurgery.functional.__all__, "LowPrecisionNorm"]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
