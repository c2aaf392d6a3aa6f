"""Fine-tune a language model on Python's language reference, with Hugging Face's Trainer."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from normsurgery import apply_low_precision_norm, summary

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="out/language-model")
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
apply_low_precision_norm(model)
print(summary(model).headline())

text = " ".join(" ".join(sorted(set(topics.values()))).split())
tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids[0]
windows = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, 64, 64)]

settings = TrainingArguments(
    arguments.out,
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    max_steps=arguments.steps,
    per_device_train_batch_size=4,
    save_strategy="no",
    report_to=[],
)
trainer = Trainer(model, settings, train_dataset=windows[8:], eval_dataset=windows[:8])
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"held-out loss: {before:.5f} -> {trainer.evaluate()['eval_loss']:.5f}")
trainer.save_model()  # loads without normsurgery
