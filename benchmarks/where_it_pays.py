"""Count what surgery saves in a dozen real models and four ways to train, and beside torch.compile in three blocks.

Usage: python benchmarks/where_it_pays.py [FOLDER]. It prints two tables, and draws the first into FOLDER.
"""

import functools
import sys
from pathlib import Path

import peft
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from timm.models.vision_transformer import Block
from torch import nn

import real_models
from normsurgery import apply_low_precision_norm, compile_options, estimate
from normsurgery.tables import Table
from normsurgery.tools.reports import new_figure

LEANEST = "normsurgery int8 recompute"


def under_autocast(model):
    return torch.bfloat16


def in_bf16(model):
    nn.Module.to(model, torch.bfloat16)


def with_lora(model):
    """Frozen bf16 weights, and fp32 adapters of rank 16 on every linear layer and 1 × 1 convolution."""
    in_bf16(model)
    real_models.with_checkpointing(model)
    pointwise = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        or (type(layer) in (nn.Conv2d, nn.Conv3d) and max(layer.kernel_size) == 1)
    ]
    with torch.device("meta"):
        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=pointwise), model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return torch.bfloat16


# Each has a function that prepares a model and returns the autocast dtype, and surgery's options.
WAYS = {
    "bf16 autocast": (under_autocast, {}),
    'the same, output_dtype="autocast"': (under_autocast, {"output_dtype": "autocast"}),
    "pure bf16": (in_bf16, {}),
    "LoRA + checkpointing": (with_lora, {}),
}


def savings(factory, prepare, options):
    """Shares of stock's step: memory by default, memory with int8 and recompute, and bytes moved by default."""
    model, loss_fn = factory()
    report = estimate(model, loss_fn, prepare(model), progress=False, **options)
    return report.memory_saving(), report.memory_saving(LEANEST), report.traffic_saving()


def plot(results, path):
    figure = new_figure(13, 4.5)
    for axes, way in zip(figure.subplots(1, len(WAYS), sharex=True, sharey=True), WAYS):
        for index, label, color in (
            (1, "with int8 and recompute", "#a9cbe8"),
            (0, "the one line", "#1f5f99"),
        ):
            axes.barh(
                list(results), [100 * ways[way][index] for ways in results.values()], color=color, label=label
            )
        axes.set_title(way, fontsize="medium")
        axes.set_xlabel("% less memory")
        axes.grid(axis="x", alpha=0.3)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower right", ncols=2)
    figure.suptitle(
        "Peak memory of a training step with its weights, against stock PyTorch, counted for a CUDA GPU",
        size="medium",
    )
    figure.savefig(path)


def blocks():
    """Each block in bf16, with the shape of its input and its other arguments."""
    dit = BasicTransformerBlock(
        384,
        6,
        64,
        activation_fn="gelu-approximate",
        num_embeds_ada_norm=10,
        norm_type="ada_norm_zero",
        norm_elementwise_affine=False,
    )
    labels = torch.zeros(4, dtype=torch.long)
    return {
        "ResNet block": (
            ResnetBlock2D(in_channels=128, temb_channels=None),
            (4, 128, 32, 32),
            {"temb": None},
        ),
        "DiT block": (dit, (4, 256, 384), {"timestep": labels, "class_labels": labels}),
        "ViT block": (Block(384, 6), (4, 256, 384), {}),
    }


def beside_compile(block, shape, keywords):
    """Bytes kept for each element of the input: eager and then compiled; stock, ours, and with both options."""
    x = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
    in_bf16(block)
    eager = estimate(block, lambda block: block(x.clone(), **keywords).sum(), None, progress=False).kept_bytes
    kept = [eager[method] for method in ("stock", "normsurgery", LEANEST)]
    weights = {parameter.untyped_storage() for parameter in block.parameters()}
    for options in ({"enabled": False}, {}, {"save_format": "int8", "recompute_output": True}):
        torch.compiler.reset()
        run = functools.partial(apply_low_precision_norm(block, **options), **keywords)
        y = torch.compile(run, fullgraph=True, options=compile_options())(x)
        storages = {tensor.untyped_storage() for tensor in y.grad_fn.saved_tensors}
        kept.append(sum(storage.nbytes() for storage in storages - weights))
    return [size / x.numel() for size in kept]


if __name__ == "__main__":
    rows = [(name, *(f"{n:.1f}" for n in beside_compile(*block))) for name, block in blocks().items()]
    methods = [f"{how}: {m}" for how in ("eager", "compiled") for m in ("stock", "ours", "int8 + recompute")]
    print(Table(("bytes kept per element", *methods), rows), "\n", flush=True)

    results = {}
    for label, factory in real_models.MODELS.items():
        print(f"Counting {label}", file=sys.stderr)
        results[label] = {name: savings(factory, *way) for name, way in WAYS.items()}
    rows = [
        (label, *(" / ".join(str(round(100 * share)) for share in shares) for shares in ways.values()))
        for label, ways in results.items()
    ]
    print(Table(("% less: memory / with int8 and recompute / bytes moved", *WAYS), rows))
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
    folder.mkdir(parents=True, exist_ok=True)
    plot(results, folder / "where-it-pays.png")
