// GroupNorm on contiguous input. A task takes one group, so that its second pass finds the group in cache.
#include "norm.h"

// Calls `body(line, coefficients)` for each of a group's channels.
template <class Body>
static void each_line(const Call& call, const Affine& affine, Index group, Body body) {
    const Index channels = call.lines / call.groups, first = group % call.groups * channels;
    const Vector mean = spread(mean_of(call, group)), rstd = spread(call.rstd[group]);
    for (Index index = 0; index < channels; index++) {
        const Index channel = first + index;
        const Coefficients with{mean, rstd, spread(affine.weight[channel]), spread(affine.bias[channel])};
        body(group * channels + index, [=](Place) INLINE { return with; });
    }
}

static void forward(const Call& call) {
    const Affine affine(call, call.lines);
    const Index length = call.length, size = call.lines / call.groups * length;
    in_parallel(call, call.samples * call.groups, size, [&](Index group) {
        store_statistics(call, group, moments_of(call.x + group * size, size));
        each_line(call, affine, group, [&](Index line, auto coefficients) INLINE {
            write_output(call, line * length, length, coefficients);
        });
    });
}

static void backward(const Call& call) {
    const Affine affine(call, call.lines);
    const Index length = call.length, size = call.lines / call.groups * length;
    Partials partials(call, call.samples, call.lines);
    in_parallel(call, call.samples * call.groups, size, [&](Index group) {
        double shift = 0, slope = 0;
        each_line(call, affine, group, [&](Index line, auto coefficients) INLINE {
            auto read = reader(call, line * length, coefficients);
            auto [dw, db] = add_up(length, [=](Place place, Vector& dws, Vector& dbs) INLINE {
                auto [dz, normalised] = read(place);
                dws = multiply_add(dz, normalised, dws);
                dbs += dz;
            });
            partials.dw[line] = dw;
            partials.db[line] = db;
            float weight = coefficients(Place{}).weight[0];
            shift += db * weight;
            slope += dw * weight;
        });
        if (!call.dx) return;
        Means means{spread(shift / size), spread(slope / size)};
        each_line(call, affine, group, [&](Index line, auto coefficients) INLINE {
            write_input_gradient(call, line * length, length, coefficients, [=](Place) { return means; });
        });
    });
    partials.store_totals(call);
}
