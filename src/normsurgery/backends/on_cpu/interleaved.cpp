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

template <class Body>
static void each_group(const Call& call, Body body) {
    in_parallel(call, call.samples * call.groups, spans_per_sample(call) * call.lines / call.groups, body);
}

// Calls `body(partial, channel, pixels)` for each of a group's partials.
template <class Body>
static void each_partial(const Call& call, Index group, Body body) {
    const Index channels = call.lines / call.groups, first = group % call.groups * channels;
    for (Index split = 0; split < spans_per_sample(call); split++) {
        Span span = span_of(call, group / call.groups, split);
        for (Index channel = first; channel < first + channels; channel++) {
            body(span.index * call.lines + channel, channel, span.pixels);
        }
    }
}

// A value for each group, repeated for its channels.
template <class Value>
static std::vector<float> by_channel(const Call& call, Value of_group) {
    const Index channels = call.lines / call.groups;
    std::vector<float> values(call.samples * call.lines);
    each_group(call, [&](Index group) {
        std::fill_n(&values[group * channels], channels, of_group(group));
    });
    return values;
}

struct Channels {
    Affine affine;
    std::vector<float> mean, rstd;

    explicit Channels(const Call& call)
        : affine(call, call.lines),
          mean(by_channel(call, [&](Index group) { return mean_of(call, group); })),
          rstd(by_channel(call, [&](Index group) { return call.rstd[group]; })) {}

    auto of_sample(Index sample) const {
        const Index row = sample * affine.weight.size();
        const float *means = &mean[row], *rstds = &rstd[row];
        return [=, weight = affine.weight.data(), bias = affine.bias.data()](Place at) INLINE {
            return Coefficients{load(means, at), load(rstds, at), load(weight, at), load(bias, at)};
        };
    }
};

// Welford's update for each channel, about the span's first pixel so that a large mean costs no digits.
static void span_moments(const Input* x, Index pixels, Index channels, float* first, float* mean, float* m2) {
    fill(first, channels, [=](Place place) { return load(x, place); });
    for (Index pixel = 1; pixel < pixels; pixel++) {
        const Vector share = spread(1.0f / (pixel + 1));
        each_vector(channels, [=](Place place) INLINE {
            Vector value = load(x + pixel * channels, place) - load(first, place);
            Vector before = load(mean, place), after = multiply_add(value - before, share, before);
            store(mean, place, after);
            store(m2, place, multiply_add(value - before, value - after, load(m2, place)));
        });
    }
}

static void find_statistics(const Call& call) {
    const Index partials = call.samples * spans_per_sample(call) * call.lines;
    std::vector<float> first(partials), mean(partials), m2(partials);
    each_span(call, [&](Span span) {
        Index row = span.index * call.lines;
        span_moments(call.x + span.start, span.pixels, call.lines, &first[row], &mean[row], &m2[row]);
    });
    each_group(call, [&](Index group) {
        Moments moments{double(call.length * (call.lines / call.groups))};
        each_partial(call, group, [&](Index part, Index, Index pixels) {
            moments.mean += pixels * (double(first[part]) + mean[part]);
        });
        moments.mean /= moments.count;
        each_partial(call, group, [&](Index part, Index, Index pixels) {
            double deviation = double(first[part]) + mean[part] - moments.mean;
            moments.m2 += m2[part] + pixels * deviation * deviation;
        });
        store_statistics(call, group, moments);
    });
}

static void forward(const Call& call) {
    find_statistics(call);
    const Channels channels(call);
    each_span(call, [&](Span span) {
        for (Index pixel = 0; pixel < span.pixels; pixel++) {
            write_output(call, span.start + pixel * call.lines, call.lines, channels.of_sample(span.sample));
        }
    });
}

static void backward(const Call& call) {
    const Channels channels(call);
    Partials partials(call.samples * spans_per_sample(call), call.lines);
    each_span(call, [&](Span span) {
        float *dw = &partials.dw[span.index * call.lines], *db = &partials.db[span.index * call.lines];
        for (Index pixel = 0; pixel < span.pixels; pixel++) {
            auto read = reader(call, span.start + pixel * call.lines, channels.of_sample(span.sample));
            each_vector(call.lines, [=](Place place) INLINE {
                auto [dz, normalised] = read(place);
                store(dw, place, multiply_add(dz, normalised, load(dw, place)));
                add_to(db, place, dz);
            });
        }
    });
    partials.store_totals(call);
    if (!call.dx) return;

    auto weighted_mean = [&](const std::vector<float>& parts) {
        return by_channel(call, [&](Index group) {
            double sum = 0;
            each_partial(call, group, [&](Index part, Index channel, Index) {
                sum += double(channels.affine.weight[channel]) * parts[part];
            });
            return sum / (call.length * (call.lines / call.groups));
        });
    };
    const std::vector<float> shifts = weighted_mean(partials.db), slopes = weighted_mean(partials.dw);
    each_span(call, [&](Span span) {
        const float *shift = &shifts[span.sample * call.lines], *slope = &slopes[span.sample * call.lines];
        auto means = [=](Place place) INLINE { return Means{load(shift, place), load(slope, place)}; };
        for (Index pixel = 0; pixel < span.pixels; pixel++) {
            Index start = span.start + pixel * call.lines;
            write_input_gradient(call, start, call.lines, channels.of_sample(span.sample), means);
        }
    });
}
