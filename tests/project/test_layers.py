"""Imports point down the table in docs/architecture.md, and never go round in a circle."""

import ast
import graphlib
import re

from helpers.processes import ROOT

SOURCE = ROOT / "src"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.glob("normsurgery/**/*.py")
}


def imports(module):
    """Of our own modules, those inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {member if member in MODULES else node.module for member in members}
    return names & MODULES.keys()


def rows_by_place():
    table = (ROOT / "docs/architecture.md").read_text().split("\n\n## ")[0]
    places = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines() if line[:1] == "|"]
    return {place: row for row, names in enumerate(places) for place in names}


def test_imports_point_down_the_table():
    rows = rows_by_place()
    row_of = {module: rows[[*module.split("."), "__init__"][1]] for module in MODULES}
    assert [(a, b) for a in MODULES for b in imports(a) if row_of[b] < row_of[a]] == []


def test_no_modules_import_each_other():
    order = graphlib.TopologicalSorter({module: imports(module) for module in MODULES}).static_order()
    assert len(list(order)) == len(MODULES) > 100


def test_swap_and_recognition_need_neither_of_the_other_passes():
    first = [module for module in MODULES if re.match(r"normsurgery\.surgery\.(swap|recognition)", module)]
    for module in first:
        first += imports(module) - {*first}
    assert len(first) > 10 and not [
        module for module in first if re.search(r"surgery\.(fuse|recompute)", module)
    ]
