"""Builds every architecture of transformers, timm and diffusers that can be shrunk, and compares surgery with stock.

python benchmarks/architectures.py                      all of them
python benchmarks/architectures.py timm llama t5        a library, or single architectures
PYTHONPATH=tests python -m ptx_machine benchmarks/architectures.py --backend triton --precision autocast

The last runs the compiled kernels without a GPU.
Each gets random norm weights. Its outputs and gradients are compared in three precisions, with the defaults and with
int8 and recompute. The exit status is 1 if any differs.
"""

import argparse
import copy
import functools
import logging
import os
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import shrunk_models
from normsurgery import apply_low_precision_norm, summary
from normsurgery.tables import Table
from normsurgery.tools.accuracy import relative_error

PRECISIONS = ("fp32", "bf16", "autocast")
# The options, and the relative error that they may add to the gradient in any precision.
MODES = {
    "defaults": ({}, 0.0),
    "int8 and recompute": ({"save_format": "int8", "recompute_output": True}, 0.05),
}
LEAST_ERROR = {"fp32": 1e-4, "bf16": 0.02, "autocast": 0.02}
# A random network can amplify any rounding, so the bound is a multiple of what rounding does to stock.
TIMES_STOCKS_ERROR = 4

# These scatter a norm's output into an fp32 tensor, so they need the `exclude` that docs/compatibility.md prescribes.
NEED_FP32_OUTPUTS = {"higgs_audio_v2": ["*layernorm"]}


class Outcome(NamedTuple):
    norms: Counter  # by status
    differences: list[str]


def step(model, inputs, precision, nudge=0.0):
    """All outputs, and all gradients, of a copy of the model whose weights are off by about `nudge`."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(int(nudge * 2**30))
    for parameter in model.parameters() if nudge else ():
        parameter.data *= 1 + nudge * torch.randn(parameter.shape, generator=generator)
    if precision == "bf16":
        model = model.bfloat16()
        inputs = tree_map_only(torch.Tensor, lambda t: t.bfloat16() if t.is_floating_point() else t, inputs)
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        result = model(**copy.deepcopy(inputs))
    leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    outputs = torch.cat([leaf.float().flatten() for leaf in leaves])
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = torch.arange(len(outputs)).cos()
    gradients = torch.autograd.grad(outputs, parameters, weights, materialize_grads=True)
    return outputs.detach(), torch.cat([gradient.to_dense().float().flatten() for gradient in gradients])


def errors(results, exact):
    return [relative_error(result, right) for result, right in zip(results, exact)]


def stock_errors(stock, inputs, precision, exact, nudges):
    """The largest over several roundings. None if stock itself does not run in that precision."""
    try:
        runs = [errors(step(stock, inputs, precision, nudge), exact) for nudge in nudges]
    except Exception:
        return None
    return [max(column) for column in zip(*runs)] if torch.tensor(runs).isfinite().all() else None


def bounds(stock, inputs, precision, exact):
    """Yields bounds for the output and the gradient. The second takes longer, and is less at the mercy of one draw."""
    # A few roundings, which may tip a near tie in a maximum or a router.
    unit = 2.0**-20 if precision == "fp32" else 2.0**-9
    for nudges in ([0.0], [unit * (1 + draw / 8) for draw in range(8)]):
        if (of_stock := stock_errors(stock, inputs, precision, exact, nudges)) is not None:
            yield [max(TIMES_STOCKS_ERROR * error, LEAST_ERROR[precision]) for error in of_stock]


def difference(model, stock, inputs, precision, exact, allowance):
    """How the model differs from stock, or nothing."""
    problem = ""
    try:
        output, gradient = errors(step(model, inputs, precision), exact)
    except Exception as error:
        return "" if stock_errors(stock, inputs, precision, exact, [0.0]) is None else repr(error)
    if output <= LEAST_ERROR[precision] and gradient <= LEAST_ERROR[precision] + allowance:
        return ""
    for of_output, of_gradient in bounds(stock, inputs, precision, exact):
        if output <= of_output and gradient <= of_gradient + allowance:
            return ""
        problem = f"errors of {output:.1e} and {gradient:.1e}, against {of_output:.1e} and {of_gradient:.1e}"
    return problem


def compare(build, operate=apply_low_precision_norm, precisions=PRECISIONS):
    """None for an architecture that has no norm, or that does not run once it is shrunk."""
    torch.manual_seed(0)
    for stock, inputs in shrunk_models.attempts(build):
        try:
            exact = step(stock, inputs, "fp32")
        except Exception:
            continue
        if all(part.isfinite().all() and part.any() for part in exact):
            break
    else:
        return None
    differences = []
    for mode, (options, allowance) in MODES.items():
        model = operate(copy.deepcopy(stock), **options)
        for precision in precisions:
            if problem := difference(model, stock, inputs, precision, exact, allowance):
                differences.append(f"{precision}, {mode}: {problem}")
    return Outcome(summary(operate(stock)).counts, differences)


def main(chosen, backend, precisions):
    os.environ["HF_HUB_OFFLINE"] = "1"  # some configs would fetch that of a backbone
    logging.disable()
    warnings.simplefilter("ignore")
    rows, any_differs = [], False
    for library, builders in shrunk_models.LIBRARIES.items():
        outcomes = []
        for name, build in builders().items():
            operate = functools.partial(
                apply_low_precision_norm, backend=backend, exclude=NEED_FP32_OUTPUTS.get(name, [])
            )
            if (not chosen or {library, name} & chosen) and (outcome := compare(build, operate, precisions)):
                outcomes.append(outcome)
                print(library, name, dict(outcome.norms), *outcome.differences, sep="  ", flush=True)
        norms = sum((outcome.norms for outcome in outcomes), Counter())
        whole = sum(not outcome.norms["skipped"] for outcome in outcomes)
        differing = sum(bool(outcome.differences) for outcome in outcomes)
        taken, any_differs = norms.total() - norms["skipped"], any_differs or differing > 0
        rows.append((library, len(outcomes), differing, whole, norms.total(), taken, norms["fused"]))
    print(
        Table(
            ("library", "architectures", "differ", "with every norm taken", "norms", "taken", "fused"), rows
        )
    )
    return int(any_differs or not any(row[1] for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", default="auto", choices=("auto", "triton", "torch"))
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    arguments = parser.parse_args()
    sys.exit(main(set(arguments.names), arguments.backend, arguments.precision or PRECISIONS))
