"""torch's private names live in `_compat`, and a torch that lacks one still gives right results."""

import ast

import pytest

from helpers.processes import ROOT, python
from normsurgery import _compat

OURS_OR_PYTHONS = {"_replace", "_asdict", "_fields", "_make"}
# Runs in a fork for each name, which is hidden only while `_compat` is imported: torch itself needs it.
WITHOUT_EACH = """
import copy, functools, importlib.util, os, pkgutil, sys, traceback, warnings
import torch, torch._subclasses, torch.utils._python_dispatch, torch._dynamo, torch._inductor.custom_graph_pass
from torch import nn

def train_without(path):
    module, _, names = path.partition(":")
    *owners, name = names.split(".")
    owner = functools.reduce(getattr, owners, pkgutil.resolve_name(module))
    value, resolve = getattr(owner, name), pkgutil.resolve_name
    if owners:  # an attribute of a class written in C cannot be deleted
        pkgutil.resolve_name = lambda other: resolve(other + "_gone" * (other == path))
    else:
        delattr(owner, name)
    found = importlib.util.spec_from_file_location("normsurgery._compat", sys.argv[1])
    found.loader.exec_module(sys.modules.setdefault(found.name, importlib.util.module_from_spec(found)))
    sys.modules[found.name].graph_pass_base()
    if not owners:
        setattr(owner, name, value)
    import normsurgery, normsurgery.cli, normsurgery.distributed
    normsurgery.audit
    stock = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    model, x = normsurgery.apply_low_precision_norm(copy.deepcopy(stock), recompute_output=True), torch.randn(3, 8, 4)
    found = [[m(x), *torch.autograd.grad(m(x).square().sum(), list(m.parameters()))] for m in (model, stock)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    found = [torch.func.grad(lambda x: m(x).square().sum())(x) for m in (model, stock)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)

warnings.simplefilter("ignore")
torch.manual_seed(0)
for path in sys.argv[2:]:
    if os.fork() == 0:
        try:
            train_without(path)
            print("works without", path)
        except Exception:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_a_torch_that_lacks_any_one_private_name():
    _compat.graph_pass_base()  # the one name that is looked up only when it is needed
    output = python(
        "-c", WITHOUT_EACH, _compat.__file__, *_compat.NAMES, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"
    )
    assert len(_compat.NAMES) > 20
    for path in _compat.NAMES:
        assert f"has no {path}, so" in output and f"works without {path}\n" in output, output


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not (
            isinstance(node.value, ast.Name) and node.value.id == "self"
        ):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))


def test_no_other_module_uses_a_private_name():
    found = {}
    for file in (ROOT / "src").rglob("*.py"):
        names = {
            n
            for n in private_names(ast.parse(file.read_text()))
            if n.startswith("_") and not n.endswith("__")
        }
        if names - OURS_OR_PYTHONS:
            found[file.name] = names
    assert set(found) == {"_compat.py", "interpreter.py"}, found  # the second patches Triton
