"""Fine-tune a pretrained diffusion UNet on scikit-learn's digits, in a plain loop."""

import argparse

import torch
from diffusers import DDPMScheduler, UNet2DModel
from sklearn.datasets import load_digits
from torch.nn import functional

from normsurgery import apply_low_precision_norm, summary

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google/ddpm-cifar10-32")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--backend", default="auto", choices=("auto", "triton", "torch"))
parser.add_argument("--out", default="out/unet")
arguments = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
unet = UNet2DModel.from_pretrained(arguments.model).to(device).train()
scheduler = DDPMScheduler.from_pretrained(arguments.model)
optimizer = torch.optim.AdamW(unet.parameters(), 1e-5)

apply_low_precision_norm(unet, backend=arguments.backend, recompute_output=True)
print(summary(unet).headline())

digits = torch.tensor(load_digits().images / 8 - 1, dtype=torch.float32, device=device)
images = functional.interpolate(digits[:, None], size=unet.config.sample_size).repeat(1, 3, 1, 1)


def loss_on(batch, seed):
    generator = torch.Generator(device).manual_seed(seed)
    noise = torch.randn(batch.shape, generator=generator, device=device)
    time = torch.randint(
        scheduler.config.num_train_timesteps, (len(batch),), generator=generator, device=device
    )
    with torch.autocast(device, torch.bfloat16):
        return functional.mse_loss(unet(scheduler.add_noise(batch, noise, time), time).sample.float(), noise)


@torch.no_grad()
def held_out_loss():
    return loss_on(images[:8], seed=0).item()


before = held_out_loss()
for step in range(1, arguments.steps + 1):
    loss = loss_on(images[torch.randint(8, len(images), (arguments.batch,))], seed=step)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
print(f"held-out loss: {before:.5f} -> {held_out_loss():.5f}")
unet.save_pretrained(arguments.out)  # loads without normsurgery
