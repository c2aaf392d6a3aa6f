"""The fp32 arithmetic that the kernels share: activations, and merging (count, mean, M2)."""

import triton
import triton.language as tl


@triton.jit
def activate(z: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if K.value.activation == "silu":
        z = z * _sigmoid(z)
    elif K.value.activation == "relu":
        z = tl.where(z < 0, 0.0, z)  # tl.maximum would drop a NaN
    elif K.value.activation == "gelu":
        z = z * _normal_cdf(z)
    return z


@triton.jit
def through_activation(dy: tl.tensor, z: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The gradient of the activation's input `z`."""
    if K.value.activation == "silu":
        sigmoid = _sigmoid(z)
        dy = dy * (sigmoid * (1.0 + z * (1.0 - sigmoid)))
    elif K.value.activation == "relu":
        dy = tl.where(z <= 0, 0.0, dy)
    elif K.value.activation == "gelu":
        dy = dy * (_normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    return dy


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    # One instruction each, where `tl.exp` and `/` add range checks for every element.
    root = tl.rsqrt(1.0 + tl.exp2(z * -1.4426950408889634))
    return root * root


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def divide(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Correctly rounded, unlike `/`, so that the mean of equal values is that value."""
    return tl.div_rn(total, tl.zeros_like(total) + count)


@triton.jit
def merge_lanes(count: tl.tensor, mean: tl.tensor, m2: tl.tensor) -> tuple:
    """Merge moments along the last axis. Empty lanes must hold finite values."""
    total = tl.maximum(tl.sum(count, -1), 1.0)
    rough = tl.sum(count * mean, -1) / total
    # Deviations from a rough mean are small, so adding them up loses nothing to a large mean.
    deviation = tl.where(count > 0, mean - tl.expand_dims(rough, -1), 0.0)
    correction = tl.sum(count * deviation, -1) / total
    deviation -= tl.expand_dims(correction, -1)
    return rough + correction, tl.sum(m2 + count * deviation * deviation, -1)
