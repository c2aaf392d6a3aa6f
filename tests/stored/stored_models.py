"""What the files in this folder hold. Their pickles name the classes here.

To pin a release, run `python stored_models.py LABEL` with that release on PYTHONPATH, once on each stack. Files
labelled 0.1.0 are from commit 1a23b46 (format 1), format2 from 84db5c3, format3 from e8a5fda, and format4 from
f5e123c. Never make a file again.
"""

import importlib.util
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import normsurgery
from normsurgery import NormSpec, apply_low_precision_norm, audit, register_norm

STORED = Path(__file__).parent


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


class InFp32(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class Modulated(nn.Module):
    """A rewritten `forward`, with a residual sum, a scale and shift, and an activation."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.linear = nn.RMSNorm(4), nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        scale = x.mean((1, 2), keepdim=True)
        h = x + self.linear(x)
        h = h + self.linear(self.first(h))
        return self.linear(nn.functional.silu(self.second(h) * (1 + scale) + scale))


def unfused():
    return nn.Sequential(nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1), nn.LayerNorm(4), nn.RMSNorm(4))


def fused():
    return nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1), Modulated())


def adapted():
    """A registered class, and those that surgery describes for itself."""
    return nn.Sequential(Gain(4), InFp32(2, 8), nn.SiLU(), nn.InstanceNorm2d(8, affine=True))


class Centred(nn.Module):
    """A LayerNorm over the channels, written out."""

    def __init__(self, channels):
        super().__init__()
        self.g, self.b = nn.Parameter(torch.ones(channels, 1, 1)), nn.Parameter(torch.zeros(channels, 1, 1))
        self.epsilon = 1e-5

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        return centred * (centred.square().mean(1, keepdim=True) + self.epsilon).rsqrt() * self.g + self.b


class OnePlus(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + self.scale)).type_as(x)


def recognised():
    """Classes that nobody has registered."""
    return nn.Sequential(Centred(8), nn.SiLU(), nn.Conv2d(8, 8, 1), OnePlus(4), nn.Linear(4, 4))


class GatedNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x, gate):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight * nn.functional.silu(gate)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm, self.linear = nn.Linear(4, 8), GatedNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(self.norm(*self.project(x).chunk(2, -1)))


def library_norms():
    """One class for each kind of description that came with the package."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
    from diffusers.models.normalization import FP32LayerNorm, RMSNorm
    from timm import layers
    from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return nn.Sequential(
        *(LlamaRMSNorm(4), ConvNextLayerNorm(8, data_format="channels_first")),
        *(RMSNorm(4, 1e-6, bias=True), FP32LayerNorm(4), WanRMS_norm(8)),
        *(layers.LayerNorm2d(8), layers.LayerNormAct2d(8), layers.GroupNorm1(8), layers.RmsNorm(4)),
    )


def images():
    return torch.randn(4, 8, 4, 4, generator=torch.Generator().manual_seed(0))


def audited():
    torch.manual_seed(0)
    return audit(own_classes(), lambda model: model(images()).float().square().mean(), progress=False)


def estimated():
    return normsurgery.estimate(fused(), lambda model: model(images()).float().sum(), progress=False)


def fitted():
    def loss_fn(model, batch):
        return model(torch.randn(batch, 8, 64, 4)).float().sum()

    return normsurgery.what_fits(fused(), loss_fn, range(1, 65), "2 MiB", progress=False)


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


def _pickle(build, name, **options):
    torch.manual_seed(0)
    model = build()
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0.0, 0.3)
    apply_low_precision_norm(model, **options)
    y = model(images())
    gradients = torch.autograd.grad(y.square().sum(), list(model.parameters()))
    torch.save((model, [y.detach(), *gradients]), STORED / f"{name}.pt")


def _write_tuning(path):
    from normsurgery.backends.on_triton import tuned
    from normsurgery.backends.plans import Tuning

    tunings = {
        tuned.Case("groupnorm", 320, 32, 4096, False, 2, 8): Tuning(tile_elements=512, programs_per_sm=8),
        tuned.Case("layernorm", 0, 0, 768, False, 2, 4096): Tuning(prefetch_tiles=1),
    }
    tuned.write(path, "a sample, not a measurement", tunings)


if __name__ == "__main__":
    import stored_models as named  # not `__main__`, which a pickle could not import

    label = sys.argv[1]
    if importlib.util.find_spec("composer"):
        _pickle(named.unfused, f"default-{label}")
        _pickle(named.fused, f"fused-{label}")
        _pickle(named.fused, f"int8-recompute-{label}", save_format="int8", recompute_output=True)
        _pickle(named.adapted, f"adapted-{label}", instancenorm=True)
        _pickle(named.own_classes, f"own-classes-{label}", recompute_output=True)
        _pickle(named.recognised, f"recognised-{label}")
        _pickle(named.Gated, f"gated-{label}")
        (STORED / f"audit-{label}.json").write_text(named.audited().to_json())
        named.estimated().to_json(STORED / f"estimate-{label}.json")
        named.fitted().to_json(STORED / f"what-fits-{label}.json")
        _write_tuning(STORED / f"tuning-{label}.json")
        run = trainer(algorithms=[normsurgery.LowPrecisionNorm(layernorm=False)], max_duration="1ep")
        # Composer refuses mixed precision on a CPU, and format 4 stores what a step under autocast has shown.
        net = run.state.model.module
        net.forward = torch.autocast("cpu", torch.bfloat16)(net.forward)
        net.register_forward_hook(lambda module, args, y: y.float())
        run.fit()
        run.save_checkpoint(str(STORED / f"composer-{label}.pt"))
    else:
        _pickle(named.FromLibraries, f"libraries-{label}", recompute_output=True)
        _pickle(named.library_norms, f"library-norms-{label}")
