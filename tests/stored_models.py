"""What the files in stored/ hold. Their pickles name the classes here.

To pin a release, run this with that release on PYTHONPATH, once on each stack. Never make a file again.
"""

import importlib.util
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import normsurgery
from normsurgery import NormSpec, apply_low_precision_norm, audit, register_norm

STORED = Path(__file__).parent / "stored"


class Gain(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.gain


class FourWide(nn.LayerNorm):
    def __init__(self):
        super().__init__(4)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = FourWide(), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(self.norm(x))


register_norm(Gain, lambda module: NormSpec("rmsnorm", eps=1e-6, weight=module.gain))


def own_classes():
    """An adapted class, a stock subclass, a fusing Sequential and recompute scopes."""
    return nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1), Gain(4), Residual())


class FromLibraries(nn.Module):
    """A rewritten diffusers block, and adapted classes with each one's first and second description."""

    def __init__(self):
        from diffusers.models.resnet import ResnetBlock2D
        from timm.layers import GroupNormAct
        from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

        super().__init__()
        self.block = ResnetBlock2D(in_channels=8, temb_channels=None, groups=2)
        self.group, self.gemma = GroupNormAct(8, 2), GemmaRMSNorm(4)

    def forward(self, x):
        return self.gemma(self.group(self.block(x, None)))


def images():
    return torch.randn(4, 8, 4, 4, generator=torch.Generator().manual_seed(0))


def audited():
    torch.manual_seed(0)
    return audit(own_classes(), lambda model: model(images()).float().square().mean(), progress=False)


def trainer(**settings):
    from composer import Trainer
    from composer.models import ComposerClassifier

    net = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Flatten(), nn.LayerNorm(128), nn.Linear(128, 3))
    model = ComposerClassifier(net, num_classes=3)
    return Trainer(
        model=model,
        train_dataloader=DataLoader(TensorDataset(images(), torch.arange(4) % 3), 4),
        optimizers=torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
        device="cpu",
        progress_bar=False,
        seed=0,
        **settings,
    )


def _pickle(build, name):
    torch.manual_seed(0)
    model = build()
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0.0, 0.3)
    apply_low_precision_norm(model, recompute_output=True)
    y = model(images())
    gradients = torch.autograd.grad(y.square().sum(), list(model.parameters()))
    torch.save((model, [y.detach(), *gradients]), STORED / f"{name}-{normsurgery.__version__}.pt")


if __name__ == "__main__":
    import stored_models as named  # not `__main__`, which a pickle could not import

    version = normsurgery.__version__
    if importlib.util.find_spec("composer"):
        _pickle(named.own_classes, "own-classes")
        (STORED / f"audit-{version}.json").write_text(named.audited().to_json())
        torch.save(named.audited(), STORED / f"audit-{version}.pt")
        run = trainer(algorithms=[normsurgery.LowPrecisionNorm(layernorm=False)], max_duration="1ep")
        run.fit()
        run.save_checkpoint(str(STORED / f"composer-{version}.pt"))
    else:
        _pickle(named.FromLibraries, "libraries")
