"""Timing a whole training step, with its memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from normsurgery.files import Json
from normsurgery.kernel_tools.bench import peers
from normsurgery.kernel_tools.bench.clock import Clock
from normsurgery.kernel_tools.bench.models import Transformer, UNet
from normsurgery.kernel_tools.bench.norms import TOLERANCE, WrongResult, skipped
from normsurgery.options import OptionValues
from normsurgery.surgery import apply_low_precision_norm, restore_torch_norms
from normsurgery.tools import baselines
from normsurgery.tools.memory import live_bytes

OUR_MODES: dict[str, OptionValues] = {
    peers.OURS: {},
    **peers.MODES,
    f"{peers.OURS} int8 recompute": {"save_format": "int8", "recompute_output": True},
}
BASELINES = {peers.STOCK: baselines.stock_autocast, peers.COMPOSER: baselines.composers_method}


INTERRUPTED = "the run was interrupted"


class Interrupted(KeyboardInterrupt):
    """Its argument has the methods of a step that were timed before."""


class Job(NamedTuple):
    name: str
    model: nn.Module
    loss: Callable[[nn.Module], Tensor]


def unet_job(device: str) -> Job:
    full_size = device == "cuda"
    batch, side = (8, 64) if full_size else (2, 32)
    with torch.device(device):
        model = UNet() if full_size else UNet(widths=(64, 128), depth=1)
        x, noise = torch.randn(2, batch, 4, side, side)
        step, context = torch.randint(1000, (batch,)), torch.randn(batch, 77, 768)
    name = f"{'Stable Diffusion' if full_size else 'small'} UNet, batch {batch}"
    return Job(name, model, lambda m: functional.mse_loss(m(x, step, context).float(), noise))


def transformer_job(device: str) -> Job:
    full_size = device == "cuda"
    batch, length = (16, 1024) if full_size else (4, 256)
    with torch.device(device):
        model = Transformer() if full_size else Transformer(1024, length, 256, 4, 4)
        tokens = torch.randint(model.tokens.num_embeddings, (batch, length + 1))
    name = f"{'GPT-2 small' if full_size else 'small transformer'}, batch {batch}"
    return Job(
        name,
        model,
        lambda m: functional.cross_entropy(m(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten()),
    )


@contextlib.contextmanager
def using(model: nn.Module, method: str, backend: Any, **options: Any) -> Iterator[None]:
    """Inside, the model's norms run by one of `BASELINES`, or one of `OUR_MODES` with those further options."""
    if method in BASELINES:
        with baselines.running_as(model, BASELINES[method]):
            yield
        return
    apply_low_precision_norm(model, backend=backend, **OUR_MODES[method], **options)
    try:
        yield
    finally:
        restore_torch_norms(model)


def time_step(job: Job, clock: Clock, compiled: bool) -> Json:
    """Time forward, backward and AdamW. The learning rate is zero, so that every method sees the same weights."""
    on_gpu = clock.device == "cuda"
    optimizer = torch.optim.AdamW(job.model.parameters(), lr=0.0, fused=on_gpu)

    def forward(model: nn.Module) -> Tensor:
        with torch.autocast(clock.device, torch.bfloat16):
            return job.loss(model)

    def step(model: nn.Module) -> None:
        forward(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    def measure(method: str, compile_it: bool) -> Json:
        result: Json = {}
        # Under torch.compile, "auto" is what lets Inductor fuse the row norms.
        with using(job.model, method, "auto" if compile_it else "triton" if on_gpu else "torch"):
            model: Any = job.model
            if compile_it:
                torch.compiler.reset()
                model = torch.compile(model)
                loss = forward(model)
            else:
                step(model)  # which may keep copies of inputs
                loss, result["activation_bytes"] = live_bytes(functools.partial(forward, model))
            result["loss"] = loss.item()
            del loss
            expected = results.get(peers.STOCK, {}).get("loss", result["loss"])
            if not abs(result["loss"] / expected - 1) <= TOLERANCE:
                raise WrongResult(f"{method} gives a loss of {result['loss']}, not {expected}.")
            step(model)
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            result["step_ms"] = clock.compare_eager({method: functools.partial(step, model)}, calls=1)[method]
            if on_gpu:
                result["peak_bytes"] = torch.cuda.max_memory_allocated() - clock.flush.nbytes
        return result

    def each_of_our_modes() -> None:
        for method in OUR_MODES:
            with using(job.model, method, "triton"):
                forward(job.model).backward()
            optimizer.zero_grad()

    if on_gpu:
        from normsurgery.kernel_tools.bench.ahead import compile_ahead

        compile_ahead(each_of_our_modes)
    # The two that matter most come first, in case time runs out.
    eager = [(method, False) for method in dict.fromkeys([peers.STOCK, peers.OURS, *BASELINES, *OUR_MODES])]
    with_compiler = [(peers.STOCK, True), (peers.OURS, True)] if compiled else []
    results: dict[str, Json] = {method: {"skipped": INTERRUPTED} for method, _ in eager}
    for method, compile_it in eager + with_compiler:
        name = f"compiled {method}" if compile_it else method
        try:
            results[name] = measure(method, compile_it)
        except KeyboardInterrupt:
            raise Interrupted({"workload": job.name, "methods": results}) from None
        except Exception as error:  # stock may run out of memory where we do not, and a compiler may fail
            if isinstance(error, WrongResult) and method not in BASELINES:
                raise
            results[name] = skipped(error)
            optimizer.zero_grad()
    return {"workload": job.name, "methods": results}
