"""Count what `recompute_output` and activation checkpointing each save, and the work that each adds."""

import warnings

import torch
from diffusers.models.resnet import ResnetBlock2D
from torch import nn
from torch._functorch import config
from torch.utils.flop_counter import FlopCounterMode

from normsurgery import NormSurgeryWarning
from normsurgery.tables import Table
from normsurgery.tools.bench.peers import OURS, STOCK
from normsurgery.tools.bench.steps import using
from normsurgery.tools.memory import peak_bytes
from stable_diffusion_memory import INPUTS, faked, forward, unet, vae

LEANEST = f"{OURS} int8 recompute"
CASES = [(STOCK, False), (STOCK, True), (OURS, False), (LEANEST, False), (OURS, True), (LEANEST, True)]


def eager(build, method, checkpointing, batch=8):
    """The peak of one step in GiB, without the weights and their gradients; and its TFLOP in products."""
    with faked(build) as model, using(model, method, "auto"), warnings.catch_warnings():
        warnings.simplefilter("ignore", NormSurgeryWarning)  # that recompute steps aside inside a checkpoint
        if checkpointing:
            model.enable_gradient_checkpointing()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        inputs = INPUTS[build](batch)

        def step():
            forward(model, inputs).sample.float().sum().backward()

        with FlopCounterMode(display=False) as counter:
            step()
        return peak_bytes(step) / 2**30, counter.get_total_flops() / 1e12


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
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.compile(run, fullgraph=True)(x)
        kept = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in y.grad_fn.saved_tensors}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y.backward(torch.ones_like(y))
    return sum(kept.values()) / x.numel(), sum(
        event.name == "aten::convolution" for event in profile.events()
    )


if __name__ == "__main__":
    rows = [
        (
            method,
            "yes" if on else "no",
            *(f"{n:.1f}" for build in (vae, unet) for n in eager(build, method, on)),
        )
        for method, on in CASES
    ]
    print(
        Table(("method", "checkpointing", "VAE: peak, GiB", "TFLOP", "UNet: peak, GiB", "TFLOP"), rows), "\n"
    )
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
