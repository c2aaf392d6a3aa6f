// Sums over a contiguous run, in levels, so that no fp32 lane adds up more than sixteen terms in a row.
#pragma once

#include <algorithm>

#include "vectors.h"

constexpr Index BLOCK = 16 * LANES, CHUNK = 16 * BLOCK;

struct Sums {
    double first = 0, second = 0;
};

// Eight fp64 lanes, for merging partial results.
struct Doubles {
    __m256d low{}, high{};

    Doubles() = default;
    Doubles(__m256d low, __m256d high) : low(low), high(high) {}
    explicit Doubles(double value) : low(_mm256_set1_pd(value)), high(low) {}
    explicit Doubles(Vector values)
        : low(_mm256_cvtps_pd(_mm256_castps256_ps128(values))),
          high(_mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))) {}

    Vector rounded() const { return _mm256_setr_m128(_mm256_cvtpd_ps(low), _mm256_cvtpd_ps(high)); }
    Doubles operator+(const Doubles& other) const { return {low + other.low, high + other.high}; }
    Doubles operator*(const Doubles& other) const { return {low * other.low, high * other.high}; }
};

inline double total(const Doubles& values) {
    __m256d four = values.low + values.high;
    return (four[0] + four[1]) + (four[2] + four[3]);
}

// `body(place, first, second)` adds one vector's terms to two running sums.
template <class Body>
inline INLINE Sums add_up(Index count, Body body) {
    if (count <= BLOCK) {  // the same sums, without the cost of setting up two more loops
        Vector first{}, second{};
        each_vector(count, [&](Place place) INLINE { body(place, first, second); });
        return {total(first), total(second)};
    }
    Sums sums;
    for (Index chunk = 0; chunk < count; chunk += CHUNK) {
        Vector firsts{}, seconds{};
        for (Index block = chunk; block < std::min(count, chunk + CHUNK); block += BLOCK) {
            Vector first{}, second{};
            each_vector(std::min(BLOCK, count - block), [&](Place place) INLINE {
                body(Place{block + place.at, place.live}, first, second);
            });
            firsts += first;
            seconds += second;
        }
        sums.first += total(firsts);
        sums.second += total(seconds);
    }
    return sums;
}
