// Sums over a contiguous run, in levels, so that no fp32 lane adds up more than sixteen terms in a row.
#pragma once

#include <algorithm>

#include "vectors.h"

constexpr Index BLOCK = 16 * LANES, CHUNK = 16 * BLOCK;

struct Sums {
    double first = 0, second = 0;
};

// `body(place, first, second)` adds one vector's terms to two running sums.
template <class Body>
inline INLINE Sums add_up(Index count, Body body) {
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
