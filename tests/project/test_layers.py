"""Imports keep to the contracts in pyproject.toml."""

import pytest

from helpers.processes import ROOT, python

pytest.importorskip("importlinter")


@pytest.mark.slow
def test_every_import_contract_is_kept():
    script = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    assert "3 kept, 0 broken" in python("-c", script, cwd=ROOT)
