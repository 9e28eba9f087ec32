// The two passes of batch norm, which serve forward and backward. Tensors are pixels x channels.
#include "vectors.h"

// For each `run` of pixels, the sums of (a - a_centre) and of that times (b - b_centre).
extern "C" Status moments(const Stored* a, const Real* a_centre, const Stored* b, const Real* b_centre, Real* sums,
                          Int pixels, Int channels, Int run) {
#pragma omp parallel for
    for (Int first = 0; first < pixels; first += run)
        for (Int vector = 0; vector < pieces(channels, LANES); vector++) {
            const Int channel = channel_of(vector, channels), end = least(pixels, first + run) * channels;
            const Vec a_zero = load(a_centre + channel), b_zero = load(b_centre + channel);
            Vec plain = {}, products = {};
            for (Int at = first * channels + channel; at < end; at += channels) {
                want_soon(a + at + run * channels), want_soon(b + at + run * channels);
                const Vec value = load(a + at) - a_zero;
                plain += value;
                products += value * (load(b + at) - b_zero);
            }
            store(sums + 2 * (first / run) * channels + channel, plain);
            store(sums + (2 * (first / run) + 1) * channels + channel, products);
        }
    return DONE;
}

// result = (x - centre) * scale + shift, and + other * other_scale if there is an `other`.
extern "C" Status blend(const Stored* x, const Real* centre, const Real* scale, const Real* shift,
                        const Stored* other, const Real* other_scale, Stored* result, Int pixels, Int channels) {
#pragma omp parallel for
    for (Int pixel = 0; pixel < pixels; pixel++)
        for (Int vector = 0; vector < pieces(channels, LANES); vector++) {
            const Int channel = channel_of(vector, channels), at = pixel * channels + channel;
            Vec value = (load(x + at) - load(centre + channel)) * load(scale + channel) + load(shift + channel);
            if (other) value += load(other + at) * load(other_scale + channel);
            store(result + at, value);
        }
    return DONE;
}
