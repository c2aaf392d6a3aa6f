"""Runs `estimate` on every architecture that trains under bf16 autocast, once it is shrunk.

Usage: python benchmarks/estimate_architectures.py [LIBRARY or ARCHITECTURE ...]
The exit status is 1 if fewer than 90% get a report, or if an error does not name the line that caused it.
"""

import copy
import functools
import logging
import os
import re
import sys
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

import shrunk_models
from normsurgery import estimate
from normsurgery.tables import Table

OUTCOMES = REPORT, NAMED, UNNAMED = "a report", "an error that names the line", "another error"


def loss_of(inputs, model):
    outputs = [leaf for leaf in tree_leaves(model(**copy.copy(inputs))) if isinstance(leaf, torch.Tensor)]
    return sum(output.float().mean() for output in outputs if output.requires_grad)


def trainable(build):
    """The model and a loss with which a real step works, or None."""
    torch.manual_seed(0)
    for model, inputs in shrunk_models.attempts(build):
        try:
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(inputs, model.train())
            loss.backward()
        except Exception:
            continue
        return model, functools.partial(loss_of, inputs)
    return None


def outcome(model, loss_fn):
    """One of the outcomes, and what was assumed or what went wrong."""
    try:
        # With the memory options given, it counts two steps in place of five.
        report = estimate(model, loss_fn, save_format="int8", recompute_output=True, progress=False)
    except Exception as error:
        return NAMED if re.search(r"\.py:\d+, in ", str(error)) else UNNAMED, repr(error)
    return REPORT, " ".join(report.assumptions)


def main(chosen):
    os.environ["HF_HUB_OFFLINE"] = "1"  # some configs would fetch that of a backbone
    logging.disable()
    warnings.simplefilter("ignore")
    counts = {library: Counter() for library in shrunk_models.LIBRARIES}
    for library, builders in shrunk_models.LIBRARIES.items():
        for name, build in builders().items():
            if (not chosen or {library, name} & chosen) and (step := trainable(build)):
                kind, details = outcome(*step)
                counts[library][kind] += 1
                print(library, name, kind, details, sep="  ", flush=True)
    rows = [
        (library, count.total(), *(count[kind] for kind in OUTCOMES)) for library, count in counts.items()
    ]
    print(Table(("library", "architectures that train", *OUTCOMES), rows))
    total = sum(counts.values(), Counter())
    return int(not total or total[REPORT] < 0.9 * total.total() or total[UNNAMED] > 0)


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1:])))
