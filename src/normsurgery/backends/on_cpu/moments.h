// The (count, mean, M2) of a contiguous run.
#pragma once

#include "sums.h"

struct Moments {
    double count = 0, mean = 0, m2 = 0;

    // Chan's update.
    void add(const Moments& other) {
        double deviation = other.mean - mean, share = other.count / (count + other.count);
        mean += deviation * share;
        m2 += other.m2 + deviation * deviation * count * share;
        count += other.count;
    }
};

// M2 is taken about `centre`, not about the mean.
template <class Element>
inline INLINE Moments moments_about(float centre, const Element* run, Index count) {
    auto [deviations, m2] = add_up(count, [=](Place place, Vector& sum, Vector& squares) INLINE {
        Vector deviation = zero_dead_lanes(load(run, place) - centre, place);
        sum += deviation;
        squares = multiply_add(deviation, deviation, squares);
    });
    return {double(count), centre + deviations / count, m2};
}

// Centres on the mean of the first few values. If moving M2 from there to the true mean would cancel more
// than one bit, it centres on the true mean and reads the chunk again.
template <class Element>
inline Moments chunk_moments(const Element* chunk, Index count) {
    float centre = count < LANES ? load(chunk, {0, 1})[0] : total(load(chunk, {0, LANES}) * (1.0f / LANES));
    for (bool last_try = false;; last_try = true) {
        Moments found = moments_about(centre, chunk, count);
        double excess = count * (found.mean - centre) * (found.mean - centre);
        if (last_try || 2 * excess <= found.m2) return {found.count, found.mean, found.m2 - excess};
        centre = found.mean;
    }
}

template <class Element>
inline Moments moments_of(const Element* run, Index count) {
    Moments moments = chunk_moments(run, std::min(CHUNK, count));
    for (Index at = CHUNK; at < count; at += CHUNK) {
        moments.add(chunk_moments(run + at, std::min(CHUNK, count - at)));
    }
    return moments;
}

// For an RMSNorm: as if the mean were zero.
template <class Element>
inline Moments moments_about_zero(const Element* run, Index count) {
    return {double(count), 0, moments_about(0, run, count).m2};
}
