"""Which cases the default run has. `--all` has every one. CONTRIBUTING.md describes the markers."""

import itertools
import re

import pytest


def long(*cases):
    """For `parametrize`: cases that only `--all` runs. A tuple is the values of one case."""
    values = [case if type(case) is tuple else (case,) for case in cases]
    return [pytest.param(*each, marks=pytest.mark.long) for each in values]


def is_long(item):
    patterns = [marker.args[0] for marker in item.iter_markers("long_if")]
    return item.get_closest_marker("long") or any(
        re.search(pattern, item.callspec.id) for pattern in patterns
    )


def needs_another_process(item):
    return bool({"uninterpreted", "ranks"} & set(item.fixturenames))


def runs_triton(item):
    return "kernels" in item.fixturenames or _values(item).get("backend") == "triton"


def by_test(items):
    """The cases of each test function."""
    return [list(cases) for _, cases in itertools.groupby(items, lambda item: (item.path, item.originalname))]


def covering(cases, size):
    """Cheap cases all stay. A costly one stays if it adds a combination of that many values that no other has."""
    size = min(size, len(_values(cases[0])))
    combinations = {case: set(itertools.combinations(_identities(case), size)) for case in cases}
    chosen = {case for case in cases if not _is_costly(case)}
    missing = set().union(*combinations.values()).difference(*map(combinations.get, chosen))
    while missing:
        best = max(cases, key=lambda case: len(combinations[case] & missing))
        chosen.add(best)
        missing -= combinations[best]
    return chosen


def _is_costly(item):
    return runs_triton(item) or needs_another_process(item) or item.get_closest_marker("slow")


def _values(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _identities(item):
    """Values need be neither hashable nor comparable, but each case of a test gets the same objects."""
    return [(name, id(value)) for name, value in _values(item).items()]
