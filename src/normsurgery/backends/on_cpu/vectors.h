// Eight fp32 lanes, read from and written to memory of any of the three dtypes.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE __attribute__((always_inline))

using Index = int64_t;
using Vector = __m256;
constexpr Index LANES = 8;

// Named as in torch.
using float32 = float;
struct bfloat16 { uint16_t bits; };
struct float16 { uint16_t bits; };

// Where a vector lies. Only the last one of a run has fewer live lanes than LANES.
struct Place {
    Index at, live;
};

template <class Body>
inline INLINE void each_vector(Index count, Body body) {
    Index at = 0;
#pragma GCC unroll 2
    for (; at + LANES <= count; at += LANES) body(Place{at, LANES});
    if (at < count) body(Place{at, count - at});
}

inline Vector spread(float value) { return _mm256_set1_ps(value); }

inline Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

inline float total(Vector values) {
    __m128 half = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

inline INLINE __m256i live_lanes(Place place) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(place.live), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

inline INLINE Vector zero_dead_lanes(Vector values, Place place) {
    return place.live == LANES ? values : _mm256_and_ps(values, Vector(live_lanes(place)));
}

// Dead lanes read as zero, and their memory is never touched.
template <class Element>
inline INLINE Vector load(const Element* run, Place place) {
    __m128i halves{};
    std::memcpy(&halves, run + place.at, 2 * place.live);
    if (std::is_same_v<Element, float16>) return _mm256_cvtph_ps(halves);
    const __m256i to_upper_halves = _mm256_setr_epi16(
        -1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
    return Vector(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), to_upper_halves));
}

inline INLINE Vector load(const float* run, Place place) {
    if (place.live == LANES) return _mm256_loadu_ps(run + place.at);
    return _mm256_maskload_ps(run + place.at, live_lanes(place));
}

// Rounds to nearest even on all sixteen halves at once, which takes far fewer steps than on fp32's bits.
inline INLINE __m256i to_bfloat16(Vector first, Vector second) {
    const __m256i lower_then_upper = _mm256_broadcastsi128_si256(
        _mm_setr_epi16(0x0100, 0x0504, 0x0908, 0x0D0C, 0x0302, 0x0706, 0x0B0A, 0x0F0E));
    __m256i a = _mm256_shuffle_epi8(__m256i(first), lower_then_upper);
    __m256i b = _mm256_shuffle_epi8(__m256i(second), lower_then_upper);
    __m256i lower = _mm256_unpacklo_epi64(a, b), upper = _mm256_unpackhi_epi64(a, b);
    const __m256i one = _mm256_set1_epi16(1);
    __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(lower | (upper & one), one), 15);
    // The two NaNs that a carry would turn into zeros, 0xFFFF and 0x7FFF, stay NaNs.
    __m256i rounded = _mm256_adds_epi16(_mm256_min_epu16(upper, _mm256_set1_epi16(-2)), carry);
    return _mm256_permute4x64_epi64(rounded, 0b11011000);
}

// Stores the first `live` of sixteen values.
template <class Element>
inline INLINE void store(Element* to, Index live, Vector first, Vector second) {
    if constexpr (std::is_same_v<Element, bfloat16>) {
        __m256i both = to_bfloat16(first, second);
        std::memcpy(to, &both, 2 * live);
    } else if constexpr (std::is_same_v<Element, float16>) {
        __m256i both = _mm256_setr_m128i(_mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT),
                                         _mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
        std::memcpy(to, &both, 2 * live);
    } else {
        std::memcpy(to, &first, 4 * (live < LANES ? live : LANES));
        if (live > LANES) std::memcpy(to + LANES, &second, 4 * (live - LANES));
    }
}

// Writes a run, with `value(place)` for each vector.
template <class Element, class Value>
inline INLINE void fill(Element* run, Index count, Value value) {
    Index at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        store(run + at, 2 * LANES, value(Place{at, LANES}), value(Place{at + LANES, LANES}));
    }
    each_vector(count - at, [&](Place rest) INLINE {
        store(run + at + rest.at, rest.live, value(Place{at + rest.at, rest.live}), Vector{});
    });
}

inline INLINE void store(float* run, Place place, Vector values) {
    store(run + place.at, place.live, values, Vector{});
}

inline INLINE void add_to(float* run, Place place, Vector values) {
    store(run, place, load(run, place) + values);
}
