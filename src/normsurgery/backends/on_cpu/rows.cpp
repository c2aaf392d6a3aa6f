// LayerNorm and RMSNorm. Each row's second pass finds it in cache.
#include "norm.h"

static auto of_row(const Call& call, const Affine& affine, Index row) {
    Vector mean = spread(mean_of(call, row)), rstd = spread(call.rstd[row]);
    return [=, weight = affine.weight, bias = affine.bias](Place place) INLINE {
        return Coefficients{mean, rstd, load(weight, place), load(bias, place)};
    };
}

static void forward(const Call& call) {
    const Affine affine(call, call.length);
    in_parallel(call, call.lines, call.length, [&](Index row) {
        const Input* x = call.x + row * call.length;
        Moments moments = call.centred ? moments_of(x, call.length) : moments_about_zero(x, call.length);
        store_statistics(call, row, moments);
        write_output(call, row * call.length, call.length, of_row(call, affine, row));
    });
}

static void row_backward(const Call& call, const Affine& affine, Index row, float* dw, float* db) {
    const Index width = call.length;
    auto coefficients = of_row(call, affine, row);
    auto read = reader(call, row * width, coefficients);
    auto [shift, slope] = add_up(width, [=](Place place, Vector& shifts, Vector& slopes) INLINE {
        auto [dz, normalised] = read(place);
        Vector weight = coefficients(place).weight, product = dz * normalised;
        shifts = multiply_add(dz, weight, shifts);
        slopes = multiply_add(product, weight, slopes);
        add_to(dw, place, product);
        add_to(db, place, dz);
    });
    if (!call.dx) return;
    Means means{spread(call.centred ? shift / width : 0), spread(slope / width)};
    write_input_gradient(call, row * width, width, coefficients, [=](Place) { return means; });
}

static void backward(const Call& call) {
    const Affine affine(call, call.length);
    // Enough stripes for many threads, each long next to its partial sums and short enough for fp32.
    const Index stripe = std::clamp<Index>(call.lines / 64, 32, 512);
    Partials partials(call, ceil_div(call.lines, stripe), call.length);
    in_parallel(call, partials.rows, stripe * call.length, [&](Index task) {
        auto [dw, db] = partials.start(task);
        for (Index row = task * stripe; row < std::min(call.lines, (task + 1) * stripe); row++) {
            row_backward(call, affine, row, dw, db);
        }
    });
    partials.store_totals(call);
}
