// The fused activation and its gradient. The build defines ACTIVATION.
#pragma once

#include <initializer_list>

#include "vectors.h"

enum Activation { none, silu, relu, gelu };

constexpr float LOG2_E = 1.44269504f;

// 2^t as 2^n × 2^f for the nearest integer n. The polynomial is a minimax fit, within 1e-7 of 2^f.
inline INLINE Vector power_of_two(Vector t) {
    t = _mm256_min_ps(spread(128), _mm256_max_ps(spread(-127), t));  // 2^n is then inf or 0; NaN passes
    // Adding 1.5 × 2²³ leaves n in the low bits, here with the bias of an exponent.
    const Vector rounder = spread(12582912 + 127), biased = t + rounder, f = t - (biased - rounder);
    Vector fit = spread(0.00132647273f);
    for (float term : {0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f}) {
        fit = multiply_add(fit, f, spread(term));
    }
    return fit * Vector(_mm256_slli_epi32(__m256i(biased), 23));
}

inline INLINE Vector sigmoid(Vector z) { return 1.0f / (1.0f + power_of_two(z * -LOG2_E)); }

inline INLINE Vector bell(Vector z) { return power_of_two(z * z * (-0.5f * LOG2_E)); }

// By formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
inline INLINE Vector normal_cdf(Vector z) {
    Vector t = 1.0f / multiply_add(z < 0.0f ? -z : z, spread(0.3275911f * 0.70710678f), spread(1));
    Vector series = spread(1.061405429f);
    for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = multiply_add(series, t, spread(term));
    }
    Vector tail = 0.5f * series * t * bell(z);
    return z < 0.0f ? tail : 1.0f - tail;
}

inline INLINE Vector activate(Vector z) {
    if (ACTIVATION == silu) return z * sigmoid(z);
    if (ACTIVATION == relu) return z < 0.0f ? Vector{} : z;
    if (ACTIVATION == gelu) return z * normal_cdf(z);
    return z;
}

// The gradient of the activation's input `z`.
inline INLINE Vector through_activation(Vector dy, Vector z) {
    if (ACTIVATION == silu) return dy * sigmoid(z) * multiply_add(z, 1.0f - sigmoid(z), spread(1));
    if (ACTIVATION == relu) return z <= 0.0f ? Vector{} : dy;
    if (ACTIVATION == gelu) return dy * multiply_add(z * 0.39894228f, bell(z), normal_cdf(z));
    return dy;
}
