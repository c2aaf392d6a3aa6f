// GroupNorm on channels-last input, in stages: partials for each span of pixels, a merge, and a second pass.
#include "norm.h"

struct Span {
    Index index, sample, start, pixels;  // `start` is its first element
};

// Enough spans for many threads, each long next to its partials and short enough for fp32.
static Index span_size(const Call& call) { return std::clamp<Index>(call.length / 16, 32, 256); }

static Index spans_per_sample(const Call& call) { return ceil_div(call.length, span_size(call)); }

static Span span_of(const Call& call, Index sample, Index split) {
    const Index first = split * span_size(call), pixels = std::min(span_size(call), call.length - first);
    const Index start = (sample * call.length + first) * call.lines;
    return {sample * spans_per_sample(call) + split, sample, start, pixels};
}

template <class Body>
static void each_span(const Call& call, Body body) {
    const Index splits = spans_per_sample(call);
    in_parallel(call, call.samples * splits, span_size(call) * call.lines, [&](Index task) {
        body(span_of(call, task / splits, task % splits));
    });
}

// Adds up `term(row, place, pixels)` over a group's channels in every span, whose partials begin at `row`.
template <class Term>
static double add_up_partials(const Call& call, Index group, Term term) {
    const Index channels = call.lines / call.groups, channel = group % call.groups * channels;
    const Index sample = group / call.groups, splits = spans_per_sample(call);
    Doubles sums{};
    for (Index split = 0; split < splits; split++) {
        const Index row = (sample * splits + split) * call.lines;
        const Vector pixels = spread(std::min(span_size(call), call.length - split * span_size(call)));
        each_vector(channels, [&](Place place) INLINE {
            sums = sums + term(row, Place{channel + place.at, place.live}, zero_dead_lanes(pixels, place));
        });
    }
    return total(sums);
}

// Two values for each group, repeated for its channels.
struct ByChannel {
    Floats first, second;

    template <class Values>
    ByChannel(const Call& call, Values of_group)
        : first(new_floats(call.samples * call.lines)), second(new_floats(call.samples * call.lines)) {
        const Index channels = call.lines / call.groups;
        in_parallel(call, call.samples * call.groups, spans_per_sample(call) * channels, [&](Index group) {
            const std::pair<float, float> values = of_group(group);
            std::fill_n(&first[group * channels], channels, values.first);
            std::fill_n(&second[group * channels], channels, values.second);
        });
    }
};

static std::pair<float, float> statistics_of(const Call& call, Index group) {
    return {mean_of(call, group), call.rstd[group]};
}

static auto of_sample(const Call& call, const Affine& affine, const ByChannel& statistics, Index sample) {
    const Index row = sample * call.lines;
    const float *mean = &statistics.first[row], *rstd = &statistics.second[row];
    return [=, weight = affine.weight, bias = affine.bias](Place place) INLINE {
        return Coefficients{load(mean, place), load(rstd, place), load(weight, place), load(bias, place)};
    };
}

// Calls `body(place, first_pixel, pixels)` for each vector of channels. Wide pixels go a few at a time,
// which keeps a channel's sums in registers. Narrow ones share a page, where that defeats the prefetcher.
template <class Body>
inline INLINE void each_column(Index from, Index pixels, Index channels, Body body) {
    constexpr Index BATCH = 4, WIDE = 1024;
    for (; channels >= WIDE && from + BATCH <= pixels; from += BATCH) {
        each_vector(channels, [=](Place place) INLINE { body(place, from, BATCH); });
    }
    for (; from < pixels; from++) each_vector(channels, [=](Place place) INLINE { body(place, from, 1); });
}

// Welford's update for each channel, about the span's first pixel so that a large mean costs no digits.
static void span_moments(const Input* x, Index pixels, Index channels, float* first, float* mean, float* m2) {
    fill(first, channels, [=](Place place) { return load(x, place); });
    for (float* sums : {mean, m2}) std::fill_n(sums, channels, 0.0f);
    each_column(1, pixels, channels, [=](Place place, Index from, Index count) INLINE {
        Vector origin = load(first, place), means = load(mean, place), squares = load(m2, place);
        for (Index pixel = from; pixel < from + count; pixel++) {
            Vector value = load(x + pixel * channels, place) - origin, deviation = value - means;
            means = multiply_add(deviation, spread(1.0f / (pixel + 1)), means);
            squares = multiply_add(deviation, value - means, squares);
        }
        store(mean, place, means);
        store(m2, place, squares);
    });
}

// Also stores them for the caller.
static ByChannel find_statistics(const Call& call) {
    const Index partials = call.samples * spans_per_sample(call) * call.lines;
    const Floats first = new_floats(partials), mean = new_floats(partials), m2 = new_floats(partials);
    each_span(call, [&](Span span) {
        Index row = span.index * call.lines;
        span_moments(call.x + span.start, span.pixels, call.lines, &first[row], &mean[row], &m2[row]);
    });
    return ByChannel(call, [&](Index group) {
        auto means = [&](Index row, Place place) INLINE {
            return Doubles(load(&first[row], place)) + Doubles(load(&mean[row], place));
        };
        Moments moments{double(call.length * (call.lines / call.groups))};
        moments.mean = add_up_partials(call, group, [&](Index row, Place place, Vector pixels) INLINE {
            return Doubles(pixels) * means(row, place);
        }) / moments.count;
        moments.m2 = add_up_partials(call, group, [&](Index row, Place place, Vector pixels) INLINE {
            Doubles deviations = means(row, place) + Doubles(-moments.mean);
            return Doubles(load(&m2[row], place)) + Doubles(pixels) * deviations * deviations;
        });
        store_statistics(call, group, moments);
        return statistics_of(call, group);
    });
}

static void forward(const Call& call) {
    const Affine affine(call, call.lines);
    const ByChannel statistics = find_statistics(call);
    each_span(call, [&](Span span) {
        auto coefficients = of_sample(call, affine, statistics, span.sample);
        for (Index pixel = 0; pixel < span.pixels; pixel++) {
            write_output(call, span.start + pixel * call.lines, call.lines, coefficients);
        }
    });
}

template <class Source>
static void span_sums(const Call& call, Span span, Source coefficients, float* dw, float* db) {
    const Index channels = call.lines;
    each_column(0, span.pixels, channels, [=](Place place, Index from, Index count) INLINE {
        auto read = reader(call, span.start, [with = coefficients(place)](Place) INLINE { return with; });
        Vector dws = load(dw, place), dbs = load(db, place);
        for (Index pixel = from; pixel < from + count; pixel++) {
            auto [dz, normalised] = read(Place{pixel * channels + place.at, place.live});
            dws = multiply_add(dz, normalised, dws);
            dbs += dz;
        }
        store(dw, place, dws);
        store(db, place, dbs);
    });
}

static void backward(const Call& call) {
    const Affine affine(call, call.lines);
    const ByChannel statistics(call, [&](Index group) { return statistics_of(call, group); });
    const Partials partials(call, call.samples * spans_per_sample(call), call.lines);
    each_span(call, [&](Span span) {
        auto [dw, db] = partials.start(span.index);
        span_sums(call, span, of_sample(call, affine, statistics, span.sample), dw, db);
    });
    partials.store_totals(call);
    if (!call.dx) return;

    auto weighted_mean = [&](Index group, const float* parts) {
        double sum = add_up_partials(call, group, [&](Index row, Place place, Vector) INLINE {
            return Doubles(load(affine.weight, place)) * Doubles(load(&parts[row], place));
        });
        return float(sum / (call.length * (call.lines / call.groups)));
    };
    const ByChannel means(call, [&](Index group) {
        return std::pair(weighted_mean(group, partials.db), weighted_mean(group, partials.dw));
    });
    each_span(call, [&](Span span) {
        const Index row = span.sample * call.lines;
        auto of_place = [shift = &means.first[row], slope = &means.second[row]](Place place) INLINE {
            return Means{load(shift, place), load(slope, place)};
        };
        auto coefficients = of_sample(call, affine, statistics, span.sample);
        for (Index pixel = 0; pixel < span.pixels; pixel++) {
            write_input_gradient(call, span.start + pixel * call.lines, call.lines, coefficients, of_place);
        }
    });
}
