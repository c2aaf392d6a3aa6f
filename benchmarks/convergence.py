"""Train small models several ways and for several seeds, and compare their held-out loss."""

import argparse
import contextlib
import json
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from methods import using
from normsurgery import compile_options
from normsurgery.kernel_tools.bench import peers
from normsurgery.kernel_tools.bench.run import environment
from normsurgery.tables import Table
from normsurgery.tools.baselines import CudaNorms
from normsurgery.tools.progress import Progress
from normsurgery.tools.reports import new_figure
from plain_models import Transformer, UNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# By name: how the norms run, and the autocast dtype.
METHODS = {
    "fp32": (peers.STOCK, None),
    "stock autocast": (peers.STOCK, torch.bfloat16),
    "Composer's method": (peers.COMPOSER, torch.bfloat16),
    "normsurgery": (peers.OURS, torch.bfloat16),
    "normsurgery int8 recompute": ("normsurgery int8 recompute", torch.bfloat16),
}
LEANEST, COMPILED = "normsurgery int8 recompute", "the same, compiled"
FP16_METHODS = {
    "stock autocast fp16": (peers.STOCK, torch.float16),
    "normsurgery fp16": (peers.OURS, torch.float16),
}


def digits():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)[order], torch.tensor(labels)[
        order
    ]


class Classifier:
    name, steps, batch, rate, methods = "GroupNorm classifier", 300, 32, 3e-3, METHODS | FP16_METHODS
    data, activation = staticmethod(digits), nn.SiLU

    def model(self):
        layers = []
        for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), self.activation()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))

    def loss(self, model, batch, generator):
        return functional.cross_entropy(model(batch[0]).float(), batch[1])


class ReluClassifier(Classifier):
    name, activation = "ReLU classifier", nn.ReLU
    methods = {name: METHODS[name] for name in ("fp32", "stock autocast", LEANEST)} | {
        COMPILED: METHODS[LEANEST]
    }


class Diffusion:
    name, steps, batch, rate, methods = "diffusion UNet", 400, 32, 2e-3, METHODS
    data = staticmethod(digits)

    def model(self):
        return UNet(channels=1, widths=(16, 32), depth=1, groups=4, context=None)

    def loss(self, model, batch, generator):
        images = batch[0]
        time = torch.rand(len(images), generator=generator).to(DEVICE)
        noise = torch.randn(images.shape, generator=generator).to(DEVICE)
        angle = time.view(-1, 1, 1, 1) * torch.pi / 2
        return functional.mse_loss(
            model(angle.cos() * images + angle.sin() * noise, 1000 * time).float(), noise
        )


class AdaptiveBlock(nn.Module):
    """Attention and an MLP, each after a LayerNorm whose scale and shift come from the time."""

    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(width, elementwise_affine=False) for _ in range(2))
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x, time):
        scale1, shift1, gate1, scale2, shift2, gate2 = self.modulation(time)[:, None].chunk(6, -1)
        h = self.norm1(x) * (1 + scale1) + shift1
        x = x + gate1 * self.attention(h, h, h, need_weights=False)[0]
        return x + gate2 * self.mlp(self.norm2(x) * (1 + scale2) + shift2)


class DiT(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.patches, self.pixels = nn.Conv2d(1, width, 2, 2), nn.ConvTranspose2d(width, 1, 2, 2)
        self.positions = nn.Parameter(0.1 * torch.randn(16, width))
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.blocks = nn.ModuleList(AdaptiveBlock(width) for _ in range(2))

    def forward(self, images, time):
        x, time = self.patches(images).flatten(2).mT + self.positions, self.time(time[:, None] / 250 - 2)
        for block in self.blocks:
            x = block(x, time)
        return self.pixels(x.mT.unflatten(2, (4, 4)))


class DiffusionTransformer(Diffusion):
    name = "diffusion transformer"

    def model(self):
        return DiT()


class Language:
    name, steps, batch, rate, methods = "transformer", 500, 16, 4e-3, METHODS

    def data(self):
        """Python's language reference, as `help()` shows it, in windows of characters."""
        text = " ".join(" ".join(sorted(set(topics.values()))).split()).encode("ascii", "ignore")
        return (torch.tensor(list(text)).unfold(0, 65, 65),)

    def model(self):
        return Transformer(vocabulary=128, length=64, width=64, depth=2, heads=4)

    def loss(self, model, batch, generator):
        (text,) = batch
        return functional.cross_entropy(model(text[:, :-1]).flatten(0, 1).float(), text[:, 1:].flatten())


def train(task, method, seed, backend):
    """The training loss at each step, and the held-out loss at the end. A seed fixes the weights and the batches."""
    norms, dtype = task.methods[method]
    torch.manual_seed(seed)
    torch.compiler.reset()
    model, generator = task.model().to(DEVICE), torch.Generator().manual_seed(seed)
    data = [tensor.to(DEVICE) for tensor in task.data()]
    split = len(data[0]) * 4 // 5
    optimizer = torch.optim.AdamW(model.parameters(), task.rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps)
    scaler = torch.amp.GradScaler(DEVICE, 2.0**12, enabled=dtype == torch.float16)
    curve, rules = (
        [],
        CudaNorms() if norms.startswith(peers.OURS) and method != COMPILED else contextlib.nullcontext(),
    )
    with using(model, norms, backend):
        running = (
            torch.compile(model, fullgraph=True, options=compile_options()) if method == COMPILED else model
        )
        for _ in range(task.steps):
            rows = torch.randint(split, (task.batch,), generator=generator)
            with torch.autocast(DEVICE, dtype) if dtype else contextlib.nullcontext(), rules:
                loss = task.loss(running, [tensor[rows] for tensor in data], generator)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            curve.append(loss.item())
    # In fp32 with stock norms, so that only the weights are compared.
    with torch.no_grad():
        return curve, task.loss(
            model, [tensor[split:] for tensor in data], torch.Generator().manual_seed(0)
        ).item()


def table(results):
    rows = []
    for task, methods in results["tasks"].items():
        exact = methods["fp32"]["held_out"]
        for method, result in methods.items():
            losses = result["held_out"]
            mean, paired = statistics.mean(losses), [ours - right for ours, right in zip(losses, exact)]
            spread, within = (
                f"{min(losses):.4f} to {max(losses):.4f}",
                "yes" if min(exact) <= mean <= max(exact) else "NO",
            )
            rows.append((task, method, f"{mean:.4f}", spread, f"{max(paired, key=abs):+.4f}", within))
    return Table(
        (
            "model",
            "method",
            "mean",
            "range of seeds",
            "largest gap to fp32, same seed",
            "mean in fp32's range",
        ),
        rows,
    )


def plot(results):
    figure = new_figure(20, 7)
    for (top, bottom), (task, methods) in zip(
        figure.subplots(2, len(results["tasks"]), squeeze=False).T, results["tasks"].items()
    ):
        for index, (method, result) in enumerate(methods.items()):
            steps = [10 * (point + 1) for point in range(len(result["curve"]))]
            top.plot(steps, result["curve"], label=method, linewidth=4.5 - 0.6 * index)
            bottom.plot([index] * len(result["held_out"]), result["held_out"], "o", alpha=0.7)
        top.set(title=task, xlabel="step", ylabel="training loss, mean of seeds", yscale="log")
        top.legend(fontsize="small")
        bottom.set_xticks(range(len(methods)), methods, rotation=30, ha="right", fontsize="small")
        bottom.set_ylabel("held-out loss of each seed")
    figure.suptitle(f"{results['backend']} backend on {results['hardware']}")
    return figure


def main(seeds, out):
    backend, tasks = (
        "triton" if DEVICE == "cuda" else "torch",
        (Classifier(), ReluClassifier(), Diffusion(), DiffusionTransformer(), Language()),
    )
    results = {"format": 1, **environment(DEVICE), "backend": backend, "tasks": {}}
    progress = Progress(seeds * sum(len(task.methods) for task in tasks))
    for task in tasks:
        for method in task.methods:
            runs = []
            for seed in range(seeds):
                progress.step(f"{task.name}, {method}, seed {seed}")
                runs.append(train(task, method, seed, backend))
            curves, held_out = zip(*runs)
            curve = [round(point, 5) for point in torch.tensor(curves).mean(0).view(-1, 10).mean(1).tolist()]
            results["tasks"].setdefault(task.name, {})[method] = {"curve": curve, "held_out": held_out}
    progress.close()
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(results) + "\n")
    plot(results).savefig(out / "results.png")
    print(f"Held-out loss over {seeds} seeds, {backend} backend, {results['hardware']}:\n\n{table(results)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("out/convergence"))
    main(**vars(parser.parse_args()))
