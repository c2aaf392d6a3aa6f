// One call of a norm, and the steps that all kernels share.
//
// The build defines the types Input and Output, and RAW: whether backward reads the input, not x̂ in fp16.
// Work is cut by shape alone and merged in a fixed order, so results do not depend on the number of threads.
#pragma once

#include <cmath>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include "activations.h"
#include "moments.h"

using Kept = std::conditional_t<RAW, Input, float16>;

struct Release {
    void operator()(float* data) const { std::free(data); }
};

using Floats = std::unique_ptr<float[], Release>;

// Aligned to a cache line, and unfilled, so that the thread which uses a part is the first to touch it.
inline Floats new_floats(Index count) {
    void* data;
    if (posix_memalign(&data, 64, count * sizeof(float))) throw std::bad_alloc();
    return Floats(static_cast<float*>(data));
}

// A parameter or its gradient, of any dtype.
struct Parameter {
    void* data;  // null where there is none
    Index dtype;

    // Calls `body` with a pointer of the right type. The numbers are those of `calls.DTYPES`.
    template <class Body>
    void visit(Body body) const {
        if (!data) return;
        if (dtype == 0) body(static_cast<float32*>(data));
        if (dtype == 1) body(static_cast<bfloat16*>(data));
        if (dtype == 2) body(static_cast<float16*>(data));
    }

    // The values in fp32: where they are, or else in `copy`.
    const float* widened(Floats& copy, Index count, float absent, bool plus_one = false) const {
        if (data && dtype == 0 && !plus_one) return static_cast<float*>(data);
        copy = new_floats(count);
        if (!data) std::fill_n(copy.get(), count, absent);
        visit([&](auto* given) {
            fill(copy.get(), count, [&](Place place) { return load(given, place) + float(plus_one); });
        });
        return copy.get();
    }
};

// `calls.Kernel` packs it. Activations are (samples, lines, length), as in `spec.geometry.Geometry`.
struct Call {
    double eps;
    Index samples, lines, length, groups, centred, unit_offset;
    Index weight_dtype, bias_dtype;  // also those of their gradients
    Index threads;
    void *weight, *bias, *dw, *db;
    const Input* x;
    Output* y;
    Kept* kept;  // null in forward if the input itself is kept
    const Output* dy;
    Input* dx;
    float *mean, *rstd;  // `mean` is null where nothing is subtracted
};

// The parameters in fp32.
struct Affine {
    Floats copies[2];
    const float *weight, *bias;

    Affine(const Call& call, Index count)
        : weight(Parameter{call.weight, call.weight_dtype}.widened(copies[0], count, 1, call.unit_offset)),
          bias(Parameter{call.bias, call.bias_dtype}.widened(copies[1], count, 0)) {}
};

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// A task handles about `size` values. Few are not worth waking other threads for.
template <class Body>
void in_parallel(const Call& call, Index tasks, Index size, Body body) {
#pragma omp parallel for schedule(static) num_threads(call.threads) if (tasks > 1 && tasks * size >= 1 << 15)
    for (Index task = 0; task < tasks; task++) body(task);
}

inline void store_statistics(const Call& call, Index index, const Moments& moments) {
    if (call.mean) call.mean[index] = moments.mean;
    call.rstd[index] = 1 / std::sqrt(std::max(moments.m2, 0.0) / moments.count + call.eps);
}

inline float mean_of(const Call& call, Index index) { return call.mean ? call.mean[index] : 0; }

struct Coefficients {
    Vector mean, rstd, weight, bias;
};

// The steps below work on a contiguous run, with `coefficients(place)` for each of its vectors.
// They take copies, which the compiler knows that no store can change.

template <class Source>
inline INLINE void write_output(const Call& call, Index start, Index count, Source coefficients) {
    const Input* x = call.x + start;
    auto normalised = [=](Place place) INLINE {
        return (load(x, place) - coefficients(place).mean) * coefficients(place).rstd;
    };
    fill(call.y + start, count, [=](Place place) INLINE {
        Coefficients with = coefficients(place);
        return activate(multiply_add(normalised(place), with.weight, with.bias));
    });
    if (!RAW) fill(call.kept + start, count, normalised);
}

struct Incoming {
    Vector dz, normalised;  // the gradient before the activation, and x̂; both zero in dead lanes
};

template <class Source>
inline INLINE auto reader(const Call& call, Index start, Source coefficients) {
    return [kept = call.kept + start, dy = call.dy + start, coefficients](Place place) INLINE {
        Coefficients with = coefficients(place);
        Vector normalised = load(kept, place);
        if (RAW) normalised = zero_dead_lanes((normalised - with.mean) * with.rstd, place);
        Vector z = multiply_add(normalised, with.weight, with.bias);
        return Incoming{through_activation(load(dy, place), z), normalised};
    };
}

// The means of g and of g·x̂ over a row or group, where g is the gradient of x̂.
struct Means {
    Vector shift, slope;
};

template <class Source, class MeansSource>
inline INLINE void write_input_gradient(
    const Call& call, Index start, Index count, Source coefficients, MeansSource means) {
    fill(call.dx + start, count, [=, read = reader(call, start, coefficients)](Place place) INLINE {
        auto [dz, normalised] = read(place);
        Vector shifted = _mm256_fmsub_ps(dz, coefficients(place).weight, means(place).shift);
        return _mm256_fnmadd_ps(normalised, means(place).slope, shifted) * coefficients(place).rstd;
    });
}

// Rows of partial dW and dB, each element of which one task writes.
struct Partials {
    Index rows, columns;
    Floats room;
    float *dw, *db;

    // A single row in fp32 is the gradients themselves.
    Partials(const Call& call, Index rows, Index columns)
        : rows(rows), columns(columns), dw(static_cast<float*>(call.dw)), db(static_cast<float*>(call.db)) {
        if (rows == 1 && dw && db && call.weight_dtype == 0 && call.bias_dtype == 0) return;
        room = new_floats(2 * rows * columns);
        dw = room.get();
        db = dw + rows * columns;
    }

    // A row of dW and one of dB, set to zero.
    std::pair<float*, float*> start(Index row) const {
        for (float* sums : {dw, db}) std::fill_n(sums + row * columns, columns, 0.0f);
        return {dw + row * columns, db + row * columns};
    }

    void store_totals(const Call& call) const {
        if (!room) return;
        constexpr Index WIDTH = 256;
        const Parameter gradients[] = {{call.dw, call.weight_dtype}, {call.db, call.bias_dtype}};
        in_parallel(call, 2 * ceil_div(columns, WIDTH), rows * WIDTH, [&](Index task) {
            gradients[task % 2].visit([&](auto* gradient) {
                Index first = task / 2 * WIDTH, width = std::min(WIDTH, columns - first);
                Doubles sums[WIDTH / LANES];
                for (Index row = 0; row < rows; row++) {
                    const float* part = &(task % 2 ? db : dw)[row * columns + first];
                    each_vector(width, [&](Place place) INLINE {
                        sums[place.at / LANES] = sums[place.at / LANES] + Doubles(load(part, place));
                    });
                }
                fill(gradient + first, width, [&](Place place) { return sums[place.at / LANES].rounded(); });
            });
        });
    }
};

// Each kernel's file defines these two. They allocate nothing inside a parallel region.
static void forward(const Call& call);
static void backward(const Call& call);

// Returns 1 if memory ran out.
extern "C" int run_norm(const void* packed) {
    Call call;
    std::memcpy(&call, packed, sizeof call);
    try {
        call.dy ? backward(call) : forward(call);
    } catch (const std::bad_alloc&) {
        return 1;
    }
    return 0;
}
