"""Timing single norms: against the peers, and across launch plans."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from normsurgery.files import Json
from normsurgery.kernel_tools.accuracy import reference, relative_error
from normsurgery.kernel_tools.bench import peers
from normsurgery.kernel_tools.bench.clock import Clock
from normsurgery.kernel_tools.workloads import (
    ROW_WIDTHS,
    UNET_SHAPES,
    VAE_SHAPES,
    Tensors,
    Workload,
    with_gradients,
)

# Relative L2 error against fp32 beyond which a result is wrong, not just rounded.
TOLERANCE, TOLERANCE_8_BIT = 0.02, 0.1

FUSED = (
    Workload("layernorm", (4, 4096, 3072), affine=False, modulated=True),
    Workload("rmsnorm", (16384, 4096), residual=True),
    Workload("rmsnorm", (1, 96, 4, 480, 832), activation="silu", channels_first=True),
    Workload("rmsnorm", (1, 384, 4, 120, 208), activation="silu", channels_first=True, channels_last=True),
    Workload("layernorm", (32, 1024, 1152), affine=False, modulated=True),
    Workload("rmsnorm", (4, 4096, 2048), modulated=True),
    Workload("layernorm", (32768, 768), residual=True),
    Workload("groupnorm", (8, 320, 64, 64), activation="silu", modulated=True),
    Workload("groupnorm", (8, 320, 64, 64), activation="silu", added=True),
    Workload("groupnorm", (8, 320, 64, 64), activation="silu", channels_last=True, added=True),
    Workload("groupnorm", (2, 32, 128, 128, 128), activation="leaky_relu"),  # an InstanceNorm
    Workload("groupnorm", (256, 512, 64), 8, "mish"),
    Workload("layernorm", (16384, 1024), activation="gelu_tanh"),
    Workload("rmsnorm", (4, 65536, 128), gate="silu"),  # Qwen3-Next
    Workload("rmsnorm", (4, 4096, 8, 1024), gate="silu", gate_first=True, row_groups=True),  # Mamba-2
    Workload("layernorm", (1, 16384, 3072), affine=False, modulated=True, per_token=True),  # Wan 2.2
    Workload("rmsnorm", (1, 16384, 4096), modulated=True, per_token=True),
)


class WrongResult(RuntimeError):
    """normsurgery's own result is wrong, so its time would mean nothing."""


def workloads(device: str, quick: bool) -> list[Workload]:
    def image(batch: int, channels: int, side: int, channels_last: bool = False) -> Workload:
        return Workload(
            "groupnorm", (batch, channels, side, side), activation="silu", channels_last=channels_last
        )

    if device == "cpu":
        images = [image(2, 320, 64, last).but(activation=a) for last in (False, True) for a in (None, "silu")]
        rows = [Workload(kind, (4096, 768)) for kind in ("layernorm", "rmsnorm")]
        larger = [w.but(shape=(1, 128, 512, 512)) for w in images] + [w.but(shape=(4096, 4096)) for w in rows]
        return images + rows + ([] if quick else larger)
    if quick:
        images = [image(8, 320, 64), image(8, 1280, 16), image(2, 128, 512), image(2, 512, 128, True)]
        return [
            *images,
            Workload("layernorm", (32768, 768)),
            Workload("layernorm", (16384, 4096)),
            Workload("rmsnorm", (8192, 8192)),
            *FUSED[:3],
        ]
    images = [image(8, *shape) for shape in UNET_SHAPES]
    images += [image(2, *shape, last) for shape in VAE_SHAPES for last in (False, True)]
    rows = [Workload(kind, (16384, width)) for kind in ("layernorm", "rmsnorm") for width in ROW_WIDTHS]
    residual = [
        Workload("layernorm", (16384, w), dtype=torch.float32, autocast=torch.bfloat16) for w in (768, 4096)
    ]
    return [*images, *rows, *residual, *FUSED]


def time_norm(workload: Workload, clock: Clock, compiled: bool) -> Json:
    tensors = workload.random_tensors(clock.device)
    right = reference(workload, tensors, torch.float32)
    results: dict[str, Json] = {}
    working = {}
    for name, method in peers.methods(workload, clock.device, compiled).items():
        results[name] = _verify(name, method, tensors, right)
        if "skipped" not in results[name]:
            working[name] = method
    del right
    for name in working.keys() & peers.EAGER_TORCH:
        ran = peers.operators_run(working[name], tensors)
        results[name]["unfused"] = not any("norm" in operator for operator in ran)
        if workload.kind == "rmsnorm":
            results[name]["ran"] = peers.which_rms_norm(ran, clock.device)

    for phase, backward in (("forward_ms", False), ("total_ms", True)):
        runs: dict[str, Callable[[], object]] = {
            name: functools.partial(_step if backward else _forward, method, tensors)
            for name, method in working.items()
        }
        for name in [name for name in runs if not name.startswith(peers.OURS)]:
            try:
                runs[name]()
            except Exception as error:  # it may have passed the check, and fail on a repeat
                results[name] |= skipped(error)
                del runs[name], working[name]
        runs[peers.COPY] = _copy(workload.floor_bytes(backward), clock.device)
        if clock.device == "cuda":
            for name, milliseconds in clock.compare_eager(runs).items():
                results.setdefault(name, {})[f"eager_{phase}"] = milliseconds
            for name in [name for name in runs if not name.startswith(peers.OURS)]:
                if clock.waits_for_device(runs[name]):
                    results[name]["skipped"] = "it waits for the device, so it has only an eager time"
                    del runs[name]
        for name, milliseconds in clock.compare(runs).items():
            results.setdefault(name, {})[phase] = milliseconds
    return {
        "workload": str(workload),
        "kind": workload.kind,
        "floor_bytes": workload.floor_bytes(),
        "methods": results,
    }


def _verify(name: str, method: peers.Method, tensors: Tensors, right: list[Tensor]) -> Json:
    is_ours = name.startswith(peers.OURS)
    try:
        errors = torch.tensor([relative_error(a, b) for a, b in zip(_step(method, tensors), right)])
    except Exception as error:  # a peer that fails must not cost the whole run
        if is_ours:
            raise
        return skipped(error)
    worst = float(errors.max())
    wrong = not worst <= (TOLERANCE_8_BIT if name.endswith("8") and is_ours else TOLERANCE)
    if wrong and is_ours:
        raise WrongResult(
            f"{name} is off by {worst:.2g} on {tuple(tensors.x.shape)}. Run `normsurgery check`."
        )
    return {"error": worst, "wrong": wrong}


def skipped(error: Exception) -> Json:
    return {"skipped": cause(error)}


def cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _forward(method: peers.Method, tensors: Tensors) -> Tensor:
    return method(tensors)


def _step(method: peers.Method, tensors: Tensors) -> list[Tensor]:
    return with_gradients(method(tensors), tensors)


def _copy(moved: int, device: str) -> Callable[[], object]:
    source = torch.rand(moved // 8, device=device)
    return functools.partial(torch.empty_like(source).copy_, source)
