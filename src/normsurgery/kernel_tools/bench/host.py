"""Host time of eager calls, on the compile-only driver: everything but the launches themselves."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from normsurgery import functional
from normsurgery.files import Json
from normsurgery.kernel_tools.bench import peers
from normsurgery.kernel_tools.bench.norms import skipped
from normsurgery.kernel_tools.inspection.driver import LAUNCHES, compile_only, without_checking_operands
from normsurgery.kernel_tools.workloads import Workload
from normsurgery.options import OptionValues
from normsurgery.spec import Call, Parameters
from normsurgery.surgery import apply_low_precision_norm
from normsurgery.surgery.swap.selection import find_norms
from normsurgery.tools.memory import TorchLaunches

# One for each path. They have no activation, which Liger would compute on the CPU.
WORKLOADS = (
    Workload("groupnorm", (2, 1280, 8, 8)),
    Workload("groupnorm", (2, 320, 64, 64)),
    Workload("layernorm", (4096, 768)),
    Workload("rmsnorm", (4096, 768)),
)
KERNEL_MS = 0.004  # what a launch is taken to cost the host
# The kernels that an operator launches on CUDA, where that is more than one.
CUDA_KERNELS = {"native_group_norm": 3, "native_group_norm_backward": 5, "native_layer_norm_backward": 2}
SURGERY: dict[str, OptionValues] = {
    peers.OURS: {},
    f"{peers.OURS} int8 recompute": {"save_format": "int8", "recompute_output": True},
}
BURST = 5

Run = Callable[[], object]


def _resnet_block() -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    from diffusers.models.resnet import ResnetBlock2D

    x, time_step = torch.randn(1, 8, 4, 4, requires_grad=True), torch.randn(1, 8, requires_grad=True)
    return ResnetBlock2D(in_channels=8, temb_channels=8, groups=2), lambda block: block(x, time_step)


def _transformer_block() -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    from diffusers.models.attention import BasicTransformerBlock

    x, text = torch.randn(1, 4, 16, requires_grad=True), torch.randn(1, 4, 16)
    return BasicTransformerBlock(16, 2, 8, cross_attention_dim=16), lambda block: block(x, None, text)


def _qwen3() -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    from transformers import Qwen3Config, Qwen3Model

    sizes = {
        "vocab_size": 8,
        "hidden_size": 16,
        "intermediate_size": 16,
        "head_dim": 8,
        "num_hidden_layers": 2,
    }
    config, tokens = Qwen3Config(num_attention_heads=2, num_key_value_heads=2, **sizes), torch.arange(4)[None]
    return Qwen3Model(config), lambda model: model(tokens, use_cache=False).last_hidden_state


def _vit_block() -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    from timm.models.vision_transformer import Block

    x = torch.randn(1, 4, 16, requires_grad=True)
    return Block(16, 2, mlp_ratio=1), lambda block: block(x)


def _dit_block() -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    from diffusers.models.attention import BasicTransformerBlock

    x, labels = torch.randn(2, 4, 16, requires_grad=True), torch.arange(2)
    norms = {"norm_type": "ada_norm_zero", "num_embeds_ada_norm": 4, "norm_elementwise_affine": False}
    return BasicTransformerBlock(16, 2, 8, **norms), lambda block: block(
        x, timestep=labels, class_labels=labels
    )


def _wan_block() -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanResidualBlock

    x = torch.randn(1, 8, 1, 2, 4, requires_grad=True)
    return WanResidualBlock(8, 8), lambda block: block(x)


# So small that their arithmetic takes no time to speak of.
BLOCKS = {
    "ResnetBlock2D": _resnet_block,
    "BasicTransformerBlock": _transformer_block,
    "Qwen3, two layers": _qwen3,
    "timm's ViT block": _vit_block,
    "DiT block": _dit_block,
    "WanResidualBlock": _wan_block,
}


def time_block(name: str, rounds: int = 200) -> Json:
    """Each kernel is charged for, on either side, since a fusion saves its launch."""
    stock, call = BLOCKS[name]()
    blocks = {peers.EAGER: stock}
    for method, options in SURGERY.items():
        blocks[method] = apply_low_precision_norm(copy.deepcopy(stock), backend="triton", **options)
    if not peers.why_no_liger("cuda") and (with_liger := _with_liger(copy.deepcopy(stock))) is not None:
        blocks[peers.LIGER] = with_liger
    dy = torch.ones_like(call(stock))

    def step(block: nn.Module, parameters: list[Tensor]) -> None:
        torch.autograd.grad(call(block), parameters, dy)

    forwards: dict[str, Run] = {method: functools.partial(call, block) for method, block in blocks.items()}
    steps: dict[str, Run] = {
        method: functools.partial(step, b, list(b.parameters())) for method, b in blocks.items()
    }
    return {"workload": name, "methods": _timed(forwards, steps, rounds, KERNEL_MS)}


def time_host(workload: Workload, rounds: int = 200) -> Json:
    tensors = workload.empty_tensors("cpu")
    call, leaves = workload.call(), tensors.leaves()
    function = getattr(functional, workload.kind.replace("norm", "_norm"))
    forwards: dict[str, Run] = {
        peers.OURS: functools.partial(
            function, tensors.x, call.groups_or_shape, *leaves[1:], call.eps, backend="triton"
        )
    }
    if not peers.why_no_liger("cuda"):
        forwards[peers.LIGER] = functools.partial(peers.liger, call, tensors.x, tensors.parameters)

    def step(forward: Callable) -> None:
        torch.autograd.grad(forward(), leaves, tensors.dy)

    steps: dict[str, Run] = {method: functools.partial(step, forward) for method, forward in forwards.items()}
    return {"workload": str(workload), "methods": _timed(forwards, steps, rounds, 0)}


def _timed(forwards: dict[str, Run], steps: dict[str, Run], rounds: int, kernel_ms: float) -> Json:
    """Return the fastest of many short, interleaved bursts, since noise only ever adds time."""
    results: dict[str, Json] = {method: {} for method in forwards}
    runs = {}
    with compile_only("sm_90"), without_checking_operands():
        for method in forwards:
            try:
                steps[method]()
            except Exception as error:  # a peer that fails must not cost the case
                if method != peers.LIGER:
                    raise
                results[method] = skipped(error)
                continue
            for phase, run in (("forward_ms", forwards[method]), ("total_ms", steps[method])):
                runs[method, phase] = run, kernel_ms * _kernels(run)
        for _ in range(rounds):
            for (method, phase), (run, charge) in runs.items():
                start = time.perf_counter()
                for _ in range(BURST):
                    run()
                milliseconds = 1000 * (time.perf_counter() - start) / BURST + charge
                results[method][phase] = min(results[method].get(phase, milliseconds), milliseconds)
    return results


def _kernels(run: Run) -> int:
    before = LAUNCHES["all"]
    with TorchLaunches() as launched:
        run()
    return (
        LAUNCHES["all"] - before + sum(CUDA_KERNELS.get(name.partition(".")[0], 1) for name in launched.names)
    )


def _with_liger(block: nn.Module) -> nn.Module | None:
    """Return None if Liger has no kernel for its norms."""
    for located in find_norms(block):
        norm: nn.Module = located.module
        if getattr(norm, "weight", None) is None:
            return None
        over = getattr(norm, "num_groups", norm.weight.shape)
        call = Call(located.kind, over, getattr(norm, "eps", None) or norm.variance_epsilon)
        parameters = Parameters(norm.weight, getattr(norm, "bias", None))
        norm.forward = functools.partial(peers.liger, call, parameters=parameters)
    return block
