"""Train on scikit-learn's digits under Composer, in bf16 on the Triton kernels, then export to TorchScript."""

import argparse
import os
from pathlib import Path

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import yaml
from composer import Trainer
from composer.models import ComposerClassifier
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from normsurgery import LowPrecisionNorm, load_recipe, summary
from normsurgery.tools import baselines
from normsurgery.tools.memory import live_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Classifier(ComposerClassifier):
    def forward(self, batch):
        # Composer refuses precision="amp_bf16" on a CPU, so the model turns autocast on itself.
        with torch.autocast(DEVICE, torch.bfloat16):
            return super().forward(batch).float()


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.GroupNorm(2, 16),
        nn.SiLU(),
        nn.Conv2d(16, 16, 3, stride=2, padding=1),
        nn.Flatten(),
        nn.LayerNorm(64),
        nn.Linear(64, 64),
        nn.GELU(),
        nn.Linear(64, 10),
    )


def digits():
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(labels)
    parts = train_test_split(range(len(labels)), test_size=0.2, random_state=0, stratify=labels)
    return [TensorDataset(images[part], labels[part]) for part in parts]


def kept_kib(net, images):
    with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
        return live_bytes(lambda: net(images))[1] / 1024


def main(recipe, out):
    config = yaml.safe_load(recipe.read_bytes())
    torch.manual_seed(config["seed"])
    net, (train, held_out) = network(), digits()
    print(
        "Running the Triton kernels",
        "on the GPU." if DEVICE == "cuda" else "in the interpreter: right, but slow.",
    )
    Trainer(
        model=Classifier(net, num_classes=10),
        algorithms=[LowPrecisionNorm(**load_recipe(recipe))],
        train_dataloader=DataLoader(train, config["batch_size"], shuffle=True),
        optimizers=torch.optim.AdamW(net.parameters(), config["learning_rate"]),
        max_duration=config["max_duration"],
        seed=config["seed"],
        precision="fp32",
    ).fit()
    print(f"\n{summary(net)}\n")

    images, labels = (tensor.to(DEVICE) for tensor in held_out.tensors)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        logits = net(images).float()
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    print(f"Held-out accuracy: {accuracy:.1%}")

    batch, stock = images[: config["batch_size"]], network().to(DEVICE)
    with baselines.running_as(stock, baselines.stock_autocast):
        print(
            f"Kept for backward: {kept_kib(net, batch):.0f} KiB, "
            f"against {kept_kib(stock, batch):.0f} KiB with stock autocast"
        )

    out.parent.mkdir(parents=True, exist_ok=True)
    torch.jit.script(net).save(out)
    exported = torch.jit.load(out)
    difference = ((exported(images) - logits).norm() / logits.norm()).item()
    stock_norms = all(
        name in str(exported.inlined_graph) for name in ("aten::group_norm", "aten::layer_norm")
    )
    print(
        f"Exported {out} and loaded it again: its fp32 logits are within {difference:.2%} of the live model's."
    )
    if not (accuracy >= 0.9 and difference < 0.02 and stock_norms):
        raise SystemExit("The accuracy is under 90%, or the export does not match.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--out", type=Path, default=Path("out/digits.pt"))
    main(**vars(parser.parse_args()))
