"""The fp32 arithmetic that the kernels share: activations, and merging (count, mean, M2).

The compiler may not fuse a product with a sum, so `tl.fma` is written out. Left to choose, it would round
one formula differently in two kernels, and a rebuilt output would not be the same to the bit.
"""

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
    elif K.value.activation == "gelu_tanh":
        z = z * _sigmoid(_tanh_argument(z))
    elif K.value.activation == "mish":
        _, above, share = _mish_terms(z)
        z = z * (above * share)
    elif K.value.activation == "leaky_relu":
        z = tl.where(z > 0, z, z * K.value.negative_slope)
    return z


@triton.jit
def through_activation(dy: tl.tensor, z: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Return the gradient of the activation's input `z`."""
    if K.value.activation == "silu":
        sigmoid = _sigmoid(z)
        dy = dy * tl.fma(sigmoid, tl.fma(z * -1.0, sigmoid, z), sigmoid)
    elif K.value.activation == "relu":
        dy = tl.where(z <= 0, 0.0, dy)
    elif K.value.activation == "gelu":
        dy = dy * tl.fma(z * 0.3989422804014327, tl.exp2(z * z * -0.7213475204444817), _normal_cdf(z))
    elif K.value.activation == "gelu_tanh":
        odds = tl.exp2(_tanh_argument(z) * -1.4426950408889634)
        cdf = reciprocal(1.0 + odds)
        # Both are 1 - cdf. The difference cancels where cdf is near 1, and the odds overflow where it is near 0.
        rest = tl.where(z > 0, odds * cdf, 1.0 - cdf)
        rate = tl.fma(z * z, 0.21406444881780073, 1.5957691216057308)
        dy = dy * tl.fma(z * cdf * rest, rate, cdf)
    elif K.value.activation == "mish":
        power, above, share = _mish_terms(z)
        dy = dy * tl.fma(z, tl.fma(power, power, power) * share * (4.0 * share), above * share)
    elif K.value.activation == "leaky_relu":
        dy = tl.where(z > 0, dy, dy * K.value.negative_slope)
    return dy


@triton.jit
def gate_factor(gate: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if K.value.gate_activation == "silu":
        gate = gate * _sigmoid(gate)
    elif K.value.gate_activation == "sigmoid":
        gate = _sigmoid(gate)
    elif K.value.gate_activation == "one_plus":
        gate += 1.0
    return gate


@triton.jit
def through_gate(of_factor: tl.tensor, gate: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Return the gradient of the gate, from that of `gate_factor`."""
    if K.value.gate_activation == "silu":
        sigmoid = _sigmoid(gate)
        of_factor *= tl.fma(sigmoid, tl.fma(gate * -1.0, sigmoid, gate), sigmoid)
    elif K.value.gate_activation == "sigmoid":
        sigmoid = _sigmoid(gate)
        of_factor *= tl.fma(sigmoid * -1.0, sigmoid, sigmoid)
    return of_factor


@triton.jit
def _tanh_argument(z: tl.tensor) -> tl.tensor:
    """GELU's (1 + tanh(u)) / 2 is the sigmoid of 2u, which this returns."""
    return z * tl.fma(z * z, 0.07135481627260025, 1.5957691216057308)


@triton.jit
def _mish_terms(z: tl.tensor) -> tuple:
    """Return e = exp(z), n = e(e + 2) and 1 / (n + 2), where tanh(softplus(z)) is n / (n + 2).

    That is 1 from z = 20.
    """
    power = tl.exp2(tl.minimum(z, 20.0) * 1.4426950408889634)
    above = power * (power + 2.0)
    return power, above, reciprocal(above + 2.0)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + tl.exp2(z * -1.4426950408889634))  # `tl.exp` would add a range check


@triton.jit
def reciprocal(positive: tl.tensor) -> tl.tensor:
    """Return 1 / x to a few units in the last place, in two instructions, where `/` adds range checks."""
    root = tl.rsqrt(positive)
    return root * root


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return tl.fma(tl.erf(z * 0.7071067811865476), 0.5, 0.5)


@triton.jit
def divide(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Divide with correct rounding, unlike `/`, so that the mean of equal values is that value."""
    return tl.div_rn(total, tl.zeros_like(total) + count)


@triton.jit
def merge_lanes(count: tl.tensor, mean: tl.tensor, m2: tl.tensor, total: tl.tensor) -> tuple:
    """Return the mean and M2 along the last axis, whose counts add up to `total`. Empty lanes must be finite."""
    share = reciprocal(tl.maximum(total, 1.0))
    rough = tl.sum(count * mean, -1) * share
    # Deviations from a rough mean are small, so adding them up loses nothing to a large mean.
    deviation = mean - tl.expand_dims(rough, -1)
    weighted = count * deviation
    excess = tl.sum(weighted, -1)
    m2 = tl.sum(tl.fma(weighted, deviation, m2), -1) - excess * (excess * share)
    return tl.fma(excess, share, rough), tl.where(m2 < 0, 0.0, m2)
