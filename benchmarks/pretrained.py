"""Gradient error in bf16 autocast on pretrained models, beside stock autocast's and Composer's method.

Each function here also suits the audit, from this folder: normsurgery audit pretrained:bert
"""

from pydoc_data.topics import topics

import torch
import transformers
from diffusers import DDPMScheduler, UNet2DModel
from sklearn.datasets import load_sample_images
from torch.nn import functional

from methods import OUR_MODES, using
from normsurgery.kernel_tools.accuracy import relative_error
from normsurgery.kernel_tools.bench.peers import COMPOSER, OURS, STOCK
from normsurgery.tables import Table
from normsurgery.tools.baselines import CudaNorms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOPICS = ("objects", "naming", "exceptions", "compound", "function", "class", "import", "types")
COLUMNS = {
    STOCK: {"method": STOCK},
    COMPOSER: {"method": COMPOSER},
    OURS: {"method": OURS},
    'output_dtype="autocast"': {"method": OURS, "output_dtype": "autocast"},
}


def unet(batch=2):
    name = "google/ddpm-cifar10-32"
    generator = torch.Generator().manual_seed(0)
    photos = torch.stack([torch.tensor(photo) for photo in load_sample_images().images[:batch]])
    images = (
        functional.interpolate(photos.permute(0, 3, 1, 2) / 127.5 - 1, size=32, mode="area")
        .contiguous()
        .to(DEVICE)
    )
    noise, time = (
        torch.randn(images.shape, generator=generator).to(DEVICE),
        torch.tensor([100, 400][:batch], device=DEVICE),
    )
    noisy = DDPMScheduler.from_pretrained(name).add_noise(images, noise, time)
    return UNet2DModel.from_pretrained(name).to(DEVICE), lambda m: functional.mse_loss(
        m(noisy, time).sample.float(), noise
    )


def language_model(name, auto_class, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [" ".join(topics[topic].split()) for topic in TOPICS[: length // 12]]
    labels = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids.to(DEVICE)
    inputs = labels.clone()
    if auto_class is transformers.AutoModelForMaskedLM:
        inputs[:, 3::6] = tokenizer.mask_token_id
        labels = labels.where(inputs != labels, -100)
    elif auto_class is transformers.AutoModelForSeq2SeqLM:
        inputs, labels = (half.contiguous() for half in labels.chunk(2, 1))
    model = auto_class.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    return model, lambda m: m(input_ids=inputs, labels=labels).loss


def distilgpt2(length=96):
    return language_model("distilbert/distilgpt2", transformers.AutoModelForCausalLM, length)


def gpt2(length=96):
    return language_model("openai-community/gpt2", transformers.AutoModelForCausalLM, length)


def bert(length=96):
    return language_model("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, length)


def t5(length=96):
    return language_model("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, length)


def smollm2(length=96):
    return language_model("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, length)


def loss_and_gradient(model, loss_fn, method=STOCK, dtype=None, backend="auto", calls=1, **options):
    """Those of the last of that many calls. Norms follow CUDA's rules on any device."""
    with using(model, method, backend, **options):
        for _ in range(calls):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype is not None), CudaNorms():
                loss = loss_fn(model)
            gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def bf16_errors(model, loss_fn, exact, columns=COLUMNS):
    """Relative L2 error of the whole gradient against `exact`, by column."""
    runs = (
        (name, loss_and_gradient(model, loss_fn, dtype=torch.bfloat16, **COLUMNS[name])) for name in columns
    )
    return {name: relative_error(gradient, exact) for name, (_, gradient) in runs}


if __name__ == "__main__":
    rows = []
    for build in (unet, distilgpt2, bert, t5, smollm2):
        model, loss_fn = build()
        _, exact = loss_and_gradient(model, loss_fn)
        in_fp32 = relative_error(loss_and_gradient(model, loss_fn, OURS)[1], exact)
        rows.append(
            (
                model.config._name_or_path,
                f"{in_fp32:.0e}",
                *(f"{e:.2%}" for e in bf16_errors(model, loss_fn, exact).values()),
            )
        )
    print(Table(("model", f"{OURS}, fp32", *COLUMNS), rows))
    model, loss_fn = unet()
    exact = loss_and_gradient(model, loss_fn)[1]
    errors = {
        mode: relative_error(loss_and_gradient(model, loss_fn, mode, torch.bfloat16, calls=2)[1], exact)
        for mode in OUR_MODES
    }
    print(Table(("the UNet in bf16", "error"), [(mode, f"{error:.2%}") for mode, error in errors.items()]))
