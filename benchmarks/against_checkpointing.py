"""Count what `recompute_output` and activation checkpointing each save, and the work that each adds."""

import collections

import torch
from diffusers.models.resnet import ResnetBlock2D
from torch import nn
from torch._functorch import config
from torch.utils.flop_counter import FlopCounterMode

import real_models
from methods import using
from normsurgery import apply_low_precision_norm, compile_options, estimate
from normsurgery.kernel_tools.bench.peers import OURS, STOCK
from normsurgery.tables import Table
from normsurgery.tools.backward import backward_into
from normsurgery.tools.estimating.faking import Faking
from normsurgery.tools.estimating.methods import added_options

LEANEST = f"{OURS} int8 recompute"


def eager(factory, checkpointing, batch=8):
    """For each method: the peak of one step in bytes, and its floating-point operations in products."""

    def built():
        model, loss_fn = factory(batch)
        if checkpointing:
            real_models.with_checkpointing(model)
        return model, loss_fn

    peaks = estimate(*built(), progress=False).peak_bytes
    return peaks, {method: operations(*built(), added_options(method)) for method in peaks}


def operations(model, loss_fn, options):
    apply_low_precision_norm(model, **options)
    with Faking().running(model), FlopCounterMode(display=False) as counter:
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_fn(model)
        backward_into(loss, lambda leaf: True)
    return counter.get_total_flops()


def compiled(method, budget):
    """Bytes kept for each element of the input of four ResNet blocks, and the convolutions that backward repeats."""
    blocks = nn.ModuleList(ResnetBlock2D(in_channels=64, temb_channels=None) for _ in range(4))
    x = torch.randn(16, 64, 32, 32, dtype=torch.bfloat16, requires_grad=True)

    def run(x):
        for block in blocks:
            x = block(x, None)
        return x

    torch.compiler.reset()
    with using(blocks, method, "auto"), config.patch(activation_memory_budget=budget):
        step = torch.autocast("cpu", torch.bfloat16)(
            torch.compile(run, fullgraph=True, options=compile_options())
        )
        step(x).sum().backward()  # compiling calls operators too
        y = step(x)
        kept = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in y.grad_fn.saved_tensors}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y.backward(torch.ones_like(y))
    return sum(kept.values()) / x.numel(), sum(
        event.name == "aten::convolution" for event in profile.events()
    )


if __name__ == "__main__":
    rows = collections.defaultdict(list)
    for factory in (real_models.sd_vae, real_models.sd_unet):
        for checkpointing in (False, True):
            peaks, work = eager(factory, checkpointing)
            for method in ("stock", OURS, LEANEST):
                cells = f"{peaks[method] / 2**30:.1f}", f"{work[method] / 1e12:.1f}"
                rows[method, "yes" if checkpointing else "no"] += cells
    columns = ("method", "checkpointing", "VAE: peak, GiB", "TFLOP", "UNet: peak, GiB", "TFLOP")
    print(Table(columns, [(*case, *cells) for case, cells in rows.items()]), "\n")
    cases = [
        (STOCK, 1.0),
        (STOCK, 0.5),
        (STOCK, 0.25),
        (OURS, 1.0),
        (f"{OURS} recompute", 1.0),
        (LEANEST, 1.0),
    ]
    rows = [(method, budget, *(f"{n:.3g}" for n in compiled(method, budget))) for method, budget in cases]
    print(
        Table(
            ("compiled", "activation_memory_budget", "bytes kept per element", "convolutions repeated"), rows
        )
    )
