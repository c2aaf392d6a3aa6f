"""It runs after the snippet of docs/recipes.md that makes a trainer, in a process that can import nnU-Net."""

import torch

from helpers.models import DEVICE

ARCHITECTURE = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
    "arch_kwargs": {
        "n_stages": 3,
        "features_per_stage": [8, 16, 16],
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": [3] * 3,
        "strides": [[1] * 3, [2] * 3, [2] * 3],
        "n_conv_per_stage": [2] * 3,
        "n_conv_per_stage_decoder": [2] * 2,
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    },
    "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
}
CONFIGURATION = {"data_identifier": "data", "batch_size": 2, "patch_size": [32] * 3, "batch_dice": False}
PLANS = {
    "dataset_name": "Dataset001_Test",
    "plans_name": "plans",
    "configurations": {"3d_fullres": CONFIGURATION | {"architecture": ARCHITECTURE}},
    "continue_training": False,
}
DATASET = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "organ": 1}}


def kept_and_losses(cls):
    """Return the bytes that the compiled network keeps under autocast, and the losses of two steps."""
    torch.manual_seed(0)
    torch.compiler.reset()
    trainer = cls(dict(PLANS), "3d_fullres", 0, DATASET, torch.device(DEVICE))
    trainer._do_i_compile = lambda: True  # as on a GPU
    trainer.initialize()
    images = torch.randn(2, 1, 32, 32, 32)
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs = trainer.network(images.to(DEVICE))
    kept = sum(
        storage.nbytes() for storage in {t.untyped_storage() for t in outputs[0].grad_fn.saved_tensors}
    )
    batch = {"data": images, "target": [(images[..., ::n, ::n, ::n] > 0).short() for n in (1, 2)]}
    return kept, [float(trainer.train_step(batch)["loss"]) for _ in range(2)]


def check(lean):
    class WithoutOptions(lean):
        initialize = lean.__base__.initialize

    (kept, losses), (more, others) = kept_and_losses(lean), kept_and_losses(WithoutOptions)
    assert kept < 0.65 * more and losses[1] < losses[0]
    torch.testing.assert_close(losses, others, atol=0.01, rtol=0)
    print(f"The recipe keeps {kept / 2**20:.1f} MiB, and {more / 2**20:.1f} without its options.")
