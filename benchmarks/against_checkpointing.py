"""Count what `recompute_output` and activation checkpointing each save, and the work that each adds."""

import collections

import torch
from diffusers.models.resnet import ResnetBlock2D
from torch import nn
from torch._functorch import config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import real_models
from normsurgery import compile_options, estimate
from normsurgery.tables import Table
from normsurgery.tools.bench.peers import OURS, STOCK
from normsurgery.tools.bench.steps import using

LEANEST = f"{OURS} int8 recompute"


def eager(factory, checkpointing, batch=8):
    """For each method: the peak of one step in bytes, and its floating-point operations in products."""
    model, loss_fn = factory(batch)
    if checkpointing:
        real_models.with_checkpointing(model)
    counts = []

    def counted(model):
        counts.append(0)
        return loss_fn(model)

    class Counter(TorchDispatchMode):
        """torch's FlopCounterMode keeps tensors alive, which would change the peaks."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if counts and (formula := flop_registry.get(operator.overloadpacket)):
                counts[-1] += formula(*args, **(kwargs or {}), out_val=result)
            return result

    with Counter():
        peaks = estimate(model, counted, progress=False).peak_bytes
    return peaks, dict(zip(peaks, counts, strict=True))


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
