"""Builds every architecture of transformers, timm and diffusers that can be shrunk, and compares surgery with stock.

python benchmarks/architectures.py                      all of them
python benchmarks/architectures.py timm llama t5        a library, or single architectures
PYTHONPATH=tests python -m ptx_machine benchmarks/architectures.py --backend triton --precision autocast

The last runs the compiled kernels without a GPU.
Each gets random norm weights. Its outputs and gradients are compared in three precisions, with the defaults and with
int8 and recompute. Norms follow CUDA's rules on both sides, and under autocast the second call counts too.
The exit status is 1 if any differs.
"""

import argparse
import copy
import functools
import logging
import math
import os
import statistics
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import shrunk_models
from normsurgery import apply_low_precision_norm, summary
from normsurgery.kernel_tools.accuracy import relative_error
from normsurgery.tables import Table
from normsurgery.tools.baselines import CudaNorms

PRECISIONS = ("fp32", "bf16", "autocast")
# The options, and the relative error that they may add to the gradient in any precision.
MODES = {
    "defaults": ({}, 0.0),
    "int8 and recompute": ({"save_format": "int8", "recompute_output": True}, 0.05),
}
LEAST_ERROR = {"fp32": 1e-4, "bf16": 0.02, "autocast": 0.02}
# A random network can amplify any rounding, so the bound is a multiple of what rounding does to stock.
TIMES_STOCKS_ERROR = 4

WORTH_A_LOOK = 1.5  # times stock's error under autocast


class Outcome(NamedTuple):
    norms: Counter  # by status
    differences: list[str]
    # Under autocast with the defaults: the errors of output and gradient over stock's, on calls 1 and 2.
    ratios: tuple[float, ...] = ()


def step(model, inputs, precision, nudge=0.0):
    return steps(model, inputs, precision, nudge, calls=1)[0]


def steps(model, inputs, precision, nudge=0.0, calls=3):
    """Each call's outputs, gradients and output dtypes, for a copy whose weights are off by about `nudge`."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(int(nudge * 2**30))
    for parameter in model.parameters() if nudge else ():
        parameter.data *= 1 + nudge * torch.randn(parameter.shape, generator=generator)
    if precision == "bf16":
        model = model.bfloat16()
        inputs = tree_map_only(torch.Tensor, lambda t: t.bfloat16() if t.is_floating_point() else t, inputs)
    return [_one_call(model, inputs, precision) for _ in range(calls)]


def _one_call(model, inputs, precision):
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"), CudaNorms():
        result = model(**copy.deepcopy(inputs))
    leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    outputs = torch.cat([leaf.float().flatten() for leaf in leaves])
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = torch.arange(len(outputs)).cos()
    gradients = torch.autograd.grad(outputs, parameters, weights, materialize_grads=True)
    flat = torch.cat([gradient.to_dense().float().flatten() for gradient in gradients])
    return outputs.detach(), flat, [leaf.dtype for leaf in leaves]


def errors(results, exact):
    if results[0].shape != exact[0].shape:  # a speech model rounds its own output's length
        return [math.inf, math.inf]
    return [relative_error(result, right) for result, right in zip(results[:2], exact)]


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


def difference(results, stock, inputs, precision, exact, allowance):
    """How one call's results differ from stock's, or nothing."""
    problem, (output, gradient) = "", errors(results, exact)
    if output <= LEAST_ERROR[precision] and gradient <= LEAST_ERROR[precision] + allowance:
        return ""
    for of_output, of_gradient in bounds(stock, inputs, precision, exact):
        if output <= of_output and gradient <= of_gradient + allowance:
            return ""
        problem = f"errors of {output:.1e} and {gradient:.1e}, against {of_output:.1e} and {of_gradient:.1e}"
    return problem


def compare(build, operate=apply_low_precision_norm, precisions=PRECISIONS, seed=0):
    """None for an architecture that has no norm, or that does not run once it is shrunk."""
    torch.manual_seed(seed)
    for stock, inputs in shrunk_models.attempts(build):
        try:
            exact = step(stock, inputs, "fp32")
        except Exception:
            continue
        if all(part.isfinite().all() and part.any() for part in exact[:2]):
            break
    else:
        return None
    differences, ratios = [], []
    for precision in precisions:
        try:
            of_stock = step(stock, inputs, precision)
        except Exception:  # then surgery need not run either
            continue
        for mode, (options, allowance) in MODES.items():
            model, is_mixed = operate(copy.deepcopy(stock), **options), precision == "autocast"
            try:
                calls = steps(model, inputs, precision, calls=2 if is_mixed else 1)
            except Exception as error:
                differences.append(f"{precision}, {mode}: {error!r}")
                continue
            problems = [difference(results, stock, inputs, precision, exact, allowance) for results in calls]
            problems += ["other dtypes" for results in calls if results[2] != of_stock[2]]
            differences += [f"{precision}, {mode}: {problem}" for problem in filter(None, problems)][:1]
            if is_mixed and not options and all(0 < error < math.inf for error in errors(of_stock, exact)):
                ratios += [
                    a / b for each in calls for a, b in zip(errors(each, exact), errors(of_stock, exact))
                ]
    return Outcome(summary(operate(stock)).counts, differences, tuple(ratios))


def main(chosen, backend, precisions, seed):
    os.environ["HF_HUB_OFFLINE"] = "1"  # some configs would fetch that of a backbone
    logging.disable()
    warnings.simplefilter("ignore")
    rows, ratios, any_differs = [], [], False
    for library, builders in shrunk_models.LIBRARIES.items():
        outcomes = []
        for name, build in builders().items():
            operate = functools.partial(apply_low_precision_norm, backend=backend)
            is_chosen = not chosen or {library, name} & chosen
            if is_chosen and (outcome := compare(build, operate, precisions, seed)):
                outcomes.append(outcome)
                odd = [f"{ratio:.2f}" for ratio in outcome.ratios if max(outcome.ratios) > WORTH_A_LOOK]
                print(library, name, dict(outcome.norms), *odd, *outcome.differences, sep="  ", flush=True)
                ratios += [outcome.ratios] if outcome.ratios else []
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
    if ratios:
        means = ", ".join(f"{statistics.geometric_mean(column):.3f}" for column in zip(*ratios))
        print(f"Under autocast, error over stock's (output and gradient, on calls 1 and 2): {means}")
    return int(any_differs or not any(row[1] for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", default="auto", choices=("auto", "triton", "torch"))
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the inputs")
    arguments = parser.parse_args()
    sys.exit(main(set(arguments.names), arguments.backend, arguments.precision or PRECISIONS, arguments.seed))
