"""The `normsurgery` command. Imports wait until a command runs, since Triton reads its mode on import."""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import normsurgery
from normsurgery.kernel_tools.workloads import Workload
from normsurgery.options import CHOICES
from normsurgery.spec import KINDS
from normsurgery.spec.activations import ACTIVATIONS, GATE_ACTIVATIONS
from normsurgery.tools.reports import new_figure

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_LONG_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_STORAGE = ("save_format", "scale_rounding", "scale_dtype")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        if arguments.traceback:
            raise
        print(f"normsurgery {arguments.command}: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("normsurgery", description=normsurgery.__doc__)
    parser.add_argument("--version", action="version", version=normsurgery.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable) -> Callable[..., argparse.Action]:
        child = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        child.set_defaults(run=run)
        child.add_argument("--traceback", action="store_true", help="show where an error came from")
        return child.add_argument

    def dtype(text: str) -> str:
        return _LONG_NAMES.get(text, text)

    command("check", _check)

    def describe_norm(add: Callable[..., argparse.Action]) -> None:
        add("--groups", type=int, default=32, help="of a groupnorm (default: 32)")
        add("--activation", choices=ACTIVATIONS, help="fused after the norm")
        add("--scale-shift", action="store_true", help="with a scale and a shift for each sample and channel")
        add("--residual", action="store_true", help="a row norm of a sum, which it also returns")
        add(
            "--add",
            action="store_true",
            help="a groupnorm of the input plus a value for each sample and channel",
        )
        add("--per-token", action="store_true", help="with a scale and a shift in the input's shape")
        add("--gate", choices=GATE_ACTIVATIONS, help="a row norm times this activation of a gate")
        add("--gate-first", action="store_true", help="the gate multiplies the input")
        add("--row-groups", action="store_true", help="the last two dimensions are the groups of a row")
        add("--channels-first", action="store_true", help="a row norm over dimension 1")
        add("--no-affine", action="store_true", help="without weight and bias")
        add("--layout", choices=("contiguous", "channels-last"), default="contiguous")
        add("--dtype", type=dtype, choices=DTYPES, default="bf16", help="of the input (default: bf16)")
        add("--weight-dtype", type=dtype, choices=DTYPES, default="fp32", help="default: fp32")
        add("--autocast", type=dtype, choices=("bf16", "fp16"), help="call it under autocast to this dtype")

    add = command("tune", _tune)
    add("kind", nargs="?", choices=KINDS, help="default: every kind, at the production shapes")
    add("shapes", nargs="*", type=_shape, help="such as 8x320x64x64 (default: the production shapes)")
    describe_norm(add)
    add("--seconds", type=float, default=math.inf, help="try nothing new after this long")
    add("--out", type=Path, metavar="JSON", help="default: the file that later runs on this GPU load")

    add = command("inspect", _inspect)
    add("kind", choices=KINDS)
    add("shape", type=_shape, help="such as 8x320x64x64; a row norm acts on the last dimension")
    describe_norm(add)
    add(
        "--target",
        default="sm_90",
        help="sm_75, sm_80, sm_86, sm_89, sm_90 (default), sm_100, sm_120 or gfx942",
    )
    for option in _STORAGE:
        add(
            f"--{option.replace('_', '-')}",
            choices=CHOICES[option],
            default=CHOICES[option][0],
            help="default: %(default)s",
        )
    add("--recompute-output", action="store_true", help="also count rebuilding the output")
    add("--json", action="store_true", help="print JSON")

    add = command("bench", _bench)
    add("--quick", action="store_true", help="fewer cases, within 6 minutes")
    add("--host", action="store_true", help="time the host's share of a call; needs no GPU")
    add("--only", metavar="TEXT", help="run only the cases with TEXT in their name")
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add(
        "--report",
        type=Path,
        metavar="JSON",
        help="time nothing; make the table and plot from earlier results",
    )
    add("--out", type=Path, default=Path("out/bench"), help="folder for the results (default: out/bench)")

    def describe_model(
        add: Callable[..., argparse.Action], dtypes: Sequence[str] = ("bf16", "fp16", "none")
    ) -> None:
        add("factory", help="package.module:function, which returns (model, loss_fn)")
        add("--recipe", type=Path, help="a YAML file with normsurgery's options")
        add("--dtype", type=dtype, choices=dtypes, default="bf16", help="the autocast dtype (default: bf16)")
        add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
        add("--plot", type=Path, metavar="FILE", help="also write a plot")

    describe_model(command("audit", _audit), ("bf16", "fp16"))
    describe_model(command("estimate", _estimate))

    add = command("what-fits", _what_fits)
    describe_model(add)
    add("--sizes", type=_sizes, required=True, help="for loss_fn(model, size): 1,2,4 or 1..64 or 5..129:4")
    add(
        "--budget",
        nargs="+",
        required=True,
        help="a card such as L4, cuda for this one, or an amount such as 24GiB",
    )
    add("--margin", default="5%", help="left free: 5%% (default), or such as 2GiB")
    add("--micro-batches", type=int, default=1, help="over which gradients are accumulated")
    add("--weight-copies", type=int, default=0, help="further copies of the trained weights, as for EMA")
    add("--shards", type=int, default=1, help="devices over which FSDP divides the weights")
    add("--optimizer", type=_optimizer, default="AdamW", help="one of torch.optim (default: AdamW), or none")
    return parser


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,×][1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape of positive sizes, such as 8x320x64x64")
    return tuple(map(int, re.findall(r"\d+", text)))


def _sizes(text: str) -> Sequence[int]:
    """A span includes its end, and may have a step."""
    if span := re.fullmatch(r"\s*(\d+)\s*(?:\.\.|-)\s*(\d+)\s*(?::\s*([1-9]\d*)\s*)?", text):
        return range(int(span[1]), int(span[2]) + 1, int(span[3] or 1))
    if not re.fullmatch(r"\s*\d+[\d,\s]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,2,4, or a span such as 5..129:4")
    return [int(size) for size in re.findall(r"\d+", text)]


def _optimizer(text: str) -> type[torch.optim.Optimizer] | None:
    classes = {name.lower(): cls for name, cls in vars(torch.optim).items() if isinstance(cls, type)}
    if text.lower() not in (*classes, "none"):
        raise argparse.ArgumentTypeError(f"torch.optim has no optimizer {text!r}")
    return classes.get(text.lower())


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _workload(arguments: argparse.Namespace, shape: tuple[int, ...]) -> Workload:
    return Workload(
        arguments.kind,
        shape,
        arguments.groups,
        arguments.activation,
        arguments.layout == "channels-last",
        DTYPES[arguments.dtype],
        DTYPES[arguments.weight_dtype],
        DTYPES.get(arguments.autocast),
        affine=not arguments.no_affine,
        modulated=arguments.scale_shift or arguments.per_token,
        per_token=arguments.per_token,
        gate=arguments.gate,
        gate_first=arguments.gate_first,
        row_groups=arguments.row_groups,
        residual=arguments.residual,
        added=arguments.add,
        channels_first=arguments.channels_first,
    )


def _tune(arguments: argparse.Namespace) -> int:
    """Time other launch plans on this GPU, and keep the faster ones for later runs."""
    given = [_workload(arguments, shape) for shape in arguments.shapes]
    if _device() == "cpu":
        raise RuntimeError("tuning times the Triton kernels, so it needs a GPU.")
    os.environ["TRITON_INTERPRET"] = "0"
    from normsurgery.kernel_tools.tuning import run

    print(run.tune(given or run.production(arguments.kind), arguments.out, arguments.seconds))
    return 0


def _check(arguments: argparse.Namespace) -> int:
    """Verify the kernels against float64 on this machine."""
    device = _device()
    os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
    from normsurgery.kernel_tools import check

    print(
        f"Checking on {torch.cuda.get_device_name()}."
        if device == "cuda"
        else "No GPU found: checking in Triton's interpreter."
    )
    outcomes = check.check(device)
    failed = sum(bool(outcome.problems) for outcome in outcomes)
    print(
        check.table(outcomes),
        f"{len(outcomes) - failed} of {len(outcomes)} cases agree with float64.",
        sep="\n",
    )
    return int(failed > 0)


def _inspect(arguments: argparse.Namespace) -> int:
    """Count a norm's bytes, instructions and launches and read its machine code, without a GPU."""
    os.environ["TRITON_INTERPRET"] = "0"
    from normsurgery.kernel_tools.inspection.counts import inspect_workload

    workload = _workload(arguments, arguments.shape)
    options = {name: getattr(arguments, name) for name in (*_STORAGE, "recompute_output")}
    inspection = inspect_workload(workload, arguments.target, **options)
    print(json.dumps(inspection.to_dict(), indent=1) if arguments.json else inspection)
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    """Time normsurgery beside its peers."""
    os.environ["TRITON_INTERPRET"] = "0"
    from normsurgery.kernel_tools.bench import report, run

    if arguments.report:
        print(report.write(report.read(arguments.report), arguments.out))
    else:
        flags = {name: getattr(arguments, name) for name in ("quick", "host", "only")}
        print(run.run(arguments.out, device=_device(), compiled=not arguments.no_compile, **flags))
    print(f"Results are in {arguments.out}.")
    return int(not arguments.report and "failed" in report.read(arguments.out / "results.json"))


def _audit(arguments: argparse.Namespace) -> int:
    """Find out whether surgery is safe for a model."""
    return _report(normsurgery.audit, arguments)


def _estimate(arguments: argparse.Namespace) -> int:
    """Count what surgery would save in a model's training step on a GPU. It needs none."""
    return _report(normsurgery.estimate, arguments)


def _what_fits(arguments: argparse.Namespace) -> int:
    """Find the largest batch, side or clip that trains in a GPU's memory. It needs no GPU."""
    names = "sizes", "margin", "optimizer", "micro_batches", "weight_copies", "shards"
    keywords = {name: getattr(arguments, name) for name in names}
    return _report(
        functools.partial(normsurgery.what_fits, budget=" ".join(arguments.budget), **keywords), arguments
    )


def _report(tool: Callable, arguments: argparse.Namespace) -> int:
    module, _, name = arguments.factory.partition(":")
    if not (module and name):
        raise ValueError(f"expected package.module:function, not {arguments.factory!r}.")
    module = module.removesuffix(".py").replace("/", ".")
    options = normsurgery.load_recipe(arguments.recipe) if arguments.recipe else {}
    # Find out now, not afterwards, whether the results can be written.
    for path in filter(None, (arguments.json, arguments.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    if arguments.plot:
        new_figure(1, 1)
    sys.path.insert(0, os.getcwd())
    factory = getattr(importlib.import_module(module), name, None)
    if not callable(factory):
        raise ValueError(f"{module} has no function {name!r}.")
    built = factory()
    if not (isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], torch.nn.Module)):
        raise ValueError(f"{arguments.factory} must return (model, loss_fn), not {type(built).__name__}.")
    report = tool(*built, autocast_dtype=DTYPES.get(arguments.dtype), **options)
    print(report)
    if arguments.json:
        report.to_json(arguments.json)
    if arguments.plot:
        report.plot(arguments.plot)
    return 0
